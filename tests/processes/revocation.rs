//! Once a key or a QP has been closed to a peer, nothing touches memory through it.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use bnxt_re_backend::{Backend, RegionMemory};
use bnxt_re_os::{Registered, SharedMemory};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use test_support::nic;

/// A peer's role: writes ones over each region that it is offered, until a WRITE fails.
fn writer(line: &mut Line) {
    let pd = open();
    let mut ones = pd.buffer_from(&vec![1; TARGET_BYTES]).unwrap();
    while let Some(()) = line.listen() {
        let mut qp = line.connect_with(&pd.qp(), impatient());
        let remote = line.accept(&mut qp);
        for round in 0.. {
            qp.post_send(Request::write(ones, remote)).unwrap();
            let completion = qp.send_cq().wait(PATIENCE).unwrap();
            let status = completion.status();
            ones = completion.into_buffer().unwrap();
            if round == 0 || status != Status::Success {
                line.tell(status.to_string());
            }
            if status != Status::Success {
                break;
            }
        }
    }
}

/// A way to revoke a peer's access to memory.
#[derive(Clone, Copy, Debug)]
enum Closing {
    Deregister,
    DestroyQp,
    MoveTo(QpState),
    TakeAwayQpAccess,
    /// The QP stops by itself, when a request of its own fails.
    FailQp,
}

impl Closing {
    const ALL: [Self; 6] = [
        Self::Deregister,
        Self::DestroyQp,
        Self::MoveTo(QpState::Error),
        Self::MoveTo(QpState::Reset),
        Self::TakeAwayQpAccess,
        Self::FailQp,
    ];

    /// Returns the status that the peer must get, and the QP if it still exists.
    fn apply(self, mut qp: QueuePair, key: Key) -> (&'static str, Option<QueuePair>) {
        let none = QpAttributes::default();
        match self {
            Self::Deregister => nic(qp.pd().device()).dereg_mr(key).unwrap(),
            Self::DestroyQp => return ("RETRY_EXC_ERR", None),
            Self::MoveTo(to) => _ = qp.modify(&QpAttributes { state: Some(to), ..none }).unwrap(),
            Self::TakeAwayQpAccess => {
                qp.modify(&QpAttributes { access: Some(Access::empty()), ..none }).unwrap();
            }
            Self::FailQp => {
                qp.post_send(Request::invalidate(Key(0))).unwrap();
                assert_ne!(qp.send_cq().wait(PATIENCE).unwrap().status(), Status::Success);
            }
        }
        let is_refused = matches!(self, Self::Deregister | Self::TakeAwayQpAccess);
        (if is_refused { "REM_ACCESS_ERR" } else { "RETRY_EXC_ERR" }, Some(qp))
    }
}

/// Revokes access at various points in a stream of WRITEs, between two actions on the writer. A
/// `Region` frees its memory with its key, so this registers with the NIC directly.
fn nothing_lands(before: fn(&Peer), after: fn(&Peer)) {
    let stage = Stage::with_peer(writer);
    let (mut peer, nic, zeros) = (stage.start(), nic(stage.pd.device()), vec![0; TARGET_BYTES]);
    let cases = Closing::ALL.into_iter().flat_map(|how| Memory::ALL.map(|kind| (how, kind)));
    for (trial, (how, kind)) in (0..48).zip(cases.cycle()) {
        let memory = match kind {
            Memory::Ordinary => Registered::from_vec(zeros.clone()),
            Memory::Shared => SharedMemory::allocate(TARGET_BYTES).unwrap(),
        };
        let (address, access) =
            (memory.span().address() as u64, Access::LOCAL_WRITE | Access::REMOTE);
        let key = nic
            .reg_mr(stage.pd.id(), RegionMemory::Owned(memory.clone()), address, access.into())
            .unwrap();
        peer.tell(());
        let qp = peer.connect(&stage.pd);
        peer.tell((kind, RemoteAddress { address, key }));
        assert_eq!(peer.hear::<String>(), "SUCCESS");
        std::thread::sleep(Duration::from_micros(35 * trial));

        before(&peer);
        let (status, _qp) = how.apply(qp, key);
        assert!(!memory.clone().into_vec().contains(&0), "{kind:?} memory lost its contents");
        memory.span().copy_from_slice(&zeros);
        after(&peer);
        assert_eq!(peer.hear::<String>(), status, "after {how:?}");
        same_bytes(&memory.into_vec(), &zeros);
    }
    peer.finish();
}

#[test]
fn nothing_lands_from_a_running_writer() {
    nothing_lands(|_| (), |_| ());
}

#[test]
fn nothing_lands_from_a_writer_that_was_stopped_in_mid_copy() {
    nothing_lands(Peer::stop, Peer::resume);
}

#[test]
fn a_writer_killed_in_mid_copy_does_not_hold_up_revocation() {
    let stage = Stage::with_peer(writer);
    for memory in Memory::ALL {
        let mut peer = stage.start();
        peer.tell(());
        let _qp = peer.connect(&stage.pd);
        let region = peer.offer(&stage.pd, memory, TARGET_BYTES);
        assert_eq!(peer.hear::<String>(), "SUCCESS");
        peer.kill();
        same_bytes(&region.revoke(), &vec![1; TARGET_BYTES]);
    }
}

#[test]
fn memory_that_moves_from_under_a_stopped_writer_keeps_its_owners_stores() {
    let stage = Stage::with_peer(writer);
    let (mut peer, nic) = (stage.start(), nic(stage.pd.device()));
    let has_moved = |address: u64| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().any(|line| line.starts_with(&format!("{address:x}-")) && line.contains("rw-p"))
    };
    eventually("the writer is stopped in mid-copy", || {
        // The counter shares a page with the start of what is written.
        let memory = SharedMemory::allocate(8 + TARGET_BYTES).unwrap();
        let (counter, rest) = memory.span().split(8);
        let (counter, address) = (counter.word().unwrap(), counter.address() as u64);
        let offer = |peer: &mut Peer| {
            let access = Access::LOCAL_WRITE | Access::REMOTE;
            let key = nic
                .reg_mr(stage.pd.id(), RegionMemory::Owned(memory.clone()), address, access.into())
                .unwrap();
            peer.tell(());
            let qp = peer.connect(&stage.pd);
            peer.tell((Memory::Ordinary, RemoteAddress { address, key }.at(8)));
            assert_eq!(peer.hear::<String>(), "SUCCESS");
            (key, qp)
        };
        let (key, _qp) = offer(&mut peer);
        std::thread::sleep(QUIET);
        peer.stop();
        // Zero it now: a store after the remap would itself copy the page, and hide a missed copy.
        rest.copy_from_slice(&vec![0; TARGET_BYTES]);
        let counted = std::thread::scope(|scope| {
            let revoker = scope.spawn(|| nic.dereg_mr(key).unwrap());
            let add = || (!revoker.is_finished()).then(|| counter.fetch_add(1, Relaxed));
            std::iter::from_fn(add).count()
        });
        assert_eq!(counter.load(Relaxed), counted as u64);
        let revoked = memory.clone().into_vec();
        peer.resume();
        assert_eq!(peer.hear::<String>(), "REM_ACCESS_ERR");
        same_bytes(&memory.clone().into_vec(), &revoked);

        // Under a new key, every WRITE reaches the memory where it is now.
        let (key, _qp) = offer(&mut peer);
        std::thread::sleep(QUIET);
        rest.copy_from_slice(&vec![0; TARGET_BYTES]);
        eventually("another lands", || !memory.clone().into_vec()[8..].contains(&0));
        nic.dereg_mr(key).unwrap();
        assert_eq!(peer.hear::<String>(), "REM_ACCESS_ERR");
        has_moved(address)
    });
    peer.finish();
}
