//! Free lists of memory.

use super::Limits;
use crate::{Buffer, ProtectionDomain};
use bnxt_re_os::sync::{Mutex, lock};

/// Spare allocations of any size, limited in number and in total bytes.
#[derive(Debug)]
pub struct FreeList<T> {
    spare: Mutex<(Vec<(usize, T)>, usize)>,
    most: usize,
}

impl<T> FreeList<T> {
    const MAX_BYTES: usize = 256 << 20;

    fn holding(most: usize) -> Self {
        Self { spare: Mutex::new((Vec::new(), 0)), most }
    }

    /// A list for large allocations, which keeps only a few.
    pub fn for_large() -> Self {
        Self::holding(8)
    }

    /// Takes the newest entry that holds `bytes` and is at most about twice that size.
    pub fn take(&self, bytes: usize) -> Option<T> {
        let (spare, total) = &mut *lock(&self.spare);
        let at = spare.iter().rposition(|&(size, _)| size >= bytes && size / 2 <= bytes)?;
        let (size, found) = spare.remove(at);
        *total -= size;
        Some(found)
    }

    /// Adds an entry of `size` bytes, and evicts the oldest entries if the list is full.
    pub fn give(&self, size: usize, entry: T) {
        if (1..=Self::MAX_BYTES).contains(&size) {
            let (spare, total) = &mut *lock(&self.spare);
            spare.push((size, entry));
            *total += size;
            while spare.len() > self.most || *total > Self::MAX_BYTES {
                *total -= spare.remove(0).0;
            }
        }
    }

    /// Frees every entry, and says whether there was any.
    fn clear(&self) -> bool {
        let (spare, _) = std::mem::take(&mut *lock(&self.spare));
        !spare.is_empty()
    }
}

/// The part of `ulimit -l` that large messages leave for fragments and new connections.
const RESERVE_BYTES: usize = 2 << 20;

/// One device's registered buffers.
#[derive(Debug)]
pub struct Pool {
    pub pd: ProtectionDomain,
    /// The buffer sizes of the first two free lists. The third has all larger buffers.
    sizes: [usize; 2],
    free_lists: [FreeList<Buffer>; 3],
    /// Registered only to be freed when a registration that must succeed does not.
    reserve: Mutex<Option<Buffer>>,
}

impl Pool {
    pub fn new(pd: ProtectionDomain, limits: &Limits) -> Self {
        let free_lists = [FreeList::holding(1024), FreeList::holding(256), FreeList::for_large()];
        Self {
            pd,
            sizes: [limits.eager_bytes, limits.max_bytes],
            free_lists,
            reserve: Mutex::new(None),
        }
    }

    fn list_for(&self, bytes: usize) -> (&FreeList<Buffer>, usize) {
        match self.sizes.iter().position(|&size| bytes <= size) {
            Some(class) => (&self.free_lists[class], self.sizes[class]),
            None => (&self.free_lists[2], bytes),
        }
    }

    fn free_spares(&self) -> bool {
        self.free_lists.iter().filter(|list| list.clear()).count() != 0
    }

    /// Runs a registration, and runs it again if it lacked memory and `free` has freed some.
    fn retrying<T>(
        &self,
        mut register: impl FnMut(&ProtectionDomain) -> crate::Result<T>,
        free: impl FnOnce() -> bool,
    ) -> crate::Result<T> {
        register(&self.pd).or_else(|error| {
            let has_freed = error.errno() == nix::libc::ENOMEM && free();
            if has_freed { register(&self.pd) } else { Err(error) }
        })
    }

    /// Runs a registration. The spare buffers and the reserve count against `ulimit -l`, so it may
    /// free them.
    #[inline(never)]
    pub fn register<T>(
        &self,
        register: impl FnMut(&ProtectionDomain) -> crate::Result<T>,
    ) -> crate::Result<T> {
        self.retrying(register, || self.free_spares() | lock(&self.reserve).take().is_some())
    }

    /// Runs a registration that only saves copies. It fails unless the reserve fits beside it.
    pub fn register_optional<T>(
        &self,
        mut register: impl FnMut(&ProtectionDomain) -> crate::Result<T>,
    ) -> crate::Result<T> {
        let beside_reserve = |pd: &ProtectionDomain| {
            if !pd.device().is_emulated()
                && let reserve @ None = &mut *lock(&self.reserve)
            {
                *reserve = Some(pd.buffer(RESERVE_BYTES)?);
            }
            register(pd)
        };
        self.retrying(beside_reserve, || self.free_spares())
    }

    /// A buffer of that length, which may hold bytes from its last use.
    pub fn take(&self, bytes: usize) -> crate::Result<Buffer> {
        let (free_list, size) = self.list_for(bytes);
        let new = || self.register(|pd| pd.buffer(size));
        let mut buffer = free_list.take(size).map_or_else(new, Ok)?;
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
        self.list_for(buffer.capacity()).0.give(buffer.capacity(), buffer);
    }
}
