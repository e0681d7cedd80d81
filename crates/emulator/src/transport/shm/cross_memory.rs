//! Cross-memory writes: a requester writes a few bytes to the responder through `/proc/PID/mem`.
//!
//! Permission is given and revoked with a [`MappingHandle`], as for a direct mapping. The `iovec` list
//! that the kernel copies from lies in the ring. To revoke during a write, the responder
//! invalidates that list, and waits until the requester has finished or is not running: a stopped
//! thread has either completed its system call or not yet read the list. The data lies in the ring
//! too, because a page of the program's could block the thread inside the call (under
//! `userfaultfd`), and it would then look stopped.
//!
//! By editing the list, a responder could have any of the requester's memory copied to it. So the
//! responder must first prove that it can read that memory anyway.

use super::ring::{
    CROSS_MEMORY_BYTES, CROSS_MEMORY_COUNT, CROSS_MEMORY_LIST, CROSS_MEMORY_THREAD, halves, pair,
};
use super::thread_state::ThreadState;
use super::{Connection, MappingHandle, ShmRing, has_descriptor_headroom};
use crate::outputs::env_switch;
use bnxt_re_backend::{Key, QpNum};
use bnxt_re_os::sync::{AtomicU64, fence};
use bnxt_re_os::{
    Barrier, CloseOnFork, Span, kernel_stores_words_once, secret, thread_number, uncancelled,
    write_listed,
};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// User-mode CPU time, in clock ticks, that proves that a thread has left a system call.
const USER_TICKS: u64 = 10;

/// The requester's secret, and the address at which the responder holds a copy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proof {
    address: u64,
    value: u64,
}

/// A request for cross-memory writes to a region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CrossMemoryRequest {
    /// The responder's QP.
    pub responder: QpNum,
    /// The region's key.
    pub key: Key,
    /// The requester's [`CrossMemoryWriter::challenge`].
    pub challenge: u64,
}

/// Permission for cross-memory writes to a region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CrossMemoryOffer {
    /// Identifies the permission, for revocation.
    pub handle: MappingHandle,
    /// The QP that may use it.
    pub requester: QpNum,
    /// The responder's QP.
    pub responder: QpNum,
    /// The region's first address, as requests give it.
    pub start: u64,
    /// Bytes in the region.
    pub length: u64,
    /// Where the region is in the responder's memory.
    pub address: u64,
    /// The response to the challenge.
    pub proof: Proof,
}

fn open_memory(connection: &Connection, writable: bool) -> io::Result<(u32, CloseOnFork<File>)> {
    let process = connection.process().ok_or(ErrorKind::NotFound)?;
    let open = || File::options().read(true).write(writable).open(format!("/proc/{process}/mem"));
    Ok((process, uncancelled(|| CloseOnFork::open(open))?))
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

/// The requester's side of the cross-memory writes to one peer.
#[derive(Debug)]
pub struct CrossMemoryWriter {
    memory: CloseOnFork<File>,
    secret: Box<u64>,
}

impl CrossMemoryWriter {
    /// Opens the responder's memory, if the user has asked for that and the kernel allows it.
    ///
    /// It is off by default. If an interrupt comes during the kernel's `rep movsb`, the CPU can store
    /// the last byte again afterwards, over whatever the responder's program has put there since.
    pub fn open(connection: &Connection) -> Option<Self> {
        let is_wanted = env_switch("BNXT_RE_CROSS_MEMORY") && kernel_stores_words_once();
        let (_, memory) = is_wanted.then(|| open_memory(connection, true))?.ok()?;
        has_descriptor_headroom(&*memory).then(|| Self { memory, secret: Box::new(secret()) })
    }

    /// The address of the secret that the responder must read.
    pub fn challenge(&self) -> u64 {
        address_of(&self.secret)
    }

    /// Whether the responder has read the secret, and is the process whose memory is open.
    pub fn accepts(&self, Proof { address, value }: Proof) -> bool {
        value == *self.secret && read_word(&self.memory, address) == Some(value)
    }

    /// The length of the final piece, which must land last and in one store. `None` if this WRITE
    /// cannot be a cross-memory write.
    pub fn last_piece(address: u64, length: usize) -> Option<usize> {
        let last = length.min(8);
        let is_aligned = address.wrapping_add(length as u64).is_multiple_of(last as u64);
        (length <= CROSS_MEMORY_BYTES && last.is_power_of_two() && is_aligned).then_some(last)
    }

    /// Writes `source` at the responder's `address`, unless the handle has been revoked. After a
    /// failure, the final piece has not been written.
    pub fn write(
        &self,
        ring: &ShmRing,
        handle: MappingHandle,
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
        let pass = handle.enter(ring, Barrier::EVEN, 0, 0)?;
        let pieces = &list(ring)[usize::from(body.is_empty())..];
        if write_listed(self.memory.as_fd(), pieces, address) != source.len() {
            return None;
        }
        let count = &ring.words()[CROSS_MEMORY_COUNT];
        count.store(count.load(Relaxed).wrapping_add(pair(1, source.len() as u32)), Relaxed);
        pass.finish(1);
        Some(())
    }
}

/// The responder's side of a link's cross-memory writes.
#[derive(Debug)]
pub struct CrossMemoryTarget {
    requester: u32,
    /// A copy of the requester's secret, for the requester to read back.
    echo: Box<u64>,
    count_seen: u64,
}

impl CrossMemoryTarget {
    /// Reads the requester's secret at `challenge`, where the kernel allows that.
    pub fn open(connection: &Connection, challenge: u64) -> Option<Self> {
        let (requester, memory) = open_memory(connection, false).ok()?;
        Some(Self { requester, echo: Box::new(read_word(&memory, challenge)?), count_seen: 0 })
    }

    /// The response to the requester's challenge.
    pub fn proof(&self) -> Proof {
        Proof { address: address_of(&self.echo), value: *self.echo }
    }

    /// The number of WRITEs, and of bytes, that have arrived since the last call.
    pub fn take_counts(&mut self, ring: &ShmRing) -> (u32, u32) {
        let count = ring.words()[CROSS_MEMORY_COUNT].load(Relaxed);
        halves(count.wrapping_sub(std::mem::replace(&mut self.count_seen, count)))
    }

    /// After `handle` has been revoked, waits until no write under it can still land.
    pub fn drain(&self, ring: &ShmRing, connection: &Connection, handle: MappingHandle) {
        fence(SeqCst);
        let mut first_seen = None;
        // A killed requester leaves the in-use word set, and its thread id may be reused.
        while handle.is_in_use(ring) && !connection.has_hung_up() {
            list(ring).iter().for_each(|[start, _]| start.store(u64::MAX, Relaxed));
            fence(SeqCst);
            let thread = ring.words()[CROSS_MEMORY_THREAD].load(Relaxed);
            match uncancelled(|| ThreadState::of(self.requester, thread)) {
                ThreadState::NotRunnable => return,
                // The thread has left the system call, say for a signal handler that never returns.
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
