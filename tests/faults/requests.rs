//! Faults injected into control calls, send requests and receives.

use crate::support::*;
use crate::{inject, net_with};
use bnxt_re::*;
use std::time::{Duration, Instant};

#[test]
fn nth_and_every_select_the_control_calls_that_fail() {
    let net = net_with("on=reg_mr nth=2 errno=ENOMEM device=1; on=create_cq every=2 errno=EAGAIN");
    let errnos =
        |call: &dyn Fn() -> Result<()>| [(); 4].map(|()| call().err().map(|it| it.errno()));
    let register = |pd: &ProtectionDomain| pd.region(8, Access::empty()).map(drop);
    assert_eq!(errnos(&|| register(&net.near)), [None; 4]);
    assert_eq!(errnos(&|| register(&net.far)), [None, Some(12), None, None]);
    let device = net.far.device();
    assert_eq!(errnos(&|| device.create_cq(1).map(drop)), [None, Some(11), None, Some(11)]);
    assert_eq!(device.faults_fired().unwrap(), [1, 2]);
}

#[test]
fn an_injected_status_completes_in_order_and_fails_the_qp() {
    use Status::*;
    let local = [LocalLength, LocalQpOperation, LocalProtection, Flushed, WindowBind, BadResponse];
    let remote = [RemoteInvalidRequest, RemoteAccess, RemoteOperation];
    for status in [&local[..], &remote, &[RetriesExceeded, RnrRetriesExceeded]].concat() {
        each_profile(|net| {
            inject(&net.near, &format!("on=send nth=3 status={status}"));
            let (mut a, mut b) = net.pair();
            (1..=4).for_each(|id| receive(&mut b, id, 8));
            receive(&mut a, 9, 8);
            (1..=4).for_each(|id| a.post_send(Request::send(b"message").id(id)).unwrap());
            for id in 1..=2 {
                completes(a.send_cq(), id, Success);
                completes(b.recv_cq(), id, Success);
            }
            let rest = [(); 3].map(|()| a.send_cq().wait(PATIENCE).unwrap());
            let find = |id| rest.iter().find(|completion| completion.id() == id).unwrap();
            assert_eq!([3, 4, 9].map(|id| find(id).status()), [status, Flushed, Flushed]);
            says(find(3).error().unwrap(), "fault rule 1");
            assert_eq!(a.state().unwrap(), QpState::Error);
            if remote.contains(&status) {
                completes(b.recv_cq(), 3, Flushed);
                let expected = match status {
                    RemoteAccess => AsyncEvent::QpAccessError(b.number()),
                    _ => AsyncEvent::QpRequestError(b.number()),
                };
                assert_eq!(event(&b), expected);
            } else {
                assert_eq!(b.state().unwrap(), QpState::Rts);
                assert!(b.recv_cq().poll().unwrap().is_none());
            }
        });
    }
}

#[test]
fn a_rule_added_later_applies_to_directly_mapped_regions() {
    each_profile(|net| {
        let ((mut a, _b), (mut c, _d)) = (net.pair(), net.pair());
        let region = Memory::Shared.region(&net.far, 8, Access::all());
        for qp in [&mut a, &mut c] {
            go_direct(qp, region.remote());
        }
        inject(&net.near, &format!("on=write qp={} status=rem_access_err", c.number()));
        run(&mut a, Request::write(&[1; 8], region.remote()));
        fails(&mut c, Request::write(&[2; 8], region.remote()), Status::RemoteAccess);
        assert_eq!(region.to_vec(), [1; 8]);
    });
}

#[test]
fn forced_rnr_counts_against_the_retries() {
    for rules in ["on=send nth=2 rnr=3 rank=0", "on=recv nth=2 rnr=3 rank=1"] {
        let net = net_with(rules);
        let (mut a, mut b) = net.pair_with(ConnectOptions { rnr_retry: 3, ..Default::default() });
        (0..3).for_each(|_| exchange(&mut a, &mut b));
        assert_eq!((counters(&a).rnr_naks_received, counters(&b).rnr_naks_sent), (3, 3));

        let (mut a, mut b) = net.pair_with(ConnectOptions { rnr_retry: 2, ..Default::default() });
        exchange(&mut a, &mut b);
        receive(&mut b, 1, 8);
        fails(&mut a, Request::send(b"late"), Status::RnrRetriesExceeded);
    }
}

#[test]
fn a_receive_fails_at_both_ends() {
    for (own, senders_status) in [
        (Status::LocalLength, Status::RemoteInvalidRequest),
        (Status::LocalProtection, Status::RemoteOperation),
    ] {
        let net = net_with(&format!("on=recv nth=2 status={own}"));
        let (mut a, mut b) = net.pair();
        exchange(&mut a, &mut b);
        receive(&mut b, 1, 8);
        fails(&mut a, Request::send(b"failed"), senders_status);
        completes(b.recv_cq(), 1, own);
    }
}

#[test]
fn a_datagram_gets_only_faults_that_are_possible_on_ud() {
    let net = net_with(
        "on=send status=retry_exc_err; on=send nth=2 status=loc_prot_err; on=any delay=1ms",
    );
    let (mut a, mut b) = (net.near.qp().ud(1).unwrap(), net.far.qp().ud(1).unwrap());
    let ah = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
    (0..2).for_each(|id| receive(&mut b, id, 64));
    let send = || Request::send(b"datagram").to(&ah, b.number(), 1);
    run(&mut a, send());
    fails(&mut a, send(), Status::LocalProtection);
    assert_eq!(a.state().unwrap(), QpState::Sqe);
    move_to(&mut a, QpState::Rts);
    run(&mut a, send());
    (0..2).for_each(|id| drop(completes(b.recv_cq(), id, Status::Success)));
    assert_eq!(net.near.device().faults_fired().unwrap(), [0, 1, 3]);
}

#[test]
fn a_delay_holds_up_its_own_queue_only() {
    let net = net_with("on=send nth_qp=1 nth=1 delay=1h; on=send nth_qp=2 delay=30ms");
    let ((mut a, mut b), (mut c, mut d)) = (net.pair(), net.pair());
    (0..2).for_each(|id| receive(&mut b, id, 8));
    (0..2).for_each(|_| a.post_send(Request::send(b"held")).unwrap());
    let start = Instant::now();
    exchange(&mut c, &mut d);
    assert!(start.elapsed() >= Duration::from_millis(30));
    stays_empty(b.recv_cq());
    move_to(&mut a, QpState::Error);
    completes(a.send_cq(), 0, Status::Flushed);
}

#[test]
fn a_seed_gives_each_qp_the_same_faults_whatever_the_others_do() {
    let successes = |seed: u64, order: [usize; 4]| {
        let net = net_with(&format!("seed={seed}; on=write probability=0.05 status=rem_op_err"));
        let region = net.far.region(8, Access::REMOTE_WRITE).unwrap();
        let (mut pairs, mut counts) = ([(); 4].map(|()| net.pair()), [0; 4]);
        for at in order {
            let qp = &mut pairs[at].0;
            let mut write = || {
                qp.post_send(Request::write(&[0; 8], region.remote())).unwrap();
                qp.send_cq().wait(PATIENCE).unwrap().ok().ok()
            };
            counts[at] = std::iter::from_fn(&mut write).count();
        }
        counts
    };
    let first = successes(7, [0, 1, 2, 3]);
    assert_eq!(successes(7, [3, 1, 0, 2]), first);
    assert_ne!(successes(8, [0, 1, 2, 3]), first);
    assert_ne!(first, [first[0]; 4]);
}

#[test]
fn a_delayed_queue_resumes_when_the_rule_ends() {
    for (rules, clears) in [("on=send delay=1h", true), ("bandwidth=1B/s for=30ms", false)] {
        let net = net_with("");
        let (mut a, mut b) = net.pair();
        receive(&mut b, 1, 4096);
        inject(&net.near, rules);
        a.post_send(Request::send(room(&a, 4096))).unwrap();
        if clears {
            stays_empty(b.recv_cq());
            net.near.device().clear_faults().unwrap();
        }
        done(b.recv_cq());
    }
}

#[test]
fn open_device_is_counted_per_process() {
    let (fabric, rules) = (Fabric::private().unwrap(), "on=open_device nth=2 errno=EMFILE");
    let open = |()| Device::builder().fabric(&fabric).faults(rules.parse().unwrap()).open().is_ok();
    assert_eq!([(); 3].map(open), [true, false, true]);
}

#[test]
fn each_datagram_of_a_burst_is_counted_once() {
    let net = net_with("on=recv every=3 rnr=1");
    let (mut a, mut b) = (net.near.qp().ud(1).unwrap(), net.far.qp().ud(1).unwrap());
    let ah = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
    (0..10).for_each(|id| receive(&mut b, id, 64));
    (1..=10).for_each(|it| a.post_send(Request::send(&[it]).to(&ah, b.number(), 1)).unwrap());
    assert_eq!([(); 7].map(|()| done(b.recv_cq()).data()[0]), [1, 2, 4, 5, 7, 8, 10]);
}
