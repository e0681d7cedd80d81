//! Regions that a requester maps directly.

use crate::support::requests::OneSided;
use crate::support::*;
use bnxt_re::*;

/// A pair whose near end has a direct mapping of a new region of 4,096 bytes, and the buffer that
/// it used.
fn direct(net: &Net, access: Access) -> (QueuePair, QueuePair, Region, Buffer) {
    let ((mut a, b), region) = (net.pair(), net.far.shared_region(4096, access).unwrap());
    let buffer = go_direct(&mut a, region.remote());
    (a, b, region, buffer)
}

#[test]
fn direct_requests_bypass_the_responder() {
    each_layout(|net| {
        let (mut a, b, region, word) = direct(net, Access::REMOTE);
        let (before, served, at) =
            (counters(&a).direct, counters(&b).served, region.remote().at(8));
        run(&mut a, Request::write(&5_u64.to_ne_bytes(), at));
        let added = run(&mut a, Request::fetch_add(word, at, 2));
        assert_eq!(added.fetched(), Some(5));
        let swapped = run(&mut a, Request::compare_swap(added.into_buffers(), at, 7, 9));
        assert_eq!(swapped.fetched(), Some(7));
        assert_eq!(
            run(&mut a, Request::read(swapped.into_buffers(), at)).data(),
            9_u64.to_ne_bytes()
        );
        assert_eq!(region.to_vec()[8..16], 9_u64.to_ne_bytes());
        assert_eq!((counters(&a).direct, counters(&b).served), (before + 4, served));
    });
}

#[test]
fn fenced_requests_and_those_at_the_end_of_the_ring_go_direct_too() {
    each_layout(|net| {
        let (mut a, b, region, mut word) = direct(net, Access::REMOTE);
        let (served, at) = (counters(&b).served, region.remote());
        for round in 0..3 * u64::from(a.capabilities().max_send_wr) {
            // Lengths vary, so that a variable ring ends at each place in a WQE.
            let bytes = pattern(round, 8 + round as usize % 57);
            let write = Request::write(&bytes[..], at);
            run(&mut a, if round % 5 == 0 { write.fenced() } else { write });
            assert_eq!(region.to_vec()[..bytes.len()], bytes);
            let added = run(&mut a, Request::fetch_add(word, at, 0));
            assert_eq!(added.fetched().unwrap().to_ne_bytes(), bytes[..8]);
            word = added.into_buffer().unwrap();
        }
        assert_eq!(counters(&b).served, served);
    });
}

#[test]
fn psns_stay_right_when_direct_and_ordinary_requests_mix() {
    each_layout(|net| {
        let (mut a, mut b) = net.pair_with(ConnectOptions { mtu: Mtu::B256, ..impatient() });
        let region = net.far.shared_region(4096, Access::REMOTE).unwrap();
        go_direct(&mut a, region.remote());
        let mut psn = a.query().unwrap().sq_psn.unwrap();
        let (mut random, mut buffer) = (fastrand::Rng::with_seed(4), room(&a, 4096));
        for _ in 0..200 {
            let len = random.usize(1..=4096);
            let packets = if random.bool() {
                buffer.set_len(len);
                buffer =
                    run(&mut a, Request::write(buffer, region.remote())).into_buffer().unwrap();
                len.div_ceil(256) as u32
            } else {
                exchange(&mut a, &mut b);
                1
            };
            psn = (psn + packets) % (1 << 24);
            // A query brings the responder up to date, so most steps go without one.
            if random.u8(..4) == 0 {
                assert_eq!([a.query().unwrap().sq_psn, b.query().unwrap().rq_psn], [Some(psn); 2]);
            }
        }
        assert!(counters(&a).direct > 50);
    });
}

#[test]
fn a_direct_write_does_not_overtake_a_waiting_send() {
    each_layout(|net| {
        let (mut a, mut b, region, _) = direct(net, Access::REMOTE);
        a.post_send(Request::send(()).id(1)).unwrap();
        a.post_send(Request::write(&[1], region.remote()).id(2)).unwrap();
        stays_empty(a.send_cq());
        assert_eq!(region.to_vec()[0], 0);
        receive(&mut b, 0, 8);
        assert_eq!([done(a.send_cq()).id(), done(a.send_cq()).id()], [1, 2]);
        assert_eq!(region.to_vec()[0], 1);
        // The wait has not taken it off the fast path.
        go_direct(&mut a, region.remote());
    });
}

#[test]
fn rights_bounds_and_alignment_still_hold() {
    each_layout(|net| {
        let cases = [
            (Access::REMOTE_READ, OneSided::Write, 0, Status::RemoteAccess, "lacks REMOTE_WRITE"),
            (Access::REMOTE_READ, OneSided::Add, 0, Status::RemoteAccess, "lacks REMOTE_ATOMIC"),
            (Access::REMOTE, OneSided::Write, 4089, Status::RemoteAccess, "1 byte past"),
            (Access::REMOTE, OneSided::Read, 4089, Status::RemoteAccess, "1 byte past"),
            (Access::REMOTE, OneSided::Add, 4, Status::RemoteInvalidRequest, "multiple of 8"),
        ];
        for (access, operation, offset, status, message) in cases {
            let (mut a, b, region, buffer) = direct(net, access);
            says(
                fails(&mut a, operation.with(buffer, region.remote().at(offset)), status),
                message,
            );
            assert_eq!(b.state().unwrap(), QpState::Error);
            same_bytes(&region.to_vec(), &[0; 4096]);
        }
    });
}

#[test]
fn revocation_ends_direct_access() {
    each_layout(|net| {
        for (operation, _) in OneSided::ALL {
            let (mut a, _b, region, buffer) = direct(net, Access::REMOTE);
            let remote = region.remote();
            run(&mut a, Request::write(b"kept", remote));
            assert_eq!(&region.revoke()[..4], b"kept");
            says(
                fails(&mut a, operation.with(buffer, remote), Status::RemoteAccess),
                "deregistered",
            );
        }
    });
}

#[test]
fn a_change_to_the_responder_ends_direct_access() {
    each_layout(|net| {
        let cases = [
            (
                Some(QpAttributes { access: Some(Access::REMOTE_READ), ..Default::default() }),
                Status::RemoteAccess,
            ),
            (Some(QpAttributes::to(QpState::Error)), Status::RetriesExceeded),
            (Some(QpAttributes::to(QpState::Reset)), Status::RetriesExceeded),
            (None, Status::RetriesExceeded),
        ];
        for (change, status) in cases {
            let (mut a, mut b) = net.pair_with(impatient());
            let region = net.far.shared_region(8, Access::REMOTE).unwrap();
            go_direct(&mut a, region.remote());
            drop(match change {
                Some(change) => b.modify(&change).unwrap(),
                None => b.destroy(),
            });
            fails(&mut a, Request::write(b"late", region.remote()), status);
            assert_eq!(region.to_vec(), [0; 8]);
        }
    });
}

#[test]
fn a_responder_that_fails_by_itself_ends_direct_access() {
    each_layout(|net| {
        let (mut a, mut b) = net.pair_with(impatient());
        let region = net.far.shared_region(8, Access::REMOTE).unwrap();
        go_direct(&mut a, region.remote());
        fails(&mut b, Request::invalidate(Key(0)), Status::WindowBind);
        fails(&mut a, Request::write(b"late", region.remote()), Status::RetriesExceeded);
        assert_eq!(region.to_vec(), [0; 8]);
    });
}

#[test]
fn regions_made_and_dropped_without_end_still_go_direct() {
    each_profile(|net| {
        let (mut a, _b) = net.pair();
        for round in 0..300_u64 {
            let region = net.far.shared_region(8, Access::REMOTE).unwrap();
            go_direct(&mut a, region.remote());
            run(&mut a, Request::write(&round.to_ne_bytes(), region.remote()));
            assert_eq!(region.revoke(), round.to_ne_bytes());
        }
    });
}
