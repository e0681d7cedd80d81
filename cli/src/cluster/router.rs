//! Routes between the switches, for programs that pair NICs with different numbers.
//!
//! A real NIC sends only through its own port. Linux would send the emulated NIC's UDP packets through
//! whichever interface is on the destination's switch, so that they would depend on another NIC's link.

use super::netlink::Netlink;
use super::topology::{Nic, Topology};
use std::io;

/// NIC `m`'s routing table is this plus `m`.
const FIRST_TABLE: u8 = 100;

/// Makes the bridge with this index the router's interface on switch `device`.
pub fn add_gateway(
    netlink: &Netlink,
    index: u32,
    device: u8,
    topology: Topology,
) -> io::Result<()> {
    netlink.add_address(index, Nic::gateway(device).address(), Nic::PREFIX_LENGTH)?;
    netlink.enable_forwarding(index)?;
    topology
        .neighbours(Nic::gateway(device))
        .try_for_each(|nic| netlink.add_permanent_neighbour(index, nic.address(), nic.mac()))
}

/// Makes a host send everything from this NIC's address through the NIC's own interface.
pub fn add_routes(inside: &Netlink, index: u32, nic: Nic) -> io::Result<()> {
    let (gateway, table) = (Nic::gateway(nic.device), FIRST_TABLE + nic.device);
    inside.add_permanent_neighbour(index, gateway.address(), gateway.mac())?;
    inside.add_route(table, (nic.address(), Nic::PREFIX_LENGTH), index, None)?;
    let cluster = (nic.address(), Topology::PREFIX_LENGTH);
    inside.add_route(table, cluster, index, Some(gateway.address()))?;
    inside.add_source_rule(nic.address(), table)
}
