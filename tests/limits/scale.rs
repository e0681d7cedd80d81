//! 65,000 connected QPs and 100,000 regions in each of two processes, with 1,024 descriptors.

use crate::peer::*;
use crate::process::*;
use crate::support::*;
use bnxt_re::*;
use nix::sys::resource::Resource;

const QPS: usize = 65_000;
const REGIONS: usize = 100_000;
/// As many endpoints as both ends can write to their socket before either reads.
const BATCH: usize = 500;

/// The first, the last and some between.
fn some_of(count: usize) -> impl Iterator<Item = usize> {
    (0..=100).map(move |step| step * (count - 1) / 100)
}

fn connect_batch(
    line: &mut Line,
    options: ConnectOptions,
    make: impl FnMut() -> QueuePair,
) -> Vec<QueuePair> {
    let mut batch: Vec<_> = std::iter::repeat_with(make).take(BATCH).collect();
    line.connect_all(&mut batch, options);
    batch
}

/// Both ends do the same.
fn one_end(line: &mut Line) {
    let _cap = Cap::at(Resource::RLIMIT_NOFILE, 1024);
    let pd = open();
    let builder = pd.qp().cq(&pd.device().create_cq(8).unwrap());
    let (mut qps, mut regions) = (Vec::with_capacity(QPS), Vec::with_capacity(REGIONS));
    let (before, descriptors) = (bytes("VmRSS"), open_descriptors());
    let [tenth, all] = [QPS / 10, QPS].map(|count| {
        while qps.len() < count {
            qps.extend(connect_batch(line, ConnectOptions::default(), || builder.rc().unwrap()));
        }
        (bytes("VmRSS") - before) / count as u64
    });
    assert!(all <= 16 << 10 && all < tenth * 3 / 2, "{tenth} bytes for each QP, then {all}");
    regions.extend((0..REGIONS).map(|_| pd.region(8, Access::REMOTE).unwrap()));
    assert_eq!(open_descriptors(), descriptors);
    line.meet();

    for (qp, region) in some_of(QPS).zip(some_of(REGIONS)) {
        let (qp, region, word) = (&mut qps[qp], &regions[region], (region as u64).to_ne_bytes());
        receive(qp, 0, 8);
        line.tell(region.remote());
        let remote = line.hear();
        qp.post_send(Request::write(&word, remote).unsignalled()).unwrap();
        qp.post_send(Request::send(&word)).unwrap();
        let completions = [(); 2].map(|()| done(qp.send_cq()));
        assert!(completions.iter().all(|completion| completion.qp() == qp.number()));
        assert!(completions.iter().any(|completion| completion.data() == word));
        assert_eq!(region.to_vec(), word);
    }
    line.meet();
    // A random order fragments the mappings most.
    fastrand::Rng::with_seed(1).shuffle(&mut qps);
    drop((qps, regions));
    let (mut a, mut b) = pd.connected_pair().unwrap();
    exchange(&mut a, &mut b);
    line.meet();
}

#[test]
fn all_are_connected_and_some_carry_traffic() {
    let stage = Stage::with_peer(one_end);
    relay([stage.start(), stage.start()]);
}

/// Shallow QPs, each made beside a buffer that is large enough to be mapped.
fn with_buffers(line: &mut Line, builder: &QpBuilder) -> (Vec<QueuePair>, Vec<Buffer>) {
    let (builder, mut buffers) = (builder.clone().depth(4, 4), Vec::new());
    let mut make = || {
        let qp = builder.rc().unwrap();
        buffers.push(room(&qp, 64 << 10));
        qp
    };
    let batches = (0..QPS / BATCH).flat_map(|_| connect_batch(line, impatient(), &mut make));
    (batches.collect(), buffers)
}

#[test]
fn all_carry_traffic_outlive_their_peer_and_end_with_their_flushes_unread() {
    let stage = Stage::with_peer(|line| {
        let _cap = Cap::at(Resource::RLIMIT_NOFILE, 1024);
        let (pd, before) = (open(), bytes("VmRSS"));
        let cq = pd.device().create_cq(QPS as u32).unwrap();
        let (mut qps, _buffers) = with_buffers(line, &pd.qp().cq(&cq));
        qps.iter_mut().for_each(|qp| receive(qp, qp.number().0.into(), 4));
        line.meet();
        for completion in std::iter::repeat_with(|| done(&cq)).take(QPS) {
            assert_eq!(completion.data(), completion.qp().0.to_ne_bytes());
        }
        let each = (bytes("VmRSS") - before) / QPS as u64;
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        assert!(each <= 16 << 10 && mappings < QPS / 4, "{each} bytes each, {mappings} mappings");
        line.meet();
        line.listen::<()>();
    });
    let (mut peer, device) = (stage.start(), stage.pd.device());
    let [sends, unread] = [(); 2].map(|()| device.create_cq(2 * QPS as u32).unwrap());
    let builder = stage.pd.qp().send_cq(&sends).recv_cq(&unread).srq(&stage.pd.srq(1, 1).unwrap());
    let (mut qps, _buffers) = with_buffers(&mut peer, &builder);
    let mut send_on_each = |status| {
        for qp in &mut qps {
            let to = qp.query().unwrap().dest_qp.unwrap();
            qp.post_send(Request::send(&to.0.to_ne_bytes())).unwrap();
        }
        (0..QPS).for_each(|_| drop(completes(&sends, 0, status)));
    };
    peer.meet();
    send_on_each(Status::Success);
    peer.meet();
    peer.kill();
    send_on_each(Status::RetriesExceeded);
    let survivor = qps.swap_remove(QPS / 2);
    fastrand::Rng::with_seed(1).shuffle(&mut qps);
    drop(qps);
    assert_eq!(event(&survivor), AsyncEvent::LastWqeReached(survivor.number()));
    no_event(&survivor);
    stays_empty(&unread);
}

#[test]
fn registering_a_gib_touches_no_page() {
    alone(|| {
        let pd = open();
        let before = bytes("VmRSS");
        let _regions = [
            pd.register(vec![0; 1 << 30], Access::REMOTE).unwrap(),
            pd.region(1 << 30, Access::REMOTE).unwrap(),
            pd.shared_region(1 << 30, Access::REMOTE).unwrap(),
        ];
        assert!(bytes("VmRSS") - before < 4 << 20);
    });
}
