//! A handle to the device for the data path.

use bnxt_re_backend::Backend;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `Arc<dyn _>` with its value's address cached. `Arc` computes that from the vtable at each call.
pub struct DeviceRef<D: ?Sized = dyn Backend> {
    value: NonNull<D>,
    owner: Arc<D>,
}

// SAFETY: it gives the same shared access as its `Arc`.
unsafe impl<D: ?Sized + Send + Sync> Send for DeviceRef<D> {}
// SAFETY: as above.
unsafe impl<D: ?Sized + Send + Sync> Sync for DeviceRef<D> {}

impl<D: ?Sized> Clone for DeviceRef<D> {
    fn clone(&self) -> Self {
        Self::new(self.owner.clone())
    }
}

impl<D: ?Sized> DeviceRef<D> {
    pub fn new(owner: Arc<D>) -> Self {
        Self { value: NonNull::from(&*owner), owner }
    }

    pub fn owner(&self) -> &Arc<D> {
        &self.owner
    }
}

impl<D: ?Sized> std::ops::Deref for DeviceRef<D> {
    type Target = D;

    fn deref(&self) -> &Self::Target {
        // SAFETY: `owner` keeps it alive.
        unsafe { self.value.as_ref() }
    }
}
