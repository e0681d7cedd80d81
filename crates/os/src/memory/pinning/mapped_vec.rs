//! A vector whose memory comes straight from the kernel, so that it can grow inside `malloc`.

use super::PAGE;
use super::pages::{map_anonymous, unmap};
use crate::process::raw_syscall::raw_syscall;
use nix::errno::Errno;
use nix::libc;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

pub struct MappedVec<T: Copy> {
    base: NonNull<T>,
    len: usize,
    /// The mapping's length. There is none while it is zero.
    bytes: usize,
}

// SAFETY: it owns its elements.
unsafe impl<T: Copy + Send> Send for MappedVec<T> {}

impl<T: Copy> Default for MappedVec<T> {
    fn default() -> Self {
        Self { base: NonNull::dangling(), len: 0, bytes: 0 }
    }
}

impl<T: Copy> MappedVec<T> {
    /// Makes room for one more element.
    pub fn reserve(&mut self) -> Result<(), Errno> {
        const { assert!(size_of::<T>() <= PAGE) };
        if (self.len + 1) * size_of::<T>() <= self.bytes {
            return Ok(());
        }
        let bytes = PAGE.max(2 * self.bytes);
        let address = if self.bytes == 0 {
            map_anonymous(0, bytes, libc::PROT_READ | libc::PROT_WRITE)
        } else {
            let (old, flags) = (self.base.as_ptr() as usize, libc::MREMAP_MAYMOVE as usize);
            // SAFETY: the mapping is ours, and nothing borrows it.
            unsafe { raw_syscall(libc::SYS_mremap, [old, self.bytes, bytes, flags]) }
        }?;
        (self.base, self.bytes) = (NonNull::new(address as *mut T).ok_or(Errno::ENOMEM)?, bytes);
        Ok(())
    }

    pub fn push(&mut self, value: T) -> Result<(), Errno> {
        self.reserve()?;
        // SAFETY: the mapping has room for it.
        unsafe { self.base.add(self.len).write(value) };
        self.len += 1;
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.len -= 1;
        Some(last)
    }
}

impl<T: Copy> Deref for MappedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: that many have been written.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }
}

impl<T: Copy> DerefMut for MappedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: that many have been written.
        unsafe { std::slice::from_raw_parts_mut(self.base.as_ptr(), self.len) }
    }
}

impl<T: Copy> Drop for MappedVec<T> {
    fn drop(&mut self) {
        if self.bytes != 0 {
            // SAFETY: the mapping is ours, and nothing borrows it.
            unsafe { unmap(self.base.as_ptr() as usize, self.bytes) };
        }
    }
}
