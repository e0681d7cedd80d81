//! `fork` children, and other tests that need an address space to themselves.
#![allow(unsafe_code)]

use crate::exits::{fails_and_flushes, load};
use crate::peer::*;
use crate::support::fork::{forked, succeeds};
use crate::support::*;
use bnxt_re::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[test]
fn a_child_cannot_disturb_its_parents_queues() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let memory = line.hear();
        let region = line.offer(qp.pd(), memory, TARGET_BYTES);
        let theirs = line.accept(&mut qp);
        (0..2).for_each(|id| receive(&mut qp, id, 8));
        qp.recv_cq().arm().unwrap();
        assert!(readable(qp.recv_cq().descriptor().unwrap(), PATIENCE));

        let (child, (mut qp, _region)) = forked((qp, region), |(mut qp, _region)| {
            // A post may reach the child's own copy of the ring, but must get no further.
            let _ = qp.post_send(Request::send(b"child's"));
            let _ = qp.post_send(Request::write(b"child's", theirs));
            let _ = qp.post_recv(9, ());
            let _ = qp.recv_cq().arm();
            let mut polls: Vec<_> = (0..4).map(|_| qp.recv_cq().wait(QUIET)).collect();
            assert!(matches!(polls.pop(), Some(Err(Error::Inherited))));
            assert!(matches!(qp.modify(&QpAttributes::to(QpState::Error)), Err(Error::Inherited)));
            assert!(matches!(qp.pd().buffer(8), Err(Error::Inherited)));
        });
        succeeds(child);
        assert!(readable(qp.recv_cq().descriptor().unwrap(), QUIET), "the child took the wake-up");
        assert_eq!(done(qp.recv_cq()).data(), b"before");
        run(&mut qp, Request::send(b"parent's"));
        assert_eq!(completes(qp.recv_cq(), 1, Status::Success).data(), b"after");
    });
    for memory in Memory::ALL {
        let (mut peer, mut qp) = stage.connected();
        peer.tell(memory);
        let remote = peer.accept(&mut qp);
        let own = peer.offer(&stage.pd, memory, 8);
        run(&mut qp, Request::send(b"before"));
        receive(&mut qp, 0, 8);
        assert_eq!(done(qp.recv_cq()).data(), b"parent's");
        use_every_one_sided_opcode(&mut qp, remote);
        run(&mut qp, Request::send(b"after"));
        assert_eq!(own.to_vec(), [0; 8]);
        peer.finish();
    }
}

#[test]
fn a_child_does_not_wait_for_a_thread_that_was_polling() {
    alone(|| {
        let (cq, is_over) = (open().device().create_cq(8).unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    cq.capacity();
                }
            });
            let poll = |()| {
                nix::unistd::alarm::set(PATIENCE.as_secs() as u32);
                assert!(matches!(cq.poll(), Err(Error::Inherited)));
                assert!(matches!(cq.poll_into(&mut Vec::new(), 4), Err(Error::Inherited)));
            };
            let children: Vec<_> = (0..30).map(|_| forked((), poll).0).collect();
            is_over.store(true, Relaxed);
            children.into_iter().for_each(succeeds);
        });
    });
}

#[test]
fn a_child_opens_the_device_afresh() {
    let stage = Stage::with_peer(|line| {
        let qp = line.connect(&open());
        let (child, mut qp) = forked(qp, |inherited| {
            let mut qp = line.connect(&open());
            // This must not close descriptors whose numbers the new device has been given.
            drop(inherited);
            run(&mut qp, Request::send(b"child"));
        });
        succeeds(child);
        run(&mut qp, Request::send(b"parent"));
    });
    let (mut peer, to_parent) = stage.connected();
    let to_child = peer.connect(&stage.pd);
    assert_ne!(to_child.query().unwrap().dest_qp, to_parent.query().unwrap().dest_qp);
    let mut qps = [to_child, to_parent];
    for (qp, message) in qps.iter_mut().zip(["child", "parent"]) {
        receive(qp, 0, 8);
        assert_eq!(done(qp.recv_cq()).data(), message.as_bytes());
    }
    peer.finish();
}

#[test]
fn a_living_child_does_not_hide_its_parents_death() {
    let stage = Stage::with_peer(|line| {
        let qp = line.connect(&open());
        let memory = line.hear();
        let _region = line.offer(qp.pd(), memory, TARGET_BYTES);
        line.hear::<()>();
        // The child lives until the test closes its socket.
        let (child, ()) = forked((), |()| {
            while line.listen::<()>().is_some() {
                line.tell(());
            }
        });
        succeeds(child);
    });
    for memory in Memory::ALL {
        let (mut peer, mut qp, remote) = start_target(&stage, memory, impatient());
        peer.tell(());
        peer.meet();
        peer.kill();
        load(&mut qp, remote);
        fails_and_flushes(&qp);
        peer.meet();
    }
}

#[test]
fn a_range_with_a_hole_cannot_be_registered() {
    alone(|| {
        const PART: usize = 1 << 16;
        let pd = open();
        let mapping = memmap2::MmapMut::map_anon(3 * PART).unwrap();
        let base = std::mem::ManuallyDrop::new(mapping).as_mut_ptr();
        // SAFETY: nothing else uses the mapping, and no request is posted.
        let register = |len| unsafe { pd.register_raw(base, len, Access::LOCAL_WRITE) };
        register(3 * PART).unwrap();
        // SAFETY: as above.
        assert_eq!(unsafe { nix::libc::munmap(base.wrapping_add(PART).cast(), PART) }, 0);
        let error = register(3 * PART).unwrap_err();
        assert_eq!(error.errno(), nix::libc::EFAULT);
        says(error, format!("{} bytes at {base:p}, not all mapped", 3 * PART));
        register(PART).unwrap();
    });
}

#[test]
fn a_fork_may_come_as_a_devices_thread_starts_or_ends() {
    alone(|| {
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        // This thread is the test's own, so it must have started before any fork.
        let (started, has_started) = std::sync::mpsc::channel();
        let opener = std::thread::spawn(move || {
            while !IS_OVER.load(Relaxed) {
                drop(open());
                let _ = started.send(());
            }
        });
        has_started.recv().unwrap();
        for _ in 0..100 {
            let (child, ()) = forked((), |()| {
                nix::unistd::alarm::set(PATIENCE.as_secs() as u32);
                drop(open());
                std::thread::spawn(|| ()).join().unwrap();
            });
            succeeds(child);
        }
        IS_OVER.store(true, Relaxed);
        opener.join().unwrap();
    });
}
