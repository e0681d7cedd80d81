//! Cross-memory writes: small WRITEs that reach a sleeping owner's memory through the kernel.

use crate::peer::*;
use crate::support::procfs::may_reach;
use crate::support::*;
use bnxt_re::*;
use bnxt_re_backend::{Backend, RegionMemory};
use bnxt_re_os::Registered;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;
use test_support::nic;

const WORDS: usize = 8;
/// Enough wake-ups for the requester to ask for cross-memory writes several times.
const ENOUGH: u64 = 300;

/// Writes `number` to each word, and lets the owner fall asleep again if that woke it. Returns the
/// status, and the count of cross-memory writes so far.
fn write(qp: &mut QueuePair, at: RemoteAddress, number: u64) -> (Status, u64) {
    let (before, words) = (counters(qp).inlet_writes, [number.to_ne_bytes(); WORDS]);
    qp.post_send(Request::write(words.as_flattened(), at)).unwrap();
    let status = qp.send_cq().wait(PATIENCE).unwrap().status();
    if counters(qp).inlet_writes == before {
        std::thread::sleep(Duration::from_micros(200));
    }
    (status, counters(qp).inlet_writes)
}

/// Writes increasing numbers until one is a cross-memory write, where those are possible. Returns
/// the last number.
fn warm_up(qp: &mut QueuePair, at: RemoteAddress) -> u64 {
    let (mut number, before) = (0, counters(qp).inlet_writes);
    let is_allowed = may_reach(std::os::unix::process::parent_id());
    eventually("WRITEs cross memory", || {
        number += 1;
        let outcome = write(qp, at, number);
        assert!(outcome.0 == Status::Success && (is_allowed || outcome.1 == 0));
        if is_allowed { outcome.1 > before } else { number == ENOUGH }
    });
    number
}

#[test]
fn they_land_in_order_are_counted_and_keep_to_the_region() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let at = line.accept(&mut qp).at(8);
        let first = warm_up(&mut qp, at) + 1;
        let last = first + 2 * ENOUGH;
        (first..=last).for_each(|number| assert_eq!(write(&mut qp, at, number).0, Status::Success));
        run(&mut qp, Request::send(&last.to_ne_bytes()));
        write(&mut qp, at, u64::MAX);
        line.tell(qp.query().unwrap().sq_psn);
        line.meet();
        warm_up(&mut qp, at);
        assert_eq!(write(&mut qp, at.at(8), 1).0, Status::RemoteAccess);
    });
    let (mut peer, mut qp) = stage.connected();
    receive(&mut qp, 0, 8);
    let region = peer.offer(&stage.pd, Memory::Ordinary, 8 + 8 * WORDS);
    let mut seen = 0;
    while seen != u64::MAX {
        let (last, first) = (region.word(8 * WORDS).load(Acquire), region.word(8).load(Acquire));
        assert!(seen <= last && last <= first, "{last} came after {seen} and before {first}");
        seen = last;
    }
    let writes = 1 + u64::from_ne_bytes(done(qp.recv_cq()).data().try_into().unwrap());
    assert_eq!(peer.hear::<Option<u32>>(), qp.query().unwrap().rq_psn);
    let served = stage.pd.device().counters().unwrap().served;
    assert_eq!((served.writes, served.bytes), (writes, 8 * WORDS as u64 * writes + 8));
    peer.meet();
    peer.finish();
    assert_eq!(region.word(0).load(Acquire), 0);
}

/// A peer's role: writes to each region that it is offered, until a WRITE fails.
fn writer(line: &mut Line) {
    let pd = open();
    while let Some(()) = line.listen() {
        let mut qp = line.connect_with(&pd.qp(), no_retries());
        let at = line.hear();
        warm_up(&mut qp, at);
        line.tell(());
        while write(&mut qp, at, 1).0 == Status::Success {}
        line.tell(());
    }
}

fn no_retries() -> ConnectOptions {
    ConnectOptions { timeout: 1, retry_count: 0, ..ConnectOptions::default() }
}

#[test]
fn none_lands_once_its_region_or_its_qp_has_gone() {
    let stage = Stage::with_peer(writer);
    let (mut peer, nic, zeros) = (stage.start(), nic(stage.pd.device()), [0; 8 * WORDS]);
    for trial in 0..32 {
        let memory = Registered::from_vec(zeros.to_vec());
        let address = memory.span().address() as u64;
        let access = Access::LOCAL_WRITE | Access::REMOTE;
        let key = nic
            .reg_mr(stage.pd.id(), RegionMemory::Owned(memory.clone()), address, access.into())
            .unwrap();
        peer.tell(());
        let qp = peer.connect(&stage.pd);
        peer.tell(RemoteAddress { address, key });
        peer.hear::<()>();
        if trial % 4 != 0 {
            peer.stop();
        }
        if trial % 3 == 0 {
            drop(qp)
        } else {
            nic.dereg_mr(key).unwrap()
        }
        memory.span().copy_from_slice(&zeros);
        peer.resume();
        peer.hear::<()>();
        same_bytes(&memory.into_vec(), &zeros);
    }
    peer.finish();
}
