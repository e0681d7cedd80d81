//! Makes the port follow its network interface, as Linux's netdevice notifiers do.

use super::Nic;
use crate::hooks::Hooks;
use crate::port::GidEntry;
use crate::transport::roce::{InterfaceMonitor, InterfaceState};
use bnxt_re_backend::{AsyncEvent, Identity, OsContext, Refusal, Result};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// An interface that is down stops traffic through the same hook as a fault rule does, so a working
/// one costs the data path nothing.
pub(super) struct NetdevNotifier {
    nic: Weak<Nic>,
    identity: Identity,
    /// Held while a change is applied, so that events keep their order.
    monitor: Mutex<Box<dyn InterfaceMonitor>>,
    is_up: AtomicBool,
    has_address: AtomicBool,
}

impl NetdevNotifier {
    /// `None` for a NIC that has no interface.
    pub(super) fn start(nic: &Arc<Nic>) -> Result<Option<Self>> {
        let Some(host) = &nic.common.host else { return Ok(None) };
        let Some(monitor) = host.monitor()? else { return Ok(None) };
        nic.watch(monitor.as_fd()).in_order_to("follow the network interface")?;
        let state = monitor.state();
        if !state.is_up() {
            nic.enable_faults(false);
        }
        Ok(Some(Self {
            nic: Arc::downgrade(nic),
            identity: nic.identity(),
            monitor: Mutex::new(monitor),
            is_up: state.is_up().into(),
            has_address: state.has_address.into(),
        }))
    }

    /// Applies the changes that the kernel has reported.
    pub(super) fn update(&self, nic: &Nic) {
        let mut monitor = self.monitor.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(state) = monitor.next_change() {
            self.apply(state, nic);
        }
    }

    fn apply(&self, state: InterfaceState, nic: &Nic) {
        if self.has_address.swap(state.has_address, Relaxed) != state.has_address {
            GidEntry::OF_ADDRESS.for_each(|_| nic.events().push(AsyncEvent::GidChange));
        }
        // A fault rule may be keeping the port down.
        let is_port_up = || nic.common.link_fault(|| None).is_none();
        let was_up = is_port_up();
        if self.is_up.swap(state.is_up(), Relaxed) && !state.is_up() {
            nic.enable_faults(false);
        }
        match (was_up, is_port_up()) {
            (true, false) => nic.events().push(AsyncEvent::PortDown),
            (false, true) => nic.events().push(AsyncEvent::PortActive),
            _ => {}
        }
    }
}

impl Hooks for NetdevNotifier {
    fn observes_traffic(&self) -> bool {
        false
    }

    fn link_fault(&self, _: Option<Identity>) -> Option<Refusal> {
        (!self.is_up.load(Relaxed)).then_some(Refusal::InterfaceDown { at: self.identity })
    }

    fn on_readable(&self) {
        self.nic.upgrade().inspect(|nic| self.update(nic));
    }
}

impl Nic {
    pub(super) fn netdev(&self) -> Option<&NetdevNotifier> {
        self.hooks().ok()?
    }

    /// Whether the NIC's interface is up and has a carrier, or there is none. It takes no lock.
    pub fn is_interface_up(&self) -> bool {
        self.netdev().is_none_or(|netdev| netdev.is_up.load(Relaxed))
    }

    /// The port's GID table. The entries of its address are missing while its interface lacks that.
    pub fn gids(&self) -> &[GidEntry] {
        let has_address = self.netdev().is_none_or(|netdev| netdev.has_address.load(Relaxed));
        let all = &self.common.gids;
        if has_address { all } else { &all[..GidEntry::OF_ADDRESS.start] }
    }
}
