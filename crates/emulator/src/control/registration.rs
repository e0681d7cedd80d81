//! Memory registration: every check of a region's flags and range, in the same order as Linux.

use super::Nic;
use crate::hooks::Object;
use crate::memory::Region;
use bnxt_re_backend::{
    Access, Error, Key, MAX_REGION_BYTES, OsContext, RegionFlags, RegionMemory, Result,
};
use bnxt_re_os::{Registered, Unpinnable, check_pinnable, page_size};

/// A region's flags, once they are known to be valid.
#[derive(Clone, Copy)]
pub struct Rights {
    pub access: Access,
    zero_based: bool,
}

/// Whether Linux pins such a region for writing. A window on it may later let peers write.
fn pins_for_writing(access: Access) -> bool {
    !(access - Access::REMOTE_READ).is_empty()
}

fn bounds(memory: &Registered) -> (u64, u64) {
    (memory.span().address() as u64, memory.span().len() as u64)
}

fn efault((address, length): (u64, u64), why: Unpinnable) -> Error {
    let action = format!("register {length} bytes at {address:#x}, {why}");
    Error::Os { action, error: nix::Error::EFAULT.into() }
}

impl Rights {
    /// Refuses flags that Linux does not know or allow, and then those that the device lacks.
    pub fn decode(RegionFlags(flags): RegionFlags) -> Result<Self> {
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

    /// Checks that `memory` can have these rights, and pins it if it is `Pinned`.
    pub fn acquire(self, memory: RegionMemory, iova: u64) -> Result<Registered> {
        match memory {
            RegionMemory::Owned(memory) => Ok(memory),
            RegionMemory::VerbsBuffer(memory) => {
                self.check_range(bounds(&memory), iova).map(|()| memory)
            }
            RegionMemory::Pinned(range) => {
                let bounds = range.bounds();
                self.check_range(bounds, iova)?;
                let memory = range.into_registered();
                let memory = memory.map_err(|_| efault(bounds, Unpinnable::Rights))?;
                memory.pinned().in_order_to("pin a region")
            }
            RegionMemory::Unpinned(range) => {
                let writable = self.access.contains(Access::LOCAL_WRITE);
                let bounds = range.bounds();
                (range.into_registered().ok().filter(|it| it.check_rights(writable).is_ok()))
                    .ok_or_else(|| efault(bounds, Unpinnable::Rights))
            }
        }
    }

    /// Refuses a range that Linux would not pin with these rights, or not map at `iova`.
    fn check_range(self, (address, length): (u64, u64), iova: u64) -> Result<()> {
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
        check_pinnable(pages.start as usize..pages.end as usize, pins_for_writing(self.access))
            .map_err(|why| efault((address, length), why))?;
        match length {
            0 => invalid("cannot be registered, since a region is never empty"),
            1..=MAX_REGION_BYTES => Ok(()),
            _ => Err(Error::RegionTooLarge { length, limit: MAX_REGION_BYTES }),
        }
    }

    /// The address by which requests name the region's first byte.
    pub fn start(self, memory: &Registered, iova: u64) -> Result<u64> {
        let (start, (_, length)) = (if self.zero_based { 0 } else { iova }, bounds(memory));
        let wraps = || format!("{length} bytes from {start:#x} pass the last address");
        start.checked_add(length).map(|_| start).ok_or_else(|| Error::Invalid(wraps()))
    }
}

impl Nic {
    /// A region's memory, for re-registration with new rights. The pinned pages are reused even if
    /// they have been unmapped. The range is checked again only if the region becomes writable.
    pub(super) fn reuse_pages(&self, key: Key, rights: Rights, iova: u64) -> Result<Registered> {
        self.check_owner()?;
        let old = self.common.keys().region(key).cloned();
        let old = old.map_err(|_| Error::NotFound { what: "region with key", handle: key.0 })?;
        if pins_for_writing(rights.access) && !pins_for_writing(old.access) {
            rights.check_range(bounds(&old.memory), iova)?;
        }
        Ok(old.memory)
    }

    pub(super) fn observe_region(&self, key: Key) {
        self.common.observe(|hooks| {
            if let Ok(region) = self.common.keys().region(key) {
                hooks.registered(region);
            }
        });
    }

    /// Ends every use of a region that has left the key table.
    pub(super) fn release_region(&self, region: Region) -> Result<()> {
        self.common.observe(|hooks| hooks.destroyed(Object::Region(region.key)));
        self.engines.each(|engine| engine.forget_region(region.key));
        self.objects()?.pds.count_user(region.pd.0, -1);
        Ok(())
    }
}
