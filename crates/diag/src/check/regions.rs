//! The checker's table of memory regions, through which it reads buffers without the NIC's locks.

use bnxt_re_backend::Key;
use bnxt_re_emulator::hooks::Region;
use bnxt_re_hw::Sge;
use bnxt_re_os::pinning::PageRelease;
use bnxt_re_os::{Fault, Registered, Span, Transfer};
use std::collections::BTreeMap;
use std::fmt;

pub fn region_of(sge: Sge) -> Key {
    Key(sge.lkey.get())
}

#[derive(Default)]
pub struct Regions(BTreeMap<usize, Region>);

impl Regions {
    pub fn add(&mut self, region: &Region) {
        self.0.insert(region.key.index(), region.clone());
    }

    pub fn remove(&mut self, key: Key) {
        self.0.remove(&key.index());
    }

    /// The memory of an SGE. `None` for an invalid SGE, which the device itself reports.
    pub fn find(&self, sge: Sge) -> Option<Bytes<'_>> {
        let key = region_of(sge);
        let Region { memory, start, .. } = self.0.get(&key.index()).filter(|it| it.key == key)?;
        let offset = sge.address.get().wrapping_sub(*start);
        Some(Bytes { memory, span: memory.span().get(offset as usize, sge.length.get() as usize)? })
    }

    /// The region that pinned `memory`, which may have been reached through a window.
    pub fn owner_of(&self, memory: &Registered) -> Option<Key> {
        self.0.values().find(|region| region.memory.shares_pin_with(memory)).map(|it| it.key)
    }

    /// Whether any page of an SGE is inaccessible.
    pub fn is_unmapped(&self, sge: Sge) -> bool {
        let Some(Bytes { memory, span }) = self.find(sge) else { return false };
        let probes = (0..span.len()).step_by(4096).chain(span.len().checked_sub(1));
        probes
            .filter_map(|at| span.get(at, 1))
            .any(|span| Bytes { memory, span }.checksum().is_err())
    }
}

/// A range of a region's memory.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    memory: &'a Registered,
    span: Span<'a>,
}

impl Bytes<'_> {
    /// The virtual address at registration.
    pub fn address(self) -> usize {
        self.span.address()
    }

    /// The call with which the program released any of the range's pages.
    pub fn release(self) -> Option<PageRelease> {
        self.memory.page_release(self.span)
    }

    /// A checksum of every byte.
    pub fn checksum(self) -> Result<u64, Fault> {
        match self.span.len() {
            len @ 0..=8 => {
                let mut word = [0; 8];
                self.memory.transfer(self.span, Transfer::Read(Span::from(&mut word[..len])))?;
                Ok(u64::from_ne_bytes(word))
            }
            // Zeroing the larger buffer would dominate the cost for a short message.
            9..=256 => self.crc::<256>(),
            _ => self.crc::<8192>(),
        }
    }

    /// Registered memory cannot be borrowed as a slice, so it is copied through a buffer.
    #[inline(never)]
    fn crc<const BUFFER: usize>(mut self) -> Result<u64, Fault> {
        let (mut buffer, mut sum) = ([0; BUFFER], crc32fast::Hasher::new());
        while !self.span.is_empty() {
            let piece;
            (piece, self.span) = self.span.split(BUFFER);
            let copy = &mut buffer[..piece.len()];
            self.memory.transfer(piece, Transfer::Read(Span::from(&mut *copy)))?;
            sum.update(copy);
        }
        Ok(sum.finalize().into())
    }
}

/// Formats an SGE for a finding.
pub struct Buffer(pub Sge);

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sge { address, lkey, length } = self.0;
        write!(f, "{length}-byte buffer at {address:#x} (lkey {lkey:#x})")
    }
}
