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

/// Both ends do the same.
fn one_end(line: &mut Line) {
    let _cap = Cap::at(Resource::RLIMIT_NOFILE, 1024);
    let pd = open();
    let builder = pd.qp().cq(&pd.device().create_cq(8).unwrap());
    let (mut qps, mut regions) = (Vec::with_capacity(QPS), Vec::with_capacity(REGIONS));
    let (before, descriptors) = (bytes("VmRSS"), open_descriptors());
    let [tenth, all] = [QPS / 10, QPS].map(|count| {
        while qps.len() < count {
            let mut batch: Vec<_> = (0..BATCH).map(|_| builder.rc().unwrap()).collect();
            line.tell(batch.iter().map(QueuePair::endpoint).collect::<Vec<_>>());
            let peers: Vec<_> = line.hear();
            batch.iter_mut().zip(peers).for_each(|(qp, peer)| qp.connect(peer).unwrap());
            qps.append(&mut batch);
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
    // In this order the mappings are split up most.
    fastrand::Rng::with_seed(1).shuffle(&mut qps);
    drop((qps, regions));
    let (mut a, mut b) = pd.connected_pair().unwrap();
    exchange(&mut a, &mut b);
    line.meet();
}

#[test]
fn all_are_connected_and_some_carry_traffic() {
    let stage = Stage::with_peer(one_end);
    let mut ends = [stage.start(), stage.start()];
    // Each says one thing and then hears one.
    let hear = |end: &mut Peer| end.listen::<serde_json::Value>();
    while let [Some(first), Some(second)] = ends.each_mut().map(hear) {
        ends[0].tell(second);
        ends[1].tell(first);
    }
    ends.map(Peer::finish);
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
