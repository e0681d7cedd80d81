//! Address handles.

use super::Pd;
use crate::Context;
use crate::abi::objects as raw;
use crate::library::created;
use bnxt_re_backend::{AhId, Error, OsContext, Path, Result};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// An address handle, which requests can name until this is dropped.
pub struct Ah {
    id: AhId,
    pd: Arc<Pd>,
}

/// An `ibv_ah`, which a send queue keeps alive while its provider may read it.
pub struct AhHandle {
    pub raw: NonNull<raw::Ah>,
    is_held: AtomicBool,
    pd: Arc<Pd>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for AhHandle {}
// SAFETY: as above.
unsafe impl Sync for AhHandle {}

impl Ah {
    /// Creates the handle for a path from the device's port.
    pub fn new(pd: &Arc<Pd>, path: Path) -> Result<Self> {
        pd.context().check_owner()?;
        let port = pd.context().port();
        let mut address = port.address(path)?;
        // SAFETY: the domain is alive, and the call only reads the address.
        let raw = created(|| unsafe { (pd.library().ibv_create_ah)(pd.raw(), &mut address) });
        let raw = raw.in_order_to(format_args!("reach {}", port.describe(&address)))?;
        // The top bit keeps an emulated NIC's handles from matching.
        let id = AhId(Context::next_id() | 1 << 31);
        pd.address_handles()
            .insert(id, Arc::new(AhHandle { raw, is_held: true.into(), pd: pd.clone() }));
        Ok(Self { id, pd: pd.clone() })
    }

    /// The number by which a request names it.
    pub fn id(&self) -> AhId {
        self.id
    }
}

impl AhHandle {
    /// Whether the program still has its [`Ah`].
    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }
}

impl Pd {
    pub(crate) fn address_handle(&self, id: AhId) -> Result<Arc<AhHandle>> {
        self.address_handles().get(&id).cloned().ok_or(Error::Malformed(
            "its address handle has been dropped, or is in another protection domain",
        ))
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        if !self.pd.context().is_inherited() {
            self.pd
                .address_handles()
                .remove(&self.id)
                .inspect(|it| it.is_held.store(false, Relaxed));
        }
    }
}

impl Drop for AhHandle {
    fn drop(&mut self) {
        if !self.pd.context().is_inherited() {
            // SAFETY: it is destroyed once, and no post is reading it.
            unsafe { (self.pd.library().ibv_destroy_ah)(self.raw.as_ptr()) };
        }
    }
}
