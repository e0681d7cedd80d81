//! The emulator's connection manager, as a [`Channel`].

use bnxt_re_backend::cm::{Channel, Event, Id, Param, Route};
use bnxt_re_backend::{OsContext, QpAttributes, QpState, Result, Transport};
use bnxt_re_cm::{
    Config, ConnParam, ConnectionManager, EventChannel, EventKind, PortSpace, RejectReason, Uplink,
};
use bnxt_re_emulator::transport::roce::Capture;
use bnxt_re_emulator::{Journal, Nic};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// A connection manager that has one NIC, so every address leads to that NIC or to none.
pub struct Emulated(EventChannel);

impl Emulated {
    pub fn open(nic: &Arc<Nic>) -> Result<Self> {
        let (identity, outputs, port) = (nic.identity(), nic.outputs(), nic.clone());
        let is_down = Box::new(move || !port.is_port_up());
        let uplink = nic.host().map(|host| Uplink::open(identity.device, host.clone(), is_down));
        let manager = ConnectionManager::start(Config {
            fabric: nic.fabric().clone(),
            uplinks: uplink.into_iter().collect::<Result<_>>()?,
            is_removed: |_| false,
            journal: Journal::new(identity, outputs)?,
            capture: outputs.pcap.as_deref().map(Capture::join).transpose()?,
            #[cfg(feature = "diag")]
            on_bind: diagnostics::port_checker(nic)?,
            #[cfg(not(feature = "diag"))]
            on_bind: Box::new(drop),
        })?;
        #[cfg(feature = "diag")]
        diagnostics::report_removal(nic, &manager)?;
        EventChannel::open(&manager).map(Self).in_order_to("open an event channel")
    }
}

#[cfg(feature = "diag")]
mod diagnostics {
    use super::{Arc, ConnectionManager, Nic, Result};
    use bnxt_re_diag::{Checker, Injector, RemovalObserver, check_port};
    use std::sync::Weak;

    /// Tells the checker, if the NIC has one, of each port that is bound.
    pub fn port_checker(nic: &Nic) -> Result<Box<dyn Fn(u16) + Send + Sync>> {
        let outputs = nic.hooks::<Checker>()?.map(|_| nic.outputs().clone());
        Ok(Box::new(move |port| outputs.iter().for_each(|outputs| check_port(port, outputs))))
    }

    /// Has a fault rule that removes the device end its connections too.
    pub fn report_removal(nic: &Nic, manager: &Arc<ConnectionManager>) -> Result<()> {
        Injector::of(nic)?.observe_removal(Arc::new(Removal(Arc::downgrade(manager))))
    }

    struct Removal(Weak<ConnectionManager>);

    impl RemovalObserver for Removal {
        fn before_stop(&self, nic: &Nic, _: u64) {
            // A manager with no uplink takes its NIC for the first.
            let device = nic.host().map_or(0, |_| nic.identity().device);
            self.0.upgrade().inspect(|manager| manager.remove_device(device));
        }

        fn after_stop(&self, _: &Nic) {}
    }
}

fn handle(id: Id) -> bnxt_re_cm::Id {
    bnxt_re_cm::Id(id.0 as u32)
}

fn encode(param: &Param) -> ConnParam {
    ConnParam {
        qp: param.qp,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry,
        srq: param.srq,
        private_data: param.private_data.clone(),
        ..ConnParam::default()
    }
}

fn decode(param: ConnParam) -> Param {
    Param {
        qp: param.qp,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry,
        srq: param.srq,
        private_data: param.private_data,
    }
}

impl AsFd for Emulated {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel for Emulated {
    fn create(&self) -> nix::Result<Id> {
        self.0.create(0, PortSpace::Tcp, Transport::Rc).map(|id| Id(id.0.into()))
    }

    fn destroy(&self, id: Id) {
        _ = self.0.destroy(handle(id));
    }

    fn bind(&self, id: Id, address: SocketAddr) -> nix::Result<()> {
        self.0.bind(handle(id), address)
    }

    fn listen(&self, id: Id) -> nix::Result<()> {
        self.0.listen(handle(id))
    }

    fn resolve_address(
        &self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> nix::Result<()> {
        self.0.resolve_address(handle(id), source, destination, timeout)
    }

    fn resolve_route(&self, id: Id, timeout: Duration) -> nix::Result<()> {
        self.0.resolve_route(handle(id), timeout)
    }

    fn route(&self, id: Id) -> nix::Result<Route> {
        let route = self.0.route(handle(id))?;
        Ok(Route { local: route.source, peer: route.destination, device: None })
    }

    fn qp_attributes(&self, id: Id, state: QpState) -> nix::Result<QpAttributes> {
        self.0.qp_attributes(handle(id), state)
    }

    fn connect(&self, id: Id, param: &Param) -> nix::Result<()> {
        self.0.connect(handle(id), &encode(param))
    }

    fn accept(&self, id: Id, param: &Param) -> nix::Result<()> {
        self.0.accept(handle(id), 0, &encode(param))
    }

    fn establish(&self, id: Id) -> nix::Result<()> {
        self.0.establish(handle(id))
    }

    fn reject(&self, id: Id, private_data: &[u8]) -> nix::Result<()> {
        self.0.reject(handle(id), RejectReason::CONSUMER, private_data)
    }

    fn disconnect(&self, id: Id) -> nix::Result<()> {
        self.0.disconnect(handle(id))
    }

    fn try_event(&self) -> nix::Result<Option<(Id, Event)>> {
        while let Some(bnxt_re_cm::Event { id, kind, .. }) = self.0.try_event()? {
            let event = match kind {
                EventKind::AddressResolved => Event::AddressResolved,
                EventKind::RouteResolved => Event::RouteResolved,
                EventKind::AddressError(errno) => Event::Unresolved(errno),
                EventKind::Request(new, _, param) => {
                    Event::Request(Id(new.0.into()), decode(param))
                }
                EventKind::Response(param) => Event::Response(decode(param)),
                EventKind::Established => Event::Established,
                EventKind::Rejected(reason, private_data) => {
                    Event::Rejected(reason.0, private_data)
                }
                EventKind::TimedOut => Event::Unanswered,
                EventKind::Disconnected(_) => Event::Disconnected,
                EventKind::DeviceRemoved => Event::DeviceRemoved,
                _ => continue,
            };
            return Ok(Some((Id(id.0.into()), event)));
        }
        Ok(None)
    }
}
