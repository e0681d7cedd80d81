//! Memory regions.

use super::Pd;
use crate::abi::objects as raw;
use crate::library::{created, pinning};
use bnxt_re_backend::{Access, Key, OsContext, RegionMemory, Result};
use nix::errno::Errno;
use std::ptr::NonNull;
use std::sync::Arc;

/// A memory region. Its memory is released only once the device can no longer reach it.
pub struct Mr {
    /// `None` if the region is empty, which verbs cannot register. No request needs its keys.
    raw: Option<NonNull<raw::Mr>>,
    lkey: Key,
    rkey: Key,
    memory: Option<RegionMemory>,
    pd: Arc<Pd>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

impl Mr {
    /// Registers and pins memory, which requests address from `iova`.
    pub fn new(pd: &Arc<Pd>, memory: RegionMemory, iova: u64, access: Access) -> Result<Self> {
        pd.context().check_owner()?;
        access.check_for_region()?;
        let (address, length) = match &memory {
            RegionMemory::Owned(it) | RegionMemory::VerbsBuffer(it) => {
                (it.span().address() as u64, it.span().len() as u64)
            }
            RegionMemory::Pinned(range) | RegionMemory::Unpinned(range) => range.bounds(),
        };
        let (lkey, rkey, memory) = (Key(0), Key(0), Some(memory));
        let mut region = Self { raw: None, lkey, rkey, memory, pd: pd.clone() };
        if length == 0 {
            return Ok(region);
        }
        let (register, rights) = (pd.library().ibv_reg_mr_iova2, access.bits().into());
        // SAFETY: the domain is alive, and `memory` keeps the range valid until the region's end.
        let raw =
            created(|| unsafe { register(pd.raw(), address as _, length as _, iova, rights) });
        let raw = match raw {
            Err(Errno::EFAULT) => raw.in_order_to(format_args!(
                "register {length} bytes at {address:#x}, which must be mapped with those rights \
                 and, if writable, not from a file on disk"
            )),
            _ => pinning(raw, format_args!("register {length} bytes with {access}")),
        }?;
        // SAFETY: the call has just made it.
        let raw::Mr { lkey, rkey, .. } = unsafe { raw.read() };
        (region.raw, region.lkey, region.rkey) = (Some(raw), Key(lkey), Key(rkey));
        if access.contains(Access::WINDOW_BIND) {
            pd.windows().add_region(region.rkey, raw);
        }
        Ok(region)
    }

    /// The key for this process's requests.
    pub fn lkey(&self) -> Key {
        self.lkey
    }

    /// The key for peers' requests, by which a bind names the region too.
    pub fn rkey(&self) -> Key {
        self.rkey
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let Some(raw) = self.raw.filter(|_| !self.pd.context().is_inherited()) else { return };
        // Soft-RoCE reports success for a region that still has windows, and leaves them usable.
        let is_unbound = self.pd.windows().remove_region(self.pd.context(), raw);
        // SAFETY: it is deregistered once, and no bind can name it any more.
        let deregister = || unsafe { (self.pd.library().ibv_dereg_mr)(raw.as_ptr()) };
        if !(is_unbound && self.pd.context().is_destroyed(deregister())) {
            std::mem::forget(self.memory.take());
        }
    }
}
