//! Protection domains.

use super::AhHandle;
use super::windows::Windows;
use crate::Context;
use crate::abi::objects as raw;
use crate::library::{Library, created};
use bnxt_re_backend::{AhId, OsContext, PdId, Result};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A protection domain.
pub struct Pd {
    raw: NonNull<raw::Pd>,
    id: PdId,
    address_handles: Mutex<BTreeMap<AhId, Arc<AhHandle>>>,
    windows: Mutex<Windows>,
    context: Arc<Context>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates a domain.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        context.check_owner()?;
        // SAFETY: the context is open.
        let raw = created(|| unsafe { (context.library().ibv_alloc_pd)(context.raw()) });
        Ok(Arc::new(Self {
            raw: raw.in_order_to("allocate a protection domain")?,
            id: PdId(Context::next_id()),
            address_handles: Mutex::default(),
            windows: Mutex::default(),
            context: context.clone(),
        }))
    }

    /// Its number, which is this crate's own.
    pub fn id(&self) -> PdId {
        self.id
    }

    /// The device that it is on.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn raw(&self) -> *mut raw::Pd {
        self.raw.as_ptr()
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.context.library()
    }

    pub(crate) fn windows(&self) -> MutexGuard<'_, Windows> {
        self.windows.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn address_handles(&self) -> MutexGuard<'_, BTreeMap<AhId, Arc<AhHandle>>> {
        self.address_handles.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: it is freed once. The call fails if an object could not be destroyed.
            unsafe { (self.library().ibv_dealloc_pd)(self.raw()) };
        }
    }
}
