//! What the rules need of a transport.

use super::message::{Packet, PortSpace};
use crate::fabric::Ports;
use bnxt_re_backend::{Gid, Mtu};
use std::net::{IpAddr, SocketAddr};

/// Where an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Fabric,
    /// On another host, or another fabric of this one.
    Network,
    Nowhere,
}

/// Delivers packets once and in order, or else reports the peer as lost or silent.
pub trait Network {
    /// Another connection manager.
    type Peer: Copy + Eq;

    /// The device's address on a network, if it has one.
    fn address(&self) -> Option<Gid>;
    fn mtu(&self) -> Mtu;
    fn reach(&self, address: IpAddr) -> Reach;
    /// Whether an address across the network has a route.
    fn has_route(&self, address: IpAddr) -> bool;
    /// This host's ports.
    fn ports(&mut self) -> &mut Ports;
    /// The peer that answers for a port, unless it is known that none does.
    fn find(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<Self::Peer>>;
    fn send(&mut self, peer: Self::Peer, packet: &Packet);
    /// Whether a peer is across the network, where anyone can call.
    fn is_remote(&self, peer: Self::Peer) -> bool;
    /// Acts as if a remote peer's request had been lost, so that it is repeated.
    fn ignore(&mut self, peer: Self::Peer);
    /// Says that a peer's RTU is no longer needed.
    fn confirm(&mut self, peer: Self::Peer);
}
