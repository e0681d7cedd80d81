//! A real network, through UDP sockets that need no privilege.
//!
//! Every engine of a fabric that uses an address binds a socket to its port 4791. They note their
//! QPs in a shared [`roster`], from which any of them can write the [`steering`] program that has
//! the kernel give each packet to its owner. None is in charge, so none is missed.

mod interface;
mod port;
mod roster;
mod sender;
mod sharing;
mod socket;
mod steering;

pub use interface::Interface;

use super::{Host, Port};
use crate::fabric::{Fabric, Member};
use bnxt_re_backend::{Gid, Mtu, OsContext, Result};
use port::UdpPort;
use roster::Roster;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// An address of this host, as one fabric uses it.
#[derive(Debug)]
pub struct UdpHost {
    fabric: Fabric,
    interface: Interface,
    /// While it is open, the fabric's other addresses know this one for a neighbour.
    _roster: Roster,
}

impl UdpHost {
    /// Takes an address. Nothing listens until a port is opened.
    pub fn start(fabric: &Fabric, address: IpAddr) -> Result<Arc<dyn Host>> {
        let interface = Interface::with(address)?;
        let roster = Roster::open(fabric, interface.gid())
            .in_order_to(format_args!("note {address} in {}", fabric.path().display()))?;
        Ok(Arc::new(Self { fabric: fabric.clone(), interface, _roster: roster }))
    }

    /// Takes the address that the environment gives, if it gives one.
    pub fn from_env(fabric: &Fabric) -> Result<Option<Arc<dyn Host>>> {
        Interface::address_from_env()?.map(|address| Self::start(fabric, address)).transpose()
    }

    /// Fails as a device would that was opened now with this address.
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
        // That is the GID of the fabric's devices that have no address.
        address == Ipv4Addr::LOCALHOST.to_ipv6_mapped() && !self.interface.address.is_loopback()
            || Roster::is_open(&self.fabric, address)
    }

    fn has_route(&self, to: Gid) -> bool {
        self.interface.has_route(to)
    }

    fn open(&self, _: &Member, _: u8) -> Result<Box<dyn Port>> {
        Ok(Box::new(UdpPort::open(&self.fabric, &self.interface, false)?))
    }

    fn open_manager(&self) -> Result<Box<dyn Port>> {
        Ok(Box::new(UdpPort::open(&self.fabric, &self.interface, true)?))
    }
}
