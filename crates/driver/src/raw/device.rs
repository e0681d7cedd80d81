//! A handle to the device for the data path.

use bnxt_re_backend::Backend;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `Arc<dyn _>` works out where its value is at every call. This remembers.
pub struct Device<D: ?Sized = dyn Backend> {
    control: NonNull<D>,
    owner: Arc<D>,
}

// SAFETY: it gives only what its `Arc` would.
unsafe impl<D: ?Sized + Send + Sync> Send for Device<D> {}
// SAFETY: as above.
unsafe impl<D: ?Sized + Send + Sync> Sync for Device<D> {}

impl<D: ?Sized> Clone for Device<D> {
    fn clone(&self) -> Self {
        Self::new(self.owner.clone())
    }
}

impl<D: ?Sized> Device<D> {
    pub fn new(owner: Arc<D>) -> Self {
        Self { control: NonNull::from(&*owner), owner }
    }

    pub fn owner(&self) -> &Arc<D> {
        &self.owner
    }
}

impl<D: ?Sized> std::ops::Deref for Device<D> {
    type Target = D;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: `owner` keeps it alive.
        unsafe { self.control.as_ref() }
    }
}
