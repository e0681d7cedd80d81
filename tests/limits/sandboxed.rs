//! Everything works with no way into another process's memory, and no `membarrier`.

use crate::peer::*;
use crate::process::*;
use crate::sandbox::{SHORTCUTS, refuse};
use crate::support::*;
use bnxt_re::*;
use nix::libc;
use std::time::Duration;

const SLOWLY_WRITTEN: usize = 8 * 300;

/// Drops this thread's capabilities, with which root could open any process's memory.
#[allow(unsafe_code)]
fn drop_capabilities() {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, none) = ([VERSION_3, 0], [0_u32; 6]);
    // SAFETY: both arrays have the sizes that this version reads.
    assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), none.as_ptr()) }, 0);
}

fn enter_sandbox() {
    drop_capabilities();
    refuse(SHORTCUTS, libc::EPERM);
    assert!(!bnxt_re_os::Barrier::new().is_asymmetric());
}

/// The owner sleeps in a `read`, and never polls.
fn closed_owner(line: &mut Line) {
    if line.hear() {
        enter_sandbox();
    }
    nix::sys::prctl::set_dumpable(false).unwrap();
    sleeping_target(line);
}

/// Sends small WRITEs that each find the owner asleep, which makes a requester use cross-memory
/// writes if it can. All must land. Returns whether any was a cross-memory write.
fn write_slowly(qp: &mut QueuePair, remote: RemoteAddress) -> bool {
    let bytes = pattern(1, SLOWLY_WRITTEN);
    for (at, word) in bytes.chunks(8).enumerate() {
        run(qp, Request::write(word, remote.at(8 * at)));
        std::thread::sleep(Duration::from_micros(200));
    }
    let buffer = room(qp, SLOWLY_WRITTEN);
    same_bytes(run(qp, Request::read(buffer, remote)).data(), &bytes);
    counters(qp).inlet_writes != 0
}

fn use_owner(stage: &Stage, owner_is_sandboxed: bool) {
    for memory in Memory::ALL {
        let mut peer = stage.start();
        peer.tell(owner_is_sandboxed);
        let mut qp = peer.connect(&stage.pd);
        let opened = std::fs::File::options().write(true).open(format!("/proc/{}/mem", peer.pid()));
        assert_eq!(opened.unwrap_err().raw_os_error(), Some(libc::EACCES));
        peer.tell(memory);
        let remote = peer.accept(&mut qp);
        if memory == Memory::Ordinary {
            assert!(!write_slowly(&mut qp, remote));
        }
        for round in 0..20 {
            let words = (0..100).map(|word| pattern(round << 8 | word, 8)).collect::<Vec<_>>();
            for (at, word) in words.iter().enumerate() {
                run(&mut qp, Request::write(&word[..], remote.at(8 * at)));
            }
            let buffer = room(&qp, 800);
            assert_eq!(run(&mut qp, Request::read(buffer, remote)).data(), words.concat());
            run(&mut qp, Request::send(b"a send"));
            std::thread::sleep(Duration::from_millis(2));
        }
        use_every_one_sided_opcode(&mut qp, remote);
        peer.kill();
        fails(&mut qp, Request::send(()), Status::RetriesExceeded);
    }
}

/// The sandbox applies to this thread, the progress thread that it starts, and the peers.
#[test]
fn a_sandboxed_requester_reaches_a_sandboxed_owner() {
    enter_sandbox();
    let stage = Stage::with_peer(closed_owner);
    refuse(&[libc::SYS_rseq], libc::ENOSYS);
    use_owner(&stage, true);
}

#[test]
fn a_free_requester_reaches_an_owner_that_is_closed_or_sandboxed() {
    drop_capabilities();
    let stage = Stage::with_peer(closed_owner);
    [false, true].map(|owner_is_sandboxed| use_owner(&stage, owner_is_sandboxed));
}

#[test]
fn a_requester_uses_the_ring_if_it_is_closed_cannot_write_or_is_short_of_descriptors() {
    let obstacles: [fn() -> Option<Cap>; 4] = [
        || None,
        || nix::sys::prctl::set_dumpable(false).map(|()| None).unwrap(),
        || {
            refuse(&[libc::SYS_pwritev], libc::EPERM);
            None
        },
        || Some(Cap::descriptors(64)),
    ];
    // Both ends are peers with no capabilities, so that only the obstacle is in the way.
    drop_capabilities();
    nix::sys::prctl::set_no_new_privs().unwrap();
    let stage = Stage::with_peer(|line| {
        let (index, owner): (Option<usize>, u32) = line.hear();
        let _obstacle = index.map(|index| obstacles[index]());
        let mut qp = line.connect(&open());
        let _region = line.offer(qp.pd(), Memory::Ordinary, SLOWLY_WRITTEN);
        let remote = line.accept(&mut qp);
        match index {
            // With no obstacle, the same WRITEs become cross-memory writes wherever the kernel
            // allows.
            Some(0) if procfs::may_reach(owner) => {
                eventually("one is used", || write_slowly(&mut qp, remote))
            }
            Some(_) => assert!(!write_slowly(&mut qp, remote)),
            None => {}
        }
        line.meet();
    });
    for index in 0..obstacles.len() {
        let (mut requester, mut owner) = (stage.start(), stage.start());
        requester.tell((Some(index), owner.pid().as_raw()));
        owner.tell((None::<usize>, 0));
        relay([requester, owner]);
    }
}
