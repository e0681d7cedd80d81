//! The arguments of a memory registration. The backend validates them.
#![allow(unsafe_code)]

use super::Access;
use bnxt_re_os::Registered;
use std::io;

/// The most bytes that verbs can register at once.
pub const MAX_REGION_BYTES: u64 = 1 << 39;

/// A region's `ibv_access_flags`, as the program gave them.
#[derive(Clone, Copy, Debug)]
pub struct RegionFlags(pub u32);

impl From<Access> for RegionFlags {
    fn from(access: Access) -> Self {
        Self((access & Access::all()).bits().into())
    }
}

/// The memory to register, which also selects the checks that the backend makes.
#[derive(Debug)]
pub enum RegionMemory {
    /// Memory that its handle keeps valid. It needs no checks, and may be empty.
    Owned(Registered),
    /// As `Owned`, but held to Linux's rules for a range: for a buffer from `ibv_alloc_buf`.
    VerbsBuffer(Registered),
    /// The program's memory, as `ibv_reg_mr` takes it: held to Linux's rules, and pinned.
    Pinned(RawRange),
    /// The program's memory, which need only be mapped with the region's rights. Nothing is
    /// pinned, so it may be empty, or a file on disk.
    Unpinned(RawRange),
}

/// A range of addresses for the device to access.
#[derive(Debug)]
pub struct RawRange {
    address: u64,
    length: u64,
}

impl RawRange {
    /// The `length` bytes at `address`. Registration fails unless they are all mapped.
    ///
    /// # Safety
    /// While this value, or any [`Registered`] made from it, is in use, the range must meet the
    /// requirements of [`Registered::foreign`]: it stays mapped with the region's rights, and no
    /// Rust reference covers bytes that the device can reach. The emulator stops using them when
    /// the region is deregistered. With another backend or other hooks, the caller must know that
    /// they do too.
    pub unsafe fn new(address: u64, length: u64) -> Self {
        Self { address, length }
    }

    /// The address and the length.
    pub fn bounds(&self) -> (u64, u64) {
        (self.address, self.length)
    }

    /// A handle through which a device can reach the bytes. Fails if the range has a hole.
    pub fn into_registered(self) -> io::Result<Registered> {
        // SAFETY: the caller of `new` has promised what this requires.
        unsafe { Registered::foreign(self.address as *mut u8, self.length as usize) }
    }
}
