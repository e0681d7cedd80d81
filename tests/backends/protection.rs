//! Keys, bounds and rights, and what their failures say.

use crate::backend::*;
use crate::support::requests::OneSided;
use crate::support::*;
use bnxt_re::*;

#[test]
fn a_bad_remote_key_stops_both_ends_and_touches_nothing() {
    each_net(|net| {
        let other = net.far.device().alloc_pd().unwrap();
        for (operation, right) in OneSided::ALL {
            let regions = [
                net.far.region(100, Access::REMOTE).unwrap(),
                net.far.region(100, Access::REMOTE - right).unwrap(),
                other.region(100, Access::REMOTE).unwrap(),
            ];
            let [good, limited, foreign] = regions.each_ref().map(Region::remote);
            let stale = net.far.region(8, Access::REMOTE).unwrap().remote();
            let (wrong, start) = (Key(good.key.0 ^ 1), good.address);
            let domains = format!("domain {}, and the QP to {}", other.id(), net.far.id());
            let cases = [
                (RemoteAddress { key: wrong, ..good }, format!("key {wrong} is unknown")),
                (stale, format!("key {} has been deregistered", stale.key)),
                (limited, format!("key {} lacks {right}", limited.key)),
                (foreign, domains),
                (good.at(96), format!("ends 4 bytes past the 100-byte region at {start:#x}")),
                (RemoteAddress { address: start - 8, ..good }, "starts 8 bytes before".into()),
                (RemoteAddress { address: !7, ..good }, "past the 100-byte region".into()),
            ];
            for (at, message) in cases {
                let (mut a, mut b) = net.pair();
                receive(&mut b, 1, 8);
                let error = fails(&mut a, operation.at(&net.near, at), Status::RemoteAccess);
                says(&error, format!("(id 2989) on QP {} failed with REM_ACCESS_ERR", a.number()));
                explains(&error, &message);
                explains(completes(b.recv_cq(), 1, Status::Flushed).error().unwrap(), &message);
                on_the_emulator(|| assert_eq!(event(&b), AsyncEvent::QpAccessError(b.number())));
                assert_eq!([&a, &b].map(|qp| qp.state().unwrap()), [QpState::Error; 2]);
            }
            regions.iter().for_each(|region| assert_eq!(region.to_vec(), [0; 100]));
        }
    });
}

#[test]
fn a_long_write_that_overruns_writes_nothing() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let region = net.far.region(3 * FRAGMENT, Access::REMOTE).unwrap();
        let write = Request::write(holding(&a, &pattern(1, 3 * FRAGMENT + 1)), region.remote());
        explains(fails(&mut a, write, Status::RemoteAccess), "ends 1 byte past");
        same_bytes(&region.to_vec(), &[0; 3 * FRAGMENT]);
    });
}

#[test]
fn the_qp_must_allow_the_operation_too() {
    each_net(|net| {
        let region = net.far.region(8, Access::REMOTE).unwrap();
        for (operation, right) in OneSided::ALL {
            let access = Access::REMOTE - right;
            let (mut a, _b) = net.pair_with(ConnectOptions { access, ..Default::default() });
            let error = fails_somehow(
                &mut a,
                operation.at(&net.near, region.remote()),
                Status::RemoteAccess,
            );
            explains(error, format!("access flags lack {right}"));
        }
        assert_eq!(region.to_vec(), [0; 8]);
    });
}

#[test]
fn a_receive_one_byte_too_short_fails_both_ends() {
    each_net(|net| {
        for len in [100, 3 * FRAGMENT] {
            let (mut a, mut b) = net.pair();
            receive(&mut b, 1, len - 1);
            receive(&mut b, 2, len);
            let message = format!("is {len} bytes, and the posted receive holds {}", len - 1);
            let send = Request::send(room(&a, len));
            explains(fails(&mut a, send, Status::RemoteInvalidRequest), &message);
            explains(completes(b.recv_cq(), 1, Status::LocalLength).error().unwrap(), &message);
            assert_eq!(
                completes(b.recv_cq(), 2, Status::Flushed).into_buffer().unwrap().len(),
                len
            );
        }
    });
}

#[test]
fn a_local_failure_waits_for_the_requests_before_it() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        let foreign = net.near.device().alloc_pd().unwrap().buffer(8).unwrap();
        a.post_send(Request::send(b"first").id(1)).unwrap();
        a.post_send(Request::send(foreign).id(2)).unwrap();
        a.post_send(Request::send(b"third").id(3)).unwrap();
        stays_empty(a.send_cq());
        (1..=2).for_each(|id| receive(&mut b, id, 8));
        for (id, status) in
            [(1, Status::Success), (2, Status::LocalProtection), (3, Status::Flushed)]
        {
            let completion = completes(a.send_cq(), id, status);
            assert_eq!(completion.error().is_some(), id > 1);
            on_the_emulator(|| assert_eq!(completion.cause().is_some(), id > 1));
        }
        assert_eq!(done(b.recv_cq()).data(), b"first");
        stays_empty(b.recv_cq());
        assert_eq!(b.state().unwrap(), QpState::Rts);
    });
}

#[test]
fn a_misaligned_atomic_is_refused() {
    each_net(|net| {
        let ((mut a, _b), region) = (net.pair(), net.far.region(16, Access::REMOTE).unwrap());
        let add = OneSided::Add.at(&net.near, region.remote().at(4));
        explains(fails(&mut a, add, Status::RemoteInvalidRequest), "multiple of 8");
        assert_eq!(region.to_vec(), [0; 16]);
    });
}

#[test]
fn a_local_failure_has_its_own_status() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let foreign = net.near.device().alloc_pd().unwrap().buffer(8).unwrap();
        explains(fails(&mut a, Request::send(foreign), Status::LocalProtection), "domain");
    });
}
