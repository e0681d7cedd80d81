//! Memory windows of both types.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

const TYPES: [WindowType; 2] = [WindowType::One, WindowType::Two];

/// A connected pair, whose far end has bound a window for WRITEs to bytes 64 to 72 of a region.
struct Bound {
    a: QueuePair,
    b: QueuePair,
    region: Region,
    window: Window,
}

impl Bound {
    fn new(net: &Net, kind: WindowType) -> Self {
        let (a, mut b) = net.pair();
        let region = net.far.region(256, Access::WINDOW_BIND).unwrap();
        let mut window = net.far.window(kind).unwrap();
        let bound = run(&mut b, window.bind(&region, 64..72, Access::REMOTE_WRITE));
        assert_eq!(bound.opcode(), CompletionOpcode::Bind);
        let mut bound = Self { a, b, region, window };
        bound.writes_at(64);
        bound
    }

    #[track_caller]
    fn writes_at(&mut self, offset: usize) {
        self.region.write(0, &[0; 256]);
        run(&mut self.a, Request::write(b"a window", self.window.remote()));
        let mut expected = [0; 256];
        expected[offset..][..8].copy_from_slice(b"a window");
        same_bytes(&self.region.to_vec(), &expected);
    }
}

#[track_caller]
fn refused(qp: &mut QueuePair, at: RemoteAddress) -> Error {
    fails(qp, Request::write(b"refused!", at), Status::RemoteAccess)
}

#[test]
fn a_window_opens_only_its_range() {
    each_net(|net| {
        for kind in TYPES {
            let mut it = Bound::new(net, kind);
            explains(refused(&mut it.a, it.window.remote().at(1)), "1 byte past the 8-byte region");
        }
    });
}

#[test]
fn a_window_gives_only_its_rights_and_only_to_its_key() {
    each_net(|net| {
        for kind in TYPES {
            let mut it = Bound::new(net, kind);
            let read = Request::read(room(&it.a, 8), it.window.remote());
            explains(fails(&mut it.a, read, Status::RemoteAccess), "lacks REMOTE_READ");
            let mut it = Bound::new(net, kind);
            explains(refused(&mut it.a, it.region.remote().at(64)), "lacks REMOTE_WRITE");
        }
    });
}

#[test]
fn type_1_rebinds_at_will_and_the_old_key_dies() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::One);
        let old = it.window.remote();
        run(&mut it.b, it.window.bind(&it.region, 128..136, Access::REMOTE_WRITE));
        it.writes_at(128);
        explains(
            refused(&mut it.a, old),
            format!("key {} is not its window's current key", old.key),
        );

        let mut it = Bound::new(net, WindowType::One);
        run(&mut it.b, it.window.bind(&it.region, 64..64, Access::REMOTE_WRITE));
        refused(&mut it.a, it.window.remote());
        let mut it = Bound::new(net, WindowType::One);
        let error =
            fails_somehow(&mut it.b, Request::invalidate(it.window.key()), Status::WindowBind);
        explains(error, "not a type 2 window");
    });
}

#[test]
fn a_refused_key_is_told_by_what_became_of_its_window() {
    each_net(|net| {
        for (is_dropped, words) in [(false, "current key"), (true, "has been deregistered")] {
            let Bound { mut a, mut b, region, mut window } = Bound::new(net, WindowType::One);
            let first = window.remote();
            (0..3).for_each(|_| _ = run(&mut b, window.bind(&region, 0..8, Access::REMOTE_WRITE)));
            let _kept = (!is_dropped).then_some(window);
            explains(refused(&mut a, first), words);
        }
        for kind in TYPES {
            let ((mut a, _b), window) = (net.pair(), net.far.window(kind).unwrap());
            explains(refused(&mut a, window.remote()), "has never been bound");
        }
        let Bound { mut b, region, .. } = Bound::new(net, WindowType::One);
        let mut window = net.far.window(WindowType::Two).unwrap();
        let empty = window.bind(&region, 8..8, Access::REMOTE_WRITE);
        explains(fails_somehow(&mut b, empty, Status::WindowBind), "the bind is of 0 bytes");
    });
}

#[test]
fn type_2_rebinds_only_after_an_invalidation() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::Two);
        let invalidated = run(&mut it.b, Request::invalidate(it.window.key()));
        assert_eq!(invalidated.opcode(), CompletionOpcode::LocalInvalidate);
        run(&mut it.b, it.window.bind_zero_based(&it.region, 16..24, Access::REMOTE_WRITE));
        assert_eq!(it.window.remote().address, 0);
        it.writes_at(16);
        let again = it.window.bind(&it.region, 0..8, Access::REMOTE_WRITE);
        explains(fails_somehow(&mut it.b, again, Status::WindowBind), "still bound");

        let mut it = Bound::new(net, WindowType::Two);
        run(&mut it.b, Request::invalidate(it.window.key()));
        explains(refused(&mut it.a, it.window.remote()), "invalidated");
    });
}

#[test]
fn a_send_invalidates_a_type_2_window() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::Two);
        receive(&mut it.b, 1, 8);
        run(&mut it.a, Request::send_with_invalidate(b"done", it.window.key()));
        assert_eq!(done(it.b.recv_cq()).data(), b"done");
        explains(refused(&mut it.a, it.window.remote()), "invalidated");
    });
}

#[test]
fn a_receive_names_the_key_that_it_invalidated() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::Two);
        receive(&mut it.b, 1, 8);
        run(&mut it.a, Request::send_with_invalidate((), it.window.key()));
        let got = done(it.b.recv_cq());
        assert_eq!((got.invalidated(), got.immediate()), (Some(it.window.key()), None));
    });
}

#[test]
fn a_send_invalidates_no_other_key() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::Two);
        receive(&mut it.b, 1, 8);
        let send = Request::send_with_invalidate((), it.region.remote().key);
        explains(fails(&mut it.a, send, Status::RemoteAccess), "not a type 2 window");
        explains(completes(it.b.recv_cq(), 1, Status::WindowBind).error().unwrap(), "type 2");
    });
}

#[test]
fn only_type_1_serves_other_qps() {
    each_net(|net| {
        let (mut other, _its_peer) = net.pair();
        let it = Bound::new(net, WindowType::One);
        run(&mut other, Request::write(b"any QP", it.window.remote()));
        let mut it = Bound::new(net, WindowType::Two);
        let message = format!("is bound to QP {}", it.b.number());
        explains(refused(&mut other, it.window.remote()), &message);
        it.writes_at(64);
    });
}

#[test]
fn a_send_invalidates_a_window_only_through_the_qp_that_bound_it() {
    each_net(|net| {
        let mut it = Bound::new(net, WindowType::Two);
        let message = format!("is bound to QP {}", it.b.number());
        let (mut other, mut its_peer) = net.pair();
        receive(&mut its_peer, 1, 8);
        let send = Request::send_with_invalidate((), it.window.key());
        explains(fails(&mut other, send, Status::RemoteAccess), &message);
        it.writes_at(64);
    });
}

#[test]
fn dropping_the_region_or_the_window_closes_it() {
    each_net(|net| {
        for kind in TYPES {
            let mut it = Bound::new(net, kind);
            assert_eq!(&it.region.revoke()[64..72], b"a window");
            explains(refused(&mut it.a, it.window.remote()), "deregistered");
            let mut it = Bound::new(net, kind);
            let remote = it.window.remote();
            drop(it.window);
            explains(refused(&mut it.a, remote), "deregistered");
        }
    });
}

#[test]
fn a_bind_is_checked_against_its_region() {
    each_net(|net| {
        let other = net.far.device().alloc_pd().unwrap();
        let cases = [
            (&net.far, Access::REMOTE, 0..8, "lacks WINDOW_BIND"),
            (&net.far, Access::WINDOW_BIND, 8..65, "ends 1 byte past"),
            (&other, Access::WINDOW_BIND, 0..8, "belongs to protection domain"),
        ];
        for (pd, access, range, message) in cases {
            for kind in TYPES {
                let (region, (_a, mut b)) = (pd.region(64, access).unwrap(), net.pair());
                let mut window = net.far.window(kind).unwrap();
                let bind = window.bind(&region, range.clone(), Access::REMOTE_READ);
                explains(fails_somehow(&mut b, bind, Status::WindowBind), message);
            }
        }
    });
}

#[test]
fn a_bind_that_outlives_its_region_opens_nothing() {
    let net = net();
    let (mut a, _b) = net.pair();
    let region = net.near.register(vec![7; 64], Access::WINDOW_BIND).unwrap();
    let mut window = net.near.window(WindowType::Two).unwrap();
    let bind = window.bind(&region, 0..64, Access::REMOTE_WRITE);
    let _bytes = region.revoke();
    let error = fails_somehow(&mut a, bind, Status::WindowBind);
    on_the_emulator(|| assert!(matches!(error.cause(), Some(Cause::Window(_))), "{error}"));
}

#[test]
fn a_forgotten_window_closes_with_its_region() {
    let net = net();
    let (mut a, mut b) = net.pair();
    let region = net.far.register(vec![7; 64], Access::WINDOW_BIND).unwrap();
    let mut window = net.far.window(WindowType::Two).unwrap();
    run(&mut b, window.bind(&region, 0..64, Access::REMOTE_WRITE));
    let remote = window.remote();
    forget(window);
    let bytes = region.revoke();
    fails(&mut a, Request::write(b"too late", remote), Status::RemoteAccess);
    assert_eq!(bytes, [7; 64]);
    sweep_after(net.far.device());
}

#[test]
fn a_window_binds_again_after_a_bind_that_failed() {
    each_net(|net| {
        for kind in TYPES {
            let region = net.far.region(256, Access::WINDOW_BIND).unwrap();
            let ((_a, mut b), mut window) = (net.pair(), net.far.window(kind).unwrap());
            let too_long = window.bind(&region, 0..257, Access::REMOTE_WRITE);
            fails_somehow(&mut b, too_long, Status::WindowBind);
            // Nor does one that is never posted matter.
            drop(window.bind(&region, 0..8, Access::REMOTE_WRITE));
            let (a, mut b) = net.pair();
            run(&mut b, window.bind(&region, 8..16, Access::REMOTE_WRITE));
            Bound { a, b, region, window }.writes_at(8);
        }
    });
}

#[test]
fn a_region_is_closed_though_the_qp_that_bound_its_window_has_gone() {
    each_net(|net| {
        for kind in TYPES {
            let Bound { a, b, region, window } = Bound::new(net, kind);
            drop((a, b));
            let bytes = region.revoke();
            let (mut a, _b) = net.pair();
            refused(&mut a, window.remote());
            assert_eq!(&bytes[64..72], b"a window");
        }
    });
}

#[test]
fn a_bind_that_outlives_its_window_opens_nothing() {
    each_net(|net| {
        for kind in TYPES {
            let ((_a, mut b), mut window) = (net.pair(), net.far.window(kind).unwrap());
            let region = net.far.region(8, Access::WINDOW_BIND).unwrap();
            let (bind, remote) =
                (window.bind(&region, 0..8, Access::REMOTE_WRITE), window.remote());
            drop(window);
            if b.post_send(bind).is_ok() {
                assert_ne!(b.send_cq().wait(PATIENCE).unwrap().status(), Status::Success);
            }
            let (mut a, _b) = net.pair();
            refused(&mut a, remote);
        }
    });
}
