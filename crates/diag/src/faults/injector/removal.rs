//! Lets a verbs frontend add its own part to the removal of a device.

use super::Injector;
use bnxt_re_backend::{Call, Error, Result};
use bnxt_re_emulator::Nic;
use std::sync::Arc;

/// Called on the progress thread, with no lock held, when a rule removes an open context's device.
pub trait RemovalObserver: Send + Sync {
    /// The QPs have yet to flush. `removal` is an id that every context of the device is given.
    fn before_stop(&self, nic: &Nic, removal: u64);
    /// The QPs have stopped, and DEVICE_FATAL has been raised.
    fn after_stop(&self, nic: &Nic);
}

impl Injector {
    /// Sets the context's observer. It fails, as opening would, if the device has been removed.
    pub fn observe_removal(&self, observer: Arc<dyn RemovalObserver>) -> Result<()> {
        let mut state = self.lock();
        if let Some(failure) = state.failure.filter(|failure| failure.removal.is_some()) {
            return Err(Error::DeviceRemoved { call: Call::OpenDevice, rule: failure.rule });
        }
        state.removal_observer = Some(observer);
        Ok(())
    }
}
