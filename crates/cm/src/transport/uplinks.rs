//! The NICs through which a CM reaches other hosts, and which of them serves an address.

use bnxt_re_backend::{Gid, Mtu, Result, gid_of};
use bnxt_re_emulator::is_this_host;
use bnxt_re_emulator::transport::roce::{Host, InterfaceMonitor, InterfaceState, Port};
use std::net::IpAddr;
use std::sync::Arc;

/// A CM's attachment to a network, through one NIC.
pub struct Uplink {
    /// The NIC's number.
    pub device: u8,
    /// The NIC's address on the network.
    pub host: Arc<dyn Host>,
    /// A port that receives packets for QP 1. They may be for any process of the fabric.
    pub port: Box<dyn Port>,
    /// Follows the NIC's interface, if it has one.
    pub monitor: Option<Box<dyn InterfaceMonitor>>,
    /// Whether a fault rule has taken down the NIC's port. It is asked for each MAD.
    pub is_down_by_rule: Box<dyn Fn() -> bool + Send>,
}

impl Uplink {
    /// Opens a port for QP 1 at a NIC's address.
    pub fn open(
        device: u8,
        host: Arc<dyn Host>,
        is_down_by_rule: Box<dyn Fn() -> bool + Send>,
    ) -> Result<Self> {
        let (port, monitor) = (host.open_manager()?, host.monitor()?);
        Ok(Self { device, host, port, monitor, is_down_by_rule })
    }

    pub(crate) fn interface(&self) -> InterfaceState {
        self.monitor.as_ref().map_or(InterfaceState::WORKING, |monitor| monitor.state())
    }

    /// Whether packets pass.
    pub(crate) fn is_up(&self) -> bool {
        self.interface().is_up() && !(self.is_down_by_rule)()
    }

    fn nic(&self) -> LocalNic {
        let (address, mac) = (Some(self.host.address()), self.interface().mac);
        LocalNic { device: self.device, address, mtu: self.host.mtu(), mac }
    }
}

/// A NIC, as it was when an id was attached to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalNic {
    pub device: u8,
    /// Its network address, if it has one.
    pub address: Option<Gid>,
    pub mtu: Mtu,
    pub mac: [u8; 6],
}

/// How an address is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Fabric,
    /// With packets: it is on another host, or on another fabric of this host.
    Network,
    Nowhere,
}

pub struct Uplinks(pub Vec<Uplink>);

impl Uplinks {
    /// The one that has this address.
    pub fn at(&self, address: Gid) -> Option<&Uplink> {
        self.0.iter().find(|uplink| uplink.host.address() == address)
    }

    /// The one that has this address, or else another address of the same interface.
    fn nearest(&self, address: Gid) -> Option<&Uplink> {
        let beside = || self.0.iter().find(|uplink| uplink.host.shares_interface(address));
        self.at(address).or_else(|| if self.0.len() > 1 { beside() } else { None })
    }

    /// The NIC of the addresses that belong to no other.
    pub fn first(&self) -> LocalNic {
        self.0.first().map(Uplink::nic).unwrap_or_default()
    }

    /// The NIC of an address of this host.
    pub fn nic_of(&self, address: IpAddr) -> LocalNic {
        let uplink = (!address.is_unspecified()).then(|| self.nearest(gid_of(address)));
        uplink.flatten().map_or_else(|| self.first(), Uplink::nic)
    }

    /// The NIC whose interface the kernel would send from, or else the first of that IP version.
    pub fn nic_towards(&self, destination: IpAddr) -> LocalNic {
        let is_alike =
            |it: &&Uplink| it.host.address().to_canonical().is_ipv4() == destination.is_ipv4();
        let Some(first) = self.0.iter().find(is_alike) else { return self.first() };
        let routed = || self.nearest(first.host.route_source(gid_of(destination))?);
        (self.0.len() > 1).then(routed).flatten().filter(is_alike).unwrap_or(first).nic()
    }

    /// Whether a NIC has this address at present.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.at(gid_of(address)).is_some_and(|uplink| uplink.interface().has_address)
    }

    /// Whether a route leads from a NIC to an address.
    pub fn has_route(&self, from: LocalNic, to: IpAddr) -> bool {
        from.address.and_then(|address| self.at(address)).is_some_and(|uplink| {
            let InterfaceState { is_enabled, has_address, .. } = uplink.interface();
            is_enabled && has_address && uplink.host.has_route(gid_of(to))
        })
    }

    pub fn is_up(&self, nic: LocalNic) -> bool {
        nic.address.and_then(|address| self.at(address)).is_none_or(Uplink::is_up)
    }

    pub fn reach(&self, address: IpAddr) -> Reach {
        let (gid, address) = (gid_of(address), address.to_canonical());
        if self.0.is_empty() {
            return if is_this_host(gid) { Reach::Fabric } else { Reach::Nowhere };
        }
        let own = || self.0.iter().map(|uplink| uplink.host.address().to_canonical());
        // If this fabric has an address on loopback, other loopback addresses may be other fabrics.
        let is_alias = address.is_loopback() && !own().any(|own| own.is_loopback());
        let is_neighbour = || self.0.iter().any(|uplink| uplink.host.is_neighbour(gid));
        let is_unicast = !address.is_multicast()
            && !address.is_unspecified()
            && address != IpAddr::from([255; 4]);
        if self.at(gid).is_some() || is_alias || is_neighbour() {
            Reach::Fabric
        } else if is_unicast && own().any(|own| own.is_ipv4() == address.is_ipv4()) {
            Reach::Network
        } else {
            Reach::Nowhere
        }
    }

    /// Reads the interfaces' changes, and returns a NIC for each failover of its bond.
    pub fn update(&mut self) -> Vec<LocalNic> {
        let mut failed_over = Vec::new();
        for uplink in &mut self.0 {
            let mut seen = uplink.interface().failovers;
            while let Some(state) = uplink.monitor.as_mut().and_then(|it| it.next_change()) {
                if std::mem::replace(&mut seen, state.failovers) != seen {
                    failed_over.push(uplink.nic());
                }
            }
        }
        failed_over
    }
}
