//! Attaching [hooks](crate::hooks) to a NIC, and the calls that fault injection needs.

use super::Nic;
use super::netdev::NetdevNotifier;
use crate::common::EpollSource;
use crate::hooks::Hooks;
use crate::outputs::Outputs;
use bnxt_re_backend::{AsyncEvent, Cause, Error, Identity, QpNum, Result};
use std::any::Any;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl Nic {
    /// Attaches the hooks. Call this once, before any object is created.
    pub fn attach(self: &Arc<Self>, mut hooks: Vec<Arc<dyn Hooks>>) -> Result<()> {
        hooks.extend(NetdevNotifier::start(self)?.map(|netdev| Arc::new(netdev) as _));
        self.common
            .hooks
            .set(hooks)
            .map_err(|_| Error::Invalid("the NIC has hooks already".into()))?;
        if self.common.is_observed() {
            self.engines.each(|engine| engine.attach_hooks());
        }
        Ok(())
    }

    /// The attached hooks of one type, if any. Fails in a `fork` child.
    pub fn hooks<T: Hooks>(&self) -> Result<Option<&T>> {
        self.check_owner()?;
        Ok(self.common.hooks().find_map(|hooks| (hooks as &dyn Any).downcast_ref()))
    }

    /// The NIC's process and device number.
    pub fn identity(&self) -> Identity {
        self.common.identity
    }

    /// Where explanations, counters and packets are written.
    pub fn outputs(&self) -> &Outputs {
        &self.common.outputs
    }

    /// Its network interface, if it has an address.
    pub fn host(&self) -> Option<&Arc<dyn crate::transport::roce::Host>> {
        self.common.host.as_ref()
    }

    /// Starts to consult the hooks for faults. With `of_packets`, requests within the fabric are
    /// sent as RoCE packets, so that packet faults apply to them.
    pub fn enable_faults(&self, of_packets: bool) {
        self.common.injects.store(true, Relaxed);
        self.common.injects_into_packets.fetch_or(of_packets, Relaxed);
        self.engines.each(|engine| engine.attach_hooks());
    }

    /// Has the progress thread call [`Hooks::on_readable`] while a descriptor is readable.
    pub fn watch(&self, descriptor: impl AsFd) -> io::Result<()> {
        EpollSource::Hooks.register(descriptor, &self.common)
    }

    /// Undoes [`Self::watch`].
    pub fn unwatch(&self, descriptor: impl AsFd) {
        EpollSource::unregister(descriptor, &self.common);
    }

    /// Releases the traffic that waits for a bandwidth cap, or for a link delay that has ended. With
    /// `any`, cancels every injected delay.
    pub fn cancel_delays(&self, any: bool) {
        self.engines.each(|engine| engine.cancel_delays(any));
    }

    /// Stops every QP, and raises DEVICE_FATAL.
    pub fn fail(&self, cause: Cause) {
        let cause = self.common.record(QpNum(0), cause);
        self.engines.each(|engine| engine.stop_qps(&cause));
        self.common.events.push(AsyncEvent::DeviceFatal);
    }
}
