//! Copying between a fragment and a list of SGEs.

use super::{Claim, KeyCache};
use bnxt_re_backend::{Access, KeyRefusal, PdId};
use bnxt_re_hw::Sge;
use bnxt_re_os::{Span, Transfer};

/// Why a list of SGEs could not be used.
pub enum ListFault {
    Key(Box<KeyRefusal>),
    /// It ended this many bytes early.
    Short(u32),
}

/// Which way the bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the list's memory.
    Gather,
    /// Into the list's memory.
    Scatter,
}

/// Copies between `flat` and the list's bytes from `offset` on. An SGE that is used at all is
/// checked whole, and an empty one is not checked.
#[inline]
pub fn copy(
    direction: Direction,
    list: impl Iterator<Item = Sge>,
    offset: u32,
    mut flat: Span<'_>,
    pd: PdId,
    keys: &mut KeyCache,
) -> Result<(), ListFault> {
    if flat.is_empty() {
        return Ok(());
    }
    let needed =
        if direction == Direction::Scatter { Access::LOCAL_WRITE } else { Access::empty() };
    let mut skip = offset as usize;
    for sge in list {
        let length = sge.length.get() as usize;
        if skip >= length {
            skip -= length;
            continue;
        }
        let piece;
        (piece, flat) = flat.split(length - skip);
        let transfer = match direction {
            Direction::Gather => Transfer::Read(piece),
            Direction::Scatter => Transfer::Write(piece),
        };
        keys.transfer(Claim::of(sge, pd, needed), None, skip, transfer).map_err(ListFault::Key)?;
        if flat.is_empty() {
            return Ok(());
        }
        skip = 0;
    }
    Err(ListFault::Short(flat.len() as u32))
}
