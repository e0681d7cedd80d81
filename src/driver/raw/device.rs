//! A handle to the device for the data path.

use crate::control::Control;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `Arc<dyn Control>` works out where its value is at every call. This remembers.
#[derive(Clone)]
pub struct Device {
    control: NonNull<dyn Control>,
    owner: Arc<dyn Control>,
}

// SAFETY: it gives only what its `Arc` would, and `Control` is `Send` and `Sync`.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn new(owner: Arc<dyn Control>) -> Self {
        Self { control: NonNull::from(&*owner), owner }
    }

    pub fn owner(&self) -> &Arc<dyn Control> {
        &self.owner
    }
}

impl std::ops::Deref for Device {
    type Target = dyn Control;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: `owner` keeps it alive.
        unsafe { self.control.as_ref() }
    }
}
