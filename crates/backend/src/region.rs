//! What Linux asks of a registration through verbs, in the order in which it asks.
//!
//! The Rust API is more lenient: it takes empty buffers and files on disk, since it pins nothing.

use super::{Access, Error, Result};
use bnxt_re_os::{Unpinnable, check_pinnable, page_size};

/// The most bytes that verbs can register at once.
pub const MAX_REGION_BYTES: u64 = 1 << 39;

/// A region's `ibv_access_flags`.
#[derive(Clone, Copy, Debug)]
pub struct RegionFlags {
    /// Its rights.
    pub access: Access,
    /// Whether requests address it from zero, whatever its I/O virtual address.
    pub zero_based: bool,
}

impl RegionFlags {
    /// Refuses flags that Linux does not know, and then those that the device lacks.
    pub fn decode(flags: u32) -> Result<Self> {
        const ZERO_BASED: u32 = 1 << 5;
        const ON_DEMAND: u32 = 1 << 6;
        const HUGETLB: u32 = 1 << 7;
        const FLUSH: u32 = 3 << 8;
        /// Flags that a device may ignore, such as relaxed ordering.
        const OPTIONAL: u32 = 0x3ff << 20;
        let rights = flags & !(ZERO_BASED | ON_DEMAND | HUGETLB | FLUSH | OPTIONAL);
        let access = (u8::try_from(rights).ok().and_then(Access::from_bits))
            .ok_or_else(|| Error::Invalid(format!("there is no set of access flags {flags:#x}")))?;
        access.check_for_region()?;
        match flags & (ON_DEMAND | FLUSH) {
            0 => Ok(Self { access, zero_based: flags & ZERO_BASED != 0 }),
            _ => Err(Error::Unsupported("on-demand paging or flushes")),
        }
    }

    /// The address by which requests name the first byte of a region at `iova`.
    pub fn start(self, iova: u64) -> u64 {
        if self.zero_based { 0 } else { iova }
    }

    /// Whether its pages are pinned for writing. A window on it may later let peers write.
    pub fn is_writable(self) -> bool {
        !(self.access - Access::REMOTE_READ).is_empty()
    }

    /// Refuses a range that Linux would not pin with these rights, or not map at `iova`.
    pub fn check_range(self, address: u64, length: u64, iova: u64) -> Result<()> {
        let page = page_size() as u64;
        let invalid = |why| Err(Error::Invalid(format!("{length} bytes at {address:#x} {why}")));
        if address % page != iova % page {
            return invalid("cannot have an iova at another offset within its page");
        }
        let end = address.checked_add(length).and_then(|end| end.checked_next_multiple_of(page));
        let Some(pages) = end.map(|end| address - address % page..end) else {
            return invalid("pass the last address");
        };
        if (pages.end - pages.start) / page > u32::MAX.into() {
            return invalid("have more pages than Linux can count");
        }
        check_pinnable(pages.start as usize..pages.end as usize, self.is_writable())
            .map_err(|why| Error::unpinnable(address, length, why))?;
        match length {
            0 => invalid("cannot be registered, since a region is never empty"),
            1..=MAX_REGION_BYTES => Ok(()),
            _ => Err(Error::RegionTooLarge { length, limit: MAX_REGION_BYTES }),
        }
    }
}

impl Access {
    /// Refuses rights that no region can have.
    pub fn check_for_region(self) -> Result<()> {
        match self.lets_peers_write() && !self.contains(Self::LOCAL_WRITE) {
            true => Err(Error::Invalid(format!("{self} also needs LOCAL_WRITE"))),
            false => Ok(()),
        }
    }
}

impl Error {
    /// The refusal, with `EFAULT`, of memory that cannot be registered.
    pub fn unpinnable(address: u64, length: u64, why: Unpinnable) -> Self {
        let action = format!("register {length} bytes at {address:#x}, {why}");
        Self::Os { action, error: nix::Error::EFAULT.into() }
    }
}
