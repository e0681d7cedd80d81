//! Free lists of memory.

use crate::comm::Limits;
use crate::{Buffer, ProtectionDomain};
use bnxt_re_os::sync::{Mutex, lock};

/// Spare things of any size, up to a number and a total.
#[derive(Debug)]
pub struct Shelf<T> {
    spare: Mutex<(Vec<(usize, T)>, usize)>,
    most: usize,
}

impl<T> Shelf<T> {
    const MOST_BYTES: usize = 256 << 20;

    fn holding(most: usize) -> Self {
        Self { spare: Mutex::new((Vec::new(), 0)), most }
    }

    /// For things that are too large to keep many of.
    pub fn for_large() -> Self {
        Self::holding(8)
    }

    /// The one last given that has room for `bytes`, and is not far larger.
    pub fn take(&self, bytes: usize) -> Option<T> {
        let (spare, total) = &mut *lock(&self.spare);
        let at = spare.iter().rposition(|&(size, _)| size >= bytes && size / 2 <= bytes)?;
        let (size, found) = spare.remove(at);
        *total -= size;
        Some(found)
    }

    /// Keeps something of `size` bytes, in place of the oldest if need be.
    pub fn give(&self, size: usize, thing: T) {
        if (1..=Self::MOST_BYTES).contains(&size) {
            let (spare, total) = &mut *lock(&self.spare);
            spare.push((size, thing));
            *total += size;
            while spare.len() > self.most || *total > Self::MOST_BYTES {
                *total -= spare.remove(0).0;
            }
        }
    }
}

/// One device's registered buffers.
#[derive(Debug)]
pub struct Pool {
    pub pd: ProtectionDomain,
    /// The size of each of the first two shelves' buffers.
    sizes: [usize; 2],
    shelves: [Shelf<Buffer>; 3],
}

impl Pool {
    pub fn new(pd: ProtectionDomain, limits: &Limits) -> Self {
        let shelves = [Shelf::holding(1024), Shelf::holding(256), Shelf::for_large()];
        Self { pd, sizes: [limits.eager_bytes, limits.max_bytes], shelves }
    }

    fn shelf_for(&self, bytes: usize) -> (&Shelf<Buffer>, usize) {
        match self.sizes.iter().position(|&size| bytes <= size) {
            Some(class) => (&self.shelves[class], self.sizes[class]),
            None => (&self.shelves[2], bytes),
        }
    }

    /// A buffer of that length, which may hold bytes from its last use.
    pub fn take(&self, bytes: usize) -> crate::Result<Buffer> {
        let (shelf, size) = self.shelf_for(bytes);
        let mut buffer = shelf.take(size).map_or_else(|| self.pd.buffer(size), Ok)?;
        buffer.set_len(bytes);
        Ok(buffer)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy(&self, bytes: &[u8]) -> crate::Result<Buffer> {
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    pub fn give(&self, buffer: Buffer) {
        self.shelf_for(buffer.capacity()).0.give(buffer.capacity(), buffer);
    }
}
