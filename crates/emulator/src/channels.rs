//! Completion channels, which may outlive their device.

use crate::Nic;
use bnxt_re_backend::{CqId, EventQueue, Result};
use bnxt_re_os::sync::lock;
use std::sync::Arc;

impl Nic {
    /// Makes a queue a completion channel. As on Linux, closing the device ends the waits on it.
    pub fn open_channel(&self, queue: EventQueue<CqId>) -> Result<Arc<EventQueue<CqId>>> {
        self.check_owner()?;
        let channel = Arc::new(queue);
        let mut channels = lock(&self.channels);
        if channels.len() == channels.capacity() {
            channels.retain(|channel| channel.strong_count() != 0);
        }
        channels.push(Arc::downgrade(&channel));
        Ok(channel)
    }

    pub(super) fn close_channels(&self) {
        let channels = std::mem::take(&mut *lock(&self.channels));
        channels.iter().filter_map(|channel| channel.upgrade()).for_each(|channel| channel.close());
    }
}
