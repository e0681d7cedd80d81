//! The checker's way to registered memory, which needs none of the NIC's locks.

use bnxt_re_backend::Key;
use bnxt_re_emulator::hooks::Region;
use bnxt_re_hw::Sge;
use bnxt_re_os::pinning::PageRelease;
use bnxt_re_os::{Fault, Registered, Span, Transfer};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Default)]
pub struct Regions(BTreeMap<usize, Region>);

impl Regions {
    pub fn add(&mut self, region: &Region) {
        self.0.insert(region.key.index(), region.clone());
    }

    pub fn remove(&mut self, key: Key) {
        self.0.remove(&key.index());
    }

    /// An entry's bytes. If there are none, the device will say why.
    pub fn find(&self, sge: Sge) -> Option<Bytes<'_>> {
        let key = Key(sge.lkey.get());
        let Region { memory, start, .. } = self.0.get(&key.index()).filter(|it| it.key == key)?;
        let offset = sge.address.get().wrapping_sub(*start);
        Some(Bytes { memory, span: memory.span().get(offset as usize, sge.length.get() as usize)? })
    }

    /// The region whose registration some pinned memory comes from.
    pub fn owner_of(&self, memory: &Registered) -> Option<Key> {
        self.0.values().find(|region| region.memory.shares_pin_with(memory)).map(|it| it.key)
    }

    /// Whether any page of an entry has been lost.
    pub fn is_unmapped(&self, sge: Sge) -> bool {
        let Some(Bytes { memory, span }) = self.find(sge) else { return false };
        let probes = (0..span.len()).step_by(4096).chain(span.len().checked_sub(1));
        probes.filter_map(|at| span.get(at, 1)).any(|span| Bytes { memory, span }.digest().is_err())
    }
}

/// Some of a region's bytes.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    memory: &'a Registered,
    span: Span<'a>,
}

impl Bytes<'_> {
    /// Where they were registered.
    pub fn address(self) -> usize {
        self.span.address()
    }

    /// How the program gave up any of their pages.
    pub fn departure(self) -> Option<PageRelease> {
        self.memory.departure(self.span)
    }

    /// A checksum of every byte.
    pub fn digest(self) -> Result<u64, Fault> {
        match self.span.len() {
            len @ 0..=8 => {
                let mut word = [0; 8];
                self.memory.transfer(self.span, Transfer::Read(Span::from(&mut word[..len])))?;
                Ok(u64::from_ne_bytes(word))
            }
            // Clearing the larger buffer would cost a short message more than all the rest.
            9..=256 => self.checksum::<256>(),
            _ => self.checksum::<8192>(),
        }
    }

    /// Registered memory cannot be borrowed, so it passes through a buffer.
    #[inline(never)]
    fn checksum<const BUFFER: usize>(mut self) -> Result<u64, Fault> {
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

/// A scatter entry, as findings name it.
pub struct Buffer(pub Sge);

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sge { address, lkey, length } = self.0;
        write!(f, "{length}-byte buffer at {address:#x} (lkey {lkey:#x})")
    }
}
