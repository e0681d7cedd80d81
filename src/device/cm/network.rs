//! What the rules need of a transport, and the fabric's.

use super::message::{Packet, PortSpace};
use crate::link::{LineId, Ports, Switchboard};
use nix::errno::Errno;
use std::io;
use std::net::SocketAddr;

/// Delivers packets in order, or else reports the peer as lost.
pub trait Network {
    /// Another connection manager.
    type Peer: Copy + Eq;

    /// This host's ports.
    fn ports(&mut self) -> &mut Ports;
    /// The peer that answers for a port, if any does.
    fn find(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<Self::Peer>>;
    fn send(&mut self, peer: Self::Peer, packet: &Packet);
}

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

impl Network for Switchboard {
    type Peer = LineId;

    fn ports(&mut self) -> &mut Ports {
        &mut self.ports
    }

    fn find(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<LineId>> {
        self.dial(space as u8, address).map_err(errno)
    }

    fn send(&mut self, peer: LineId, packet: &Packet) {
        let bytes = postcard::to_extend(packet, Vec::new()).expect("a vector has room");
        Switchboard::send(self, peer, bytes);
    }
}
