//! The switches: one bridge for each device number, with a veth pair as the cable to each host.
//!
//! They are in the controller's network namespace, which has no other interface.

use super::netlink::{Netlink, allow, link};
use super::router;
use super::topology::{Nic, Topology};
use anyhow::{Context, Result};
use netlink_packet_route::link::{
    InfoBridge, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
};
use nix::libc::ENODEV;
use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

/// Jumbo frames, so that RoCE has its largest path MTU.
const MTU: u32 = 9000;
const LOOPBACK: u32 = 1;
/// Kernels with tunnel modules give every namespace a few interfaces, with the lowest indices.
const FIRST_INDEX: u32 = 100;
const CARRIER_TIMEOUT: Duration = Duration::from_secs(2);

/// The index of a NIC's interface on its host, and also of its bridge.
fn interface_index(device: u8) -> u32 {
    FIRST_INDEX + u32::from(device)
}

/// The index of a NIC's port on its bridge. If the two ends of a veth pair had the same index, Linux
/// could delay a change of carrier by a second.
fn port_index(nic: Nic) -> u32 {
    interface_index(nic.device) + FIRST_INDEX * (nic.host as u32 + 1)
}

/// Whether a NIC's interface is up and has a carrier. `inside` is a socket to its host.
pub fn has_link(nic: Nic, inside: &Netlink) -> bool {
    let flags = inside.flags(interface_index(nic.device));
    flags.is_ok_and(|flags| flags.contains(LinkFlags::Up | LinkFlags::LowerUp))
}

fn kind(kind: InfoKind, data: InfoData) -> LinkAttribute {
    LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)])
}

pub struct Switch {
    topology: Topology,
    netlink: Netlink,
    /// The ports that are up.
    up: BTreeSet<Nic>,
    /// Each port that filters, and the host whose frames it drops.
    filters: BTreeSet<(Nic, usize)>,
}

impl Switch {
    /// Makes the bridges in this process's network namespace.
    pub fn new(topology: Topology) -> Result<Self> {
        let netlink = Netlink::open()?;
        for device in 0..topology.devices {
            let (index, name) = (interface_index(device), format!("switch{device}"));
            let floods = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
            let bridge = vec![
                LinkAttribute::IfName(name),
                LinkAttribute::Address(Nic::gateway(device).mac()),
                kind(InfoKind::Bridge, floods),
            ];
            netlink.add_link(link(index, bridge)).context("cannot make a bridge")?;
            netlink.disable_link_local(index)?;
            netlink.set_up(index, true)?;
            if topology.has_router() {
                router::add_gateway(&netlink, index, device, topology)
                    .context("cannot make the router")?;
            }
        }
        Ok(Self { topology, netlink, up: BTreeSet::new(), filters: BTreeSet::new() })
    }

    /// Gives a host its interfaces. Their ports are down.
    pub fn attach(&self, host: usize, namespace: BorrowedFd<'_>, inside: &Netlink) -> Result<()> {
        inside.set_up(LOOPBACK, true)?;
        for nic in self.topology.nics_of(host) {
            let index = interface_index(nic.device);
            let interface = vec![
                LinkAttribute::IfName(nic.interface()),
                LinkAttribute::Address(nic.mac()),
                LinkAttribute::Mtu(MTU),
                LinkAttribute::NetNsFd(namespace.as_raw_fd()),
            ];
            let port = vec![
                LinkAttribute::IfName(format!("port{host}-{}", nic.device)),
                LinkAttribute::Mtu(MTU),
                LinkAttribute::Controller(index),
                kind(InfoKind::Veth, InfoData::Veth(InfoVeth::Peer(link(index, interface)))),
            ];
            self.netlink
                .add_link(link(port_index(nic), port))
                .context("cannot make a veth pair")?;
            self.netlink.disable_link_local(port_index(nic))?;
            inside.disable_link_local(index)?;
            inside.add_address(index, nic.address(), Nic::PREFIX_LENGTH)?;
            inside.set_up(index, true)?;
            // All namespaces share one table of 1,024 neighbours, but permanent ones do not count.
            for other in self.topology.neighbours(nic) {
                inside.add_permanent_neighbour(index, other.address(), other.mac())?;
            }
            if self.topology.has_router() {
                router::add_routes(inside, index, nic).context(
                    "cannot route by source address, which takes Linux's CONFIG_IP_MULTIPLE_TABLES",
                )?;
            }
        }
        Ok(())
    }

    /// Removes a host's interfaces, so that it can send nothing more.
    pub fn detach(&mut self, host: usize) -> Result<()> {
        self.filters.retain(|(nic, _)| nic.host != host);
        for nic in self.topology.nics_of(host) {
            self.up.remove(&nic);
            allow(ENODEV, self.netlink.delete_link(port_index(nic)))?;
        }
        Ok(())
    }

    /// Sets a port up or down, which gives its NIC a carrier or takes it away. Returns whether that
    /// is a change.
    pub fn set_port(&mut self, nic: Nic, is_up: bool) -> Result<bool> {
        let is_change = if is_up { self.up.insert(nic) } else { self.up.remove(&nic) };
        if is_change {
            // A program can delete its interface, and the port goes with it.
            allow(ENODEV, self.netlink.set_up(port_index(nic), is_up))?;
        }
        Ok(is_change)
    }

    /// Waits until both ends of a cable have acted on their carrier, which Linux does in a work queue.
    pub fn settle(&self, nic: Nic, inside: &Netlink) {
        let is_pending = |flags: LinkFlags| {
            flags.contains(LinkFlags::LowerUp) != flags.contains(LinkFlags::Running)
        };
        let start = Instant::now();
        for (end, index) in
            [(&self.netlink, port_index(nic)), (inside, interface_index(nic.device))]
        {
            while end.flags(index).is_ok_and(is_pending) && start.elapsed() < CARRIER_TIMEOUT {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// Makes each of these ports, and no other, drop the frames from that host.
    pub fn set_filters(&mut self, wanted: &BTreeSet<(Nic, usize)>) -> Result<()> {
        for (nic, from) in &self.filters ^ wanted {
            let (index, id) = (port_index(nic), from as u16 + 1);
            if self.filters.remove(&(nic, from)) {
                allow(ENODEV, self.netlink.delete_filter(index, id))?;
                continue;
            }
            let source = Nic { host: from, ..nic }.address().octets();
            allow(ENODEV, self.netlink.add_drop_filter(index, id, source))
                .context("cannot partition hosts, which takes Linux's sch_ingress and cls_bpf")?;
            self.filters.insert((nic, from));
        }
        Ok(())
    }
}
