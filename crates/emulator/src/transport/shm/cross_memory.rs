//! Inlets: grants under which a requester writes a few bytes through `/proc/PID/mem`.
//!
//! The list that the kernel copies from lies in the lane. To end an inlet that is in use, the
//! responder spoils the list, and waits until the requester has left or is not running: a thread
//! that is stopped has either finished its system call or has yet to read the list. The
//! bytes lie in the lane too. The program's own page could put the thread to sleep inside the
//! call, under `userfaultfd`, and it would then look stopped.
//!
//! By that list a responder could have any of the requester's memory copied to it. So it must
//! first prove that it can read that memory anyway.

use super::channel::can_be_spared;
use super::ring::{
    CROSS_MEMORY_BYTES, CROSS_MEMORY_COUNT, CROSS_MEMORY_LIST, CROSS_MEMORY_THREAD, halves, pair,
};
use super::thread_state::ThreadState;
use super::{Channel, ShmRing, Ticket};
use bnxt_re_backend::{Key, QpNum};
use bnxt_re_os::sync::{AtomicU64, fence};
use bnxt_re_os::{
    Barrier, Span, Uninherited, kernel_stores_words_once, secret, thread_number, uncancelled,
    write_listed,
};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Hundredths of a second in user mode that show that a thread is not inside one system call.
const USER_TICKS: u64 = 10;

/// A word in a process's memory, and where it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proof {
    address: u64,
    value: u64,
}

/// A requester's wish for an inlet.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CrossMemoryRequest {
    /// The QP that it writes to.
    pub responder: QpNum,
    /// The region's key.
    pub key: Key,
    /// The requester's [`CrossMemoryWriter::challenge`].
    pub challenge: u64,
}

/// What an inlet covers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CrossMemoryOffer {
    /// Its name.
    pub ticket: Ticket,
    /// The QP that may use it.
    pub requester: QpNum,
    /// The QP that it stands in for.
    pub responder: QpNum,
    /// The region's first address, as requests give it.
    pub start: u64,
    /// Bytes in the region.
    pub length: u64,
    /// Where the region is in the responder's memory.
    pub address: u64,
    /// The answer to the challenge.
    pub proof: Proof,
}

fn open_memory(channel: &Channel, writable: bool) -> io::Result<(u32, Uninherited<File>)> {
    let process = channel.process().ok_or(ErrorKind::NotFound)?;
    let open = || File::options().read(true).write(writable).open(format!("/proc/{process}/mem"));
    Ok((process, uncancelled(|| Uninherited::open(open))?))
}

fn read_word(memory: &File, address: u64) -> Option<u64> {
    let mut word = [0; 8];
    uncancelled(|| memory.read_exact_at(&mut word, address)).ok()?;
    Some(u64::from_ne_bytes(word))
}

fn address_of(word: &u64) -> u64 {
    std::ptr::from_ref(word).expose_provenance() as u64
}

fn list(ring: &ShmRing) -> &[[AtomicU64; 2]] {
    ring.words()[CROSS_MEMORY_LIST..][..4].as_chunks().0
}

/// The requester's end of a lane's inlets.
#[derive(Debug)]
pub struct CrossMemoryWriter {
    memory: Uninherited<File>,
    secret: Box<u64>,
}

impl CrossMemoryWriter {
    /// Opens the responder's memory, where the kernel allows that.
    pub fn open(channel: &Channel) -> Option<Self> {
        let (_, memory) = kernel_stores_words_once().then(|| open_memory(channel, true))?.ok()?;
        can_be_spared(&*memory).then(|| Self { memory, secret: Box::new(secret()) })
    }

    /// The address of the word that the responder must read.
    pub fn challenge(&self) -> u64 {
        address_of(&self.secret)
    }

    /// Whether the responder has read that word, and is the process whose memory is open.
    pub fn accepts(&self, Proof { address, value }: Proof) -> bool {
        value == *self.secret && read_word(&self.memory, address) == Some(value)
    }

    /// The length of the piece that must land last and whole, if a WRITE can take an inlet.
    pub fn last_piece(address: u64, length: usize) -> Option<usize> {
        let last = length.min(8);
        let is_aligned = address.wrapping_add(length as u64).is_multiple_of(last as u64);
        (length <= CROSS_MEMORY_BYTES && last.is_power_of_two() && is_aligned).then_some(last)
    }

    /// Writes `source` at the responder's `address`, unless the inlet has ended. After a failure
    /// the last piece has not landed.
    pub fn write(
        &self,
        ring: &ShmRing,
        ticket: Ticket,
        address: u64,
        source: Span<'_>,
    ) -> Option<()> {
        let data = ring.cross_memory_data(source.len())?;
        data.try_copy_from(source).ok()?;
        let (body, last) = data.split(data.len() - Self::last_piece(address, data.len())?);
        for ([start, length], piece) in list(ring).iter().zip([body, last]) {
            start.store(piece.address() as u64, Relaxed);
            length.store(piece.len() as u64, Relaxed);
        }
        ring.words()[CROSS_MEMORY_THREAD].store(thread_number().into(), Relaxed);
        let pass = ticket.enter(ring, Barrier::EVEN, 0, 0)?;
        let pieces = &list(ring)[usize::from(body.is_empty())..];
        if write_listed(self.memory.as_fd(), pieces, address) != source.len() {
            return None;
        }
        let tally = &ring.words()[CROSS_MEMORY_COUNT];
        tally.store(tally.load(Relaxed).wrapping_add(pair(1, source.len() as u32)), Relaxed);
        pass.finish(1);
        Some(())
    }
}

/// The responder's end of a lane's inlets.
#[derive(Debug)]
pub struct CrossMemoryTarget {
    requester: u32,
    /// The requester's secret, where it can read it back.
    echo: Box<u64>,
    tally_seen: u64,
}

impl CrossMemoryTarget {
    /// Reads the requester's word at `challenge`, where the kernel allows that.
    pub fn open(channel: &Channel, challenge: u64) -> Option<Self> {
        let (requester, memory) = open_memory(channel, false).ok()?;
        Some(Self { requester, echo: Box::new(read_word(&memory, challenge)?), tally_seen: 0 })
    }

    /// What the requester asks to see.
    pub fn proof(&self) -> Proof {
        Proof { address: address_of(&self.echo), value: *self.echo }
    }

    /// The WRITEs and the bytes that have come in since the last call.
    pub fn take_tally(&mut self, ring: &ShmRing) -> (u32, u32) {
        let tally = ring.words()[CROSS_MEMORY_COUNT].load(Relaxed);
        halves(tally.wrapping_sub(std::mem::replace(&mut self.tally_seen, tally)))
    }

    /// After an inlet has been revoked: returns once nothing more can come through it.
    pub fn bar(&self, ring: &ShmRing, channel: &Channel, ticket: Ticket) {
        fence(SeqCst);
        let mut first_seen = None;
        // The mark outlives a requester that is killed, and its thread's number may be used again.
        while ticket.is_in_use(ring) && !channel.has_hung_up() {
            list(ring).iter().for_each(|[start, _]| start.store(u64::MAX, Relaxed));
            fence(SeqCst);
            let thread = ring.words()[CROSS_MEMORY_THREAD].load(Relaxed);
            match uncancelled(|| ThreadState::of(self.requester, thread)) {
                ThreadState::Resting => return,
                // It has been outside the kernel since, as in a signal's handler that never returns.
                ThreadState::Running { user_ticks }
                    if user_ticks >= *first_seen.get_or_insert(user_ticks) + USER_TICKS =>
                {
                    return;
                }
                _ => uncancelled(|| std::thread::sleep(Duration::from_micros(20))),
            }
        }
    }
}
