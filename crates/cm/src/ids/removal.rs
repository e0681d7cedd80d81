//! What the removal of a device does to its ids.

use super::{EventKind, Id, IdTable};
use crate::protocol::State;
use std::collections::BTreeSet;

impl IdTable {
    /// Gives DEVICE_REMOVAL to each id on a device, and then ends its connection and frees its port.
    /// An id on a wildcard address is on no device.
    pub fn remove_device(&mut self, device: u8) {
        let attached = self.entries.iter().filter(|(_, entry)| {
            entry.gid().is_some() && entry.nic.device == device && entry.state != State::Removed
        });
        let attached: BTreeSet<Id> = attached.map(|(&id, _)| id).collect();
        for &id in &attached {
            self.report(id, EventKind::DeviceRemoved);
            self.shut_down(id);
            self.enter(id, State::Removed);
            self.set_peer(id, None, 0);
        }
        attached.into_iter().for_each(|id| self.release_port(id));
    }
}
