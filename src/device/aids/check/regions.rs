//! The checker's way to registered memory, which needs none of the NIC's locks.

use crate::control::Key;
use crate::device::keys::Region;
use crate::memory::{Fault, Span};
use bnxt_re_hw::Sge;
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
    pub fn find(&self, sge: Sge) -> Option<Span<'_>> {
        let key = Key(sge.lkey.get());
        let region = self.0.get(&key.index()).filter(|region| region.key == key)?;
        let offset = sge.address.get().wrapping_sub(region.start);
        region.memory.span().get(offset as usize, sge.length.get() as usize)
    }

    /// Whether any page of an entry has been taken away.
    pub fn is_unmapped(&self, sge: Sge) -> bool {
        let Some(memory) = self.find(sge).filter(|memory| !memory.is_empty()) else { return false };
        let probes = (0..memory.len()).step_by(4096).chain([memory.len() - 1]);
        probes.filter_map(|at| memory.get(at, 1)).any(|byte| digest(byte).is_err())
    }
}

/// A checksum of every byte.
pub fn digest(memory: Span<'_>) -> Result<u64, Fault> {
    match memory.len() {
        0..=8 => {
            let mut word = [0; 8];
            copy_out(memory, &mut word[..memory.len()])?;
            Ok(u64::from_ne_bytes(word))
        }
        // Clearing the larger buffer would cost a short message more than all the rest.
        9..=256 => checksum::<256>(memory),
        _ => checksum::<8192>(memory),
    }
}

fn copy_out(memory: Span<'_>, to: &mut [u8]) -> Result<(), Fault> {
    let to = Span::from(to);
    to.try_copy_from(memory).inspect(|()| to.mark_defined())
}

/// Registered memory cannot be borrowed, so it passes through a buffer.
#[inline(never)]
fn checksum<const BUFFER: usize>(mut memory: Span<'_>) -> Result<u64, Fault> {
    let (mut buffer, mut sum) = ([0; BUFFER], crc32fast::Hasher::new());
    while !memory.is_empty() {
        let piece;
        (piece, memory) = memory.split(BUFFER);
        let copy = &mut buffer[..piece.len()];
        copy_out(piece, copy)?;
        sum.update(copy);
    }
    Ok(sum.finalize().into())
}

/// A scatter entry, as findings name it.
pub struct Buffer(pub Sge);

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sge { address, lkey, length } = self.0;
        write!(f, "{length}-byte buffer at {address:#x} (lkey {lkey:#x})")
    }
}
