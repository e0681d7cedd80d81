//! Access to the user memory that a command points to, like `copy_from_user` and `copy_to_user`.

#![allow(unsafe_code)]

use nix::errno::Errno;
use std::ptr;
use zerocopy::{Immutable, IntoBytes};

/// Where a command's reply goes.
pub struct ReplyTo<T>(*mut T);

impl<T: IntoBytes + Immutable> ReplyTo<T> {
    /// Validates the reply buffer. Call this before the command has any effect.
    pub fn new(address: u64, room: u16) -> Result<Self, Errno> {
        match address {
            _ if usize::from(room) < size_of::<T>() => Err(Errno::ENOSPC),
            0 => Err(Errno::EFAULT),
            _ => Ok(Self(ptr::with_exposed_provenance_mut(address as usize))),
        }
    }

    pub fn put(self, reply: T) {
        // SAFETY: the command that is being served gave this address, with room for a `T`.
        unsafe { self.0.write_unaligned(reply) }
    }
}

/// Reads an option's value.
pub fn copy_from_user(address: u64, length: u32) -> Result<Vec<u8>, Errno> {
    /// Linux's `KMALLOC_MAX_SIZE`.
    const MAX_BYTES: u32 = 4 << 20;
    let start = ptr::with_exposed_provenance::<u8>(address as usize);
    match (address, length) {
        (_, 0) => Ok(Vec::new()),
        _ if length > MAX_BYTES => Err(Errno::EINVAL),
        (0, _) => Err(Errno::EFAULT),
        // SAFETY: the command that is being served gave this address, and this length.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, length as usize) }.to_vec()),
    }
}
