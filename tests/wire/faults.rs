//! Fault rules on the packets between two devices of one fabric.

use crate::support::*;
use bnxt_re::*;

fn inject(net: &Net, rules: &str) {
    for pd in [&net.near, &net.far] {
        pd.device().inject(&rules.parse().unwrap()).unwrap();
    }
}

#[test]
fn a_connection_that_is_in_use_survives_each_fault() {
    for fault in ["drop", "duplicate", "reorder", "corrupt"] {
        each_profile(|net| {
            let (mut a, mut b) =
                net.pair_with(ConnectOptions { timeout: 12, ..Default::default() });
            exchange(&mut a, &mut b);
            inject(net, &format!("seed=1; {fault}=2%"));
            let (region, bytes) =
                (net.far.region(1 << 20, Access::REMOTE).unwrap(), pattern(1, 1 << 20));
            let (write, read) = (holding(&a, &bytes), room(&a, 1 << 20));
            run(&mut a, Request::write(write, region.remote()));
            same_bytes(run(&mut a, Request::read(read, region.remote())).data(), &bytes);
            exchange(&mut b, &mut a);
            let (near, far) = (counters(&a), counters(&b));
            assert_eq!((far.served.writes, near.requested.reads), (1, 1));
            assert_ne!(net.far.device().faults_fired().unwrap(), [0]);
            assert!(fault == "duplicate" || near.retries != 0);
            assert_eq!(far.packets_rejected != 0, fault == "corrupt");
        });
    }
}

#[test]
fn an_atomic_whose_response_is_lost_acts_once() {
    each_layout(|net| {
        net.far.device().inject(&"on=ack nth=1 drop=true".parse().unwrap()).unwrap();
        net.near.device().inject(&"on=read drop=true".parse().unwrap()).unwrap();
        let (mut a, _b) = net.pair_with(ConnectOptions { timeout: 12, ..Default::default() });
        let region = net.far.region(8, Access::REMOTE).unwrap();
        let add = Request::fetch_add(room(&a, 8), region.remote(), 5);
        assert_eq!(run(&mut a, add).data(), [0; 8]);
        assert_eq!(region.to_vec(), 5_u64.to_ne_bytes());
        assert_ne!(counters(&a).retries, 0);
    });
}

#[test]
fn datagrams_are_lost_duplicated_and_reordered() {
    each_profile(|net| {
        inject(
            net,
            "nth=2 drop=true; nth=3 duplicate=true; nth=4 corrupt=true; nth=7 reorder=true",
        );
        let (mut a, mut b) = (net.near.qp().ud(1).unwrap(), net.far.qp().ud(1).unwrap());
        let handle = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
        (0..8).for_each(|id| receive(&mut b, id, 64));
        (1..=7)
            .for_each(|it| a.post_send(Request::send(&[it]).to(&handle, b.number(), 1)).unwrap());
        let got = [(); 6].map(|()| done(b.recv_cq()));
        assert_eq!(got.each_ref().map(|it| it.data()[0]), [1, 3, 3, 5, 6, 7]);
        assert_eq!(got[0].source_qp(), Some(a.number()));
    });
}

#[test]
fn a_burst_of_datagrams_waits_for_its_link() {
    const BURST: u32 = 3000;
    let net = Net::two_devices(Profile::Thor, Profile::Thor);
    inject(&net, "on=read drop=true");
    let [mut a, mut b] = [&net.near, &net.far].map(|pd| pd.qp().depth(BURST, BURST).ud(1).unwrap());
    let handle = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
    (0..BURST).for_each(|_| receive(&mut b, 0, 4200));
    for number in 0..BURST {
        let send = Request::send_with_immediate(room(&a, 4096), number);
        a.post_send(send.to(&handle, b.number(), 1)).unwrap();
    }
    (0..BURST).for_each(|number| assert_eq!(done(b.recv_cq()).immediate(), Some(number)));
    assert_eq!(counters(&b).packets_received, u64::from(BURST));
}

#[test]
fn a_bad_key_in_mid_message_is_a_local_error() {
    each_profile(|net| {
        inject(net, "on=read drop=true");
        let (mut a, mut b) = join(widest(&net.near, 2), net.far.qp());
        (0..2).for_each(|id| receive(&mut b, id, 10_000));
        a.post_send(Request::send(b"before").id(1)).unwrap();
        let foreign = net.near.device().alloc_pd().unwrap().buffer(8).unwrap();
        let list: Buffers = [room(&a, 5000), foreign].into_iter().collect();
        a.post_send(Request::send(list).id(2)).unwrap();
        completes(a.send_cq(), 1, Status::Success);
        completes(a.send_cq(), 2, Status::LocalProtection);
    });
}
