//! The real network, through UDP sockets that need no privilege.
//!
//! Every engine that uses an address binds its own socket to port 4791 with `SO_REUSEPORT`. The
//! sockets record their QPs in a shared [`socket_table`]. From that table any of them can build the
//! [`steering`] program, with which the kernel delivers each packet to its QP's socket. No process
//! is in charge, so any of them may die.

mod monitor;
mod port;
mod reuseport;
mod sender;
mod socket;
mod socket_table;
mod steering;

pub use sender::Sender;

use super::{Host, Interface, InterfaceMonitor, Port};
use crate::fabric::{Fabric, Member};
use bnxt_re_backend::{Gid, Mtu, OsContext, Result};
use bnxt_re_os::uncancelled;
use monitor::Rtnetlink;
use port::UdpPort;
use socket_table::SocketTable;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// An address of this host, as one fabric uses it.
#[derive(Debug)]
pub struct UdpHost {
    fabric: Fabric,
    interface: Interface,
    /// While this is open, the fabric's other addresses treat this one as a neighbour.
    _table: SocketTable,
}

impl UdpHost {
    /// Takes an address. Nothing listens until a port is opened.
    pub fn start(fabric: &Fabric, address: IpAddr) -> Result<Arc<dyn Host>> {
        let interface = Interface::with(address)?;
        let table = SocketTable::open(fabric, interface.gid())
            .in_order_to(format_args!("note {address} in {}", fabric.path().display()))?;
        Ok(Arc::new(Self { fabric: fabric.clone(), interface, _table: table }))
    }

    /// Checks that a device could be opened with this address now.
    pub fn check(fabric: &Fabric, address: IpAddr) -> Result<()> {
        UdpPort::open(fabric, &Interface::with(address)?, false).map(drop)
    }
}

impl Host for UdpHost {
    fn address(&self) -> Gid {
        self.interface.gid()
    }

    fn mtu(&self) -> Mtu {
        self.interface.mtu
    }

    fn is_neighbour(&self, address: Gid) -> bool {
        // 127.0.0.1 is the GID of the fabric's devices that have no address.
        address == Ipv4Addr::LOCALHOST.to_ipv6_mapped() && !self.interface.address.is_loopback()
            || SocketTable::is_open(&self.fabric, address)
    }

    fn has_route(&self, to: Gid) -> bool {
        self.interface.has_route(to)
    }

    fn route_source(&self, to: Gid) -> Option<Gid> {
        self.interface.route_source(to)
    }

    fn shares_interface(&self, address: Gid) -> bool {
        Interface::with(address.into()).is_ok_and(|other| other.index == self.interface.index)
    }

    fn monitor(&self) -> Result<Option<Box<dyn InterfaceMonitor>>> {
        let monitor = uncancelled(|| Rtnetlink::open(&self.interface))
            .in_order_to(format_args!("follow the interface {}", self.interface.name))?;
        Ok(Some(Box::new(monitor)))
    }

    fn open(&self, _: &Member, _: u8) -> Result<Box<dyn Port>> {
        Ok(Box::new(UdpPort::open(&self.fabric, &self.interface, false)?))
    }

    fn open_manager(&self) -> Result<Box<dyn Port>> {
        Ok(Box::new(UdpPort::open(&self.fabric, &self.interface, true)?))
    }
}
