//! The contents of the file `ports`: a hash table, mapped by every instance, of who holds each key.
//!
//! A record is one word, with a key and an instance number, and only the holder of that number
//! writes or erases it. Every change is one atomic operation, so a process may stop or die anywhere.
//!
//! The file is a header and then segments of blocks. A block has seven slots for records, and the
//! number of the next block in its chain. Chains start in the first segment, and never shrink.

use super::instance::{FORMAT, INSTANCE_BITS, Instance};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_os::sync::AtomicU64;
use bnxt_re_os::{CloseOnFork, Words, check_file_size, uncancelled};
use nix::errno::Errno;
use nix::fcntl::posix_fallocate;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

// The header, in words: a bit for each port of each port space, the versions, and the number of the
// last block that was allocated.
const VERSIONS_AT: usize = (4 << 16) / 64;
const VERSIONS: usize = 511;
const LAST_BLOCK_AT: usize = VERSIONS_AT + VERSIONS;
const HEADER_WORDS: usize = LAST_BLOCK_AT + 1;

/// A block is a cache line.
const BLOCK_WORDS: usize = 8;
const SLOTS: usize = BLOCK_WORDS - 1;
/// With the header, one segment fits any file size limit that a shared-memory link fits.
const SEGMENT_BLOCKS: usize = 1 << 13;
const SEGMENT_WORDS: usize = SEGMENT_BLOCKS * BLOCK_WORDS;
/// 256 MiB, which bounds the effect of a damaged block number.
const MAX_BLOCKS: usize = 1 << 22;

/// What an instance can hold. It has 49 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64);

impl Key {
    fn first_block(self) -> usize {
        let hash = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash >> (64 - SEGMENT_BLOCKS.ilog2())) as usize
    }
}

fn parse(record: u64) -> (Key, u16) {
    (Key(record >> INSTANCE_BITS), record as u16 & ((1 << INSTANCE_BITS) - 1))
}

/// One of this instance's records.
#[derive(Debug)]
struct Held {
    block: usize,
    slot: usize,
    references: usize,
}

#[derive(Debug)]
pub struct Table {
    instance: Instance,
    /// Not the open file that has the locks: a `fork` child's mappings would keep those alive.
    file: CloseOnFork<File>,
    header: Words,
    segments: Vec<Words>,
    held: HashMap<Key, Held>,
}

/// Maps words of the file. They are allocated first, so that a full disk cannot raise SIGBUS.
fn map(file: &File, at: usize, words: usize) -> io::Result<Words> {
    let (offset, bytes) = (8 * at as u64, 8 * words as u64);
    check_file_size(offset + bytes)?;
    while let Err(errno) = uncancelled(|| posix_fallocate(file, offset as _, bytes as _)) {
        if errno != Errno::EINTR {
            return Err(errno.into());
        }
    }
    Words::in_file(file, offset, words)
}

impl Table {
    /// Takes an instance number. Also returns the keys that its last holder left, now erased.
    pub fn open(fabric: &Fabric) -> io::Result<(Self, Vec<Key>)> {
        let open = || CloseOnFork::open(|| fabric.open_file("ports"));
        let (instance, file) = (Instance::open(open()?, FORMAT)?, open()?);
        let header = map(&file, 0, HEADER_WORDS)?;
        let mut table = Self { instance, file, header, segments: Vec::new(), held: HashMap::new() };
        let (number, mut erased) = (table.instance(), Vec::new());
        for first in 0..SEGMENT_BLOCKS {
            let mut next = Some(first);
            while let Some(block) = next {
                table.map_through(block)?;
                for slot in table.slots(block) {
                    let (key, holder) = parse(slot.load(SeqCst));
                    if holder == number {
                        slot.store(0, SeqCst);
                        erased.push(key);
                    }
                }
                next = table.next(block);
            }
        }
        Ok((table, erased))
    }

    pub fn instance(&self) -> u16 {
        self.instance.number
    }

    /// A bit for each port of each port space. The table does not interpret them.
    pub fn port_bits(&self) -> &[AtomicU64] {
        &self.header.all()[..VERSIONS_AT]
    }

    /// The count of changes to a port or a token. Several share each count.
    pub fn version(&self, subject: u64) -> &AtomicU64 {
        &self.header.all()[VERSIONS_AT + subject as usize % VERSIONS]
    }

    fn map_through(&mut self, block: usize) -> nix::Result<()> {
        while self.segments.len() <= block / SEGMENT_BLOCKS {
            let at = HEADER_WORDS + self.segments.len() * SEGMENT_WORDS;
            let segment = map(&self.file, at, SEGMENT_WORDS);
            self.segments.push(segment.map_err(|it| it.try_into().unwrap_or(Errno::EIO))?);
        }
        Ok(())
    }

    fn block(&self, block: usize) -> &[AtomicU64; BLOCK_WORDS] {
        self.segments[block / SEGMENT_BLOCKS].group(block % SEGMENT_BLOCKS * BLOCK_WORDS)
    }

    fn slots(&self, block: usize) -> &[AtomicU64] {
        &self.block(block)[..SLOTS]
    }

    /// Block numbers rise along a chain, so even a damaged chain ends.
    fn next(&self, block: usize) -> Option<usize> {
        let next = self.block(block)[SLOTS].load(SeqCst) as usize;
        (block < next && next < MAX_BLOCKS).then_some(next)
    }

    /// Adds a block after the last of a chain, unless another instance does so first.
    fn extend(&mut self, last: usize) -> nix::Result<usize> {
        let allocated = &self.header.all()[LAST_BLOCK_AT];
        allocated.fetch_max(last.max(SEGMENT_BLOCKS - 1) as u64, SeqCst);
        let new = allocated.fetch_add(1, SeqCst).saturating_add(1) as usize;
        if new < MAX_BLOCKS {
            self.map_through(new)?;
            _ = self.block(last)[SLOTS].compare_exchange(0, new as u64, SeqCst, SeqCst);
        }
        self.next(last).ok_or(Errno::ENOSPC)
    }

    /// How many references this instance has to a key.
    pub fn references(&self, key: Key) -> usize {
        self.held.get(&key).map_or(0, |held| held.references)
    }

    /// A live instance, other than this one, that holds a key.
    pub fn other_holder(&mut self, key: Key) -> nix::Result<Option<u16>> {
        let mut next = Some(key.first_block());
        while let Some(block) = next {
            self.map_through(block)?;
            for slot in self.slots(block) {
                let record = slot.load(SeqCst);
                let (found, holder) = parse(record);
                // The slot is read again, since a dead holder's number may just have been reused.
                if found == key
                    && ![0, self.instance()].contains(&holder)
                    && self.instance.has_records(holder)?
                    && slot.load(SeqCst) == record
                {
                    return Ok(Some(holder));
                }
            }
            next = self.next(block);
        }
        Ok(None)
    }

    /// Adds a reference to a key. The first reference writes a record.
    pub fn add(&mut self, key: Key) -> nix::Result<()> {
        if let Some(held) = self.held.get_mut(&key) {
            held.references += 1;
            return Ok(());
        }
        let record = key.0 << INSTANCE_BITS | u64::from(self.instance());
        let take = |slot: &AtomicU64| {
            slot.load(SeqCst) == 0 && slot.compare_exchange(0, record, SeqCst, SeqCst).is_ok()
        };
        let mut block = key.first_block();
        let slot = loop {
            self.map_through(block)?;
            if let Some(slot) = self.slots(block).iter().position(take) {
                break slot;
            }
            block = self.next(block).map_or_else(|| self.extend(block), Ok)?;
        };
        self.held.insert(key, Held { block, slot, references: 1 });
        if self.held.len() == 1 {
            self.instance.set_has_records(true).inspect_err(|_| self.remove(key))?;
        }
        Ok(())
    }

    /// Removes a reference to a key, if this instance has one. The last erases the record.
    pub fn remove(&mut self, key: Key) {
        let Entry::Occupied(mut held) = self.held.entry(key) else { return };
        held.get_mut().references -= 1;
        if held.get().references == 0 {
            let Held { block, slot, .. } = held.remove();
            self.slots(block)[slot].store(0, SeqCst);
            if self.held.is_empty() {
                let _ = self.instance.set_has_records(false);
            }
        }
    }

    /// The most blocks that a look-up reads.
    #[cfg(all(test, not(loom)))]
    pub fn longest_chain(&self) -> usize {
        let length = |first| std::iter::successors(Some(first), |&block| self.next(block)).count();
        (0..SEGMENT_BLOCKS).map(length).max().unwrap()
    }
}
