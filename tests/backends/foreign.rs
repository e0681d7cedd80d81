//! Objects of one device, used on another. Each test tries a second device of the same kind, and an
//! emulated one on another fabric, in both directions.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

fn each_stranger(test: impl Fn(&ProtectionDomain, &ProtectionDomain)) {
    let (net, emulated) = (net(), Device::private().unwrap().alloc_pd().unwrap());
    for (own, foreign) in [(&net.near, &net.far), (&net.near, &emulated), (&emulated, &net.near)] {
        test(own, foreign);
    }
}

/// A request must be refused or fail. Gives back its buffers.
#[track_caller]
fn never_succeeds(qp: &mut QueuePair, request: Request<Buffer>) -> Buffers {
    match qp.post_send(request) {
        Err(refused) => refused.data.into(),
        Ok(()) => {
            let completion = qp.send_cq().wait(PATIENCE).unwrap();
            assert_ne!(completion.status(), Status::Success);
            completion.into_buffers()
        }
    }
}

#[test]
fn a_qp_takes_no_cq_or_srq_of_another_device() {
    each_stranger(|own, foreign| {
        let (cq, srq) = (foreign.device().create_cq(8).unwrap(), foreign.srq(8, 1).unwrap());
        let qp = || own.qp();
        for builder in [qp().cq(&cq), qp().send_cq(&cq), qp().recv_cq(&cq), qp().srq(&srq)] {
            says(builder.rc().unwrap_err(), "one device");
        }
    });
}

#[test]
fn a_buffer_of_another_device_is_never_written() {
    each_stranger(|own, foreign| {
        // Two devices may give out the same keys.
        let (_same_key, theirs) =
            (own.buffer(8).unwrap(), foreign.buffer_from(b"only its").unwrap());
        let ((mut a, _b), source) =
            (own.connected_pair().unwrap(), own.region(8, Access::REMOTE).unwrap());
        let back = never_succeeds(&mut a, Request::read(theirs, source.remote()));
        assert_eq!(gathered(back), b"only its");
    });
}

#[test]
fn an_address_handle_of_another_device_sends_nothing() {
    each_stranger(|own, foreign| {
        let (mut a, mut b) = (own.qp().ud(1).unwrap(), own.qp().ud(1).unwrap());
        let way = foreign.address_handle(Path::to(foreign.device().gid())).unwrap();
        receive(&mut b, 0, 64);
        let send = Request::send(holding(&a, b"astray")).to(&way, b.number(), 1);
        assert_eq!(gathered(never_succeeds(&mut a, send)), b"astray");
        stays_empty(b.recv_cq());
    });
}

#[test]
fn a_window_binds_only_through_its_own_device_and_to_its_own_regions() {
    each_stranger(|own, foreign| {
        for kind in [WindowType::One, WindowType::Two] {
            for (of_window, of_region) in [(own, foreign), (foreign, own), (foreign, foreign)] {
                let (mut a, _b) = own.connected_pair().unwrap();
                let region = of_region.region(8, Access::WINDOW_BIND).unwrap();
                let mut window = of_window.window(kind).unwrap();
                if a.post_send(window.bind(&region, 0..8, Access::REMOTE_WRITE)).is_ok() {
                    assert_ne!(a.send_cq().wait(PATIENCE).unwrap().status(), Status::Success);
                }
            }
        }
    });
}
