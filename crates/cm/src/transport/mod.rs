//! Delivers CM messages once and in order, or reports that the peer has gone or timed out.
//!
//! Each CM on a fabric is an *instance*, with a small number. Instances talk over Unix sockets
//! (`local`), and share their port spaces through a mapped file (`ports`). Other hosts are reached
//! with MADs on QP 1 (`qp1`), which `remote` retransmits.

mod local;
mod ports;
mod qp1;
mod query;
mod remote;

pub use ports::Claim;
pub use query::{ProcessIds, list_ids};

use crate::protocol::{Addressed, Body, IdResource, Incoming, Mad, PortSpace};
use bnxt_re_backend::{Gid, Mtu, gid_of};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::{Capture, Host, Port};
use bnxt_re_emulator::{GidEntry, is_this_host};
use local::{Frame, LocalSockets, Poller, SocketId};
use nix::errno::Errno;
use ports::Ports;
use qp1::Qp1;
use remote::{CommId, Connections, local_fields, owner_of};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

/// The most reads of the packet port in one pass, so that a flood cannot starve the program.
const MAX_READS: usize = 64;

/// A CM's attachment to a network.
pub struct Uplink {
    /// The device's address on the network.
    pub host: Arc<dyn Host>,
    /// A port that receives packets for QP 1. They may be for any process of the fabric.
    pub port: Box<dyn Port>,
}

impl Uplink {
    /// Opens a port for QP 1 at a host's address.
    pub fn open(host: Arc<dyn Host>) -> bnxt_re_backend::Result<Self> {
        Ok(Self { port: host.open_manager()?, host })
    }
}

/// The CM at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Local(SocketId),
    /// Each connection to another host counts as a peer of its own.
    Remote(CommId),
}

/// How an address is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Fabric,
    /// With packets: it is on another host, or on another fabric of this host.
    Network,
    Nowhere,
}

pub struct CmTransport {
    local: LocalSockets,
    qp1: Qp1,
    remote: Option<(Uplink, Connections)>,
    /// The real or virtual time of the last [`Self::receive`].
    pub now: Instant,
}

impl CmTransport {
    pub fn open(fabric: Fabric, uplink: Option<Uplink>, pcap: Option<Capture>) -> io::Result<Self> {
        let remote = uplink.map(|uplink| (uplink, Connections::default()));
        let (local, qp1) = (LocalSockets::open(fabric)?, Qp1::new(pcap));
        Ok(Self { local, qp1, remote, now: Instant::now() })
    }

    /// What the CM's thread sleeps on, without holding the transport.
    pub fn poller(&self) -> Poller {
        self.local.poller.clone()
    }

    pub fn ports(&mut self) -> &mut Ports {
        &mut self.local.ports
    }

    fn host(&self) -> Option<&dyn Host> {
        self.remote.as_ref().map(|(uplink, _)| &*uplink.host)
    }

    pub fn virtual_time(&self) -> Option<Instant> {
        self.host()?.virtual_time()
    }

    /// The device's network address, if it has one.
    pub fn address(&self) -> Option<Gid> {
        self.host().map(Host::address)
    }

    pub fn mtu(&self) -> Mtu {
        self.host().map_or(Mtu::default(), Host::mtu)
    }

    pub fn reach(&self, address: IpAddr) -> Reach {
        let (gid, address) = (gid_of(address), address.to_canonical());
        let Some(host) = self.host() else {
            return if is_this_host(gid) { Reach::Fabric } else { Reach::Nowhere };
        };
        let own = host.address().to_canonical();
        // If this fabric's address is on loopback, other loopback addresses may be other fabrics.
        let is_alias = address.is_loopback() && !own.is_loopback();
        let is_unicast = !address.is_multicast()
            && !address.is_unspecified()
            && address != IpAddr::from([255; 4]);
        if address == own || is_alias || host.is_neighbour(gid) {
            Reach::Fabric
        } else if is_unicast && address.is_ipv4() == own.is_ipv4() {
            Reach::Network
        } else {
            Reach::Nowhere
        }
    }

    /// Whether the network has a route to an address.
    pub fn has_route(&self, address: IpAddr) -> bool {
        self.host().is_some_and(|host| host.has_route(gid_of(address)))
    }

    /// The peer to send a request to, or `None` if the port is known to be unbound.
    pub fn find(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<Peer>> {
        let is_remote = self.host().is_some() && self.reach(address.ip()) == Reach::Network;
        if let Some((_, connections)) = self.remote.as_mut().filter(|_| is_remote) {
            let id = connections.open(&mut self.local.ports, gid_of(address.ip()))?;
            return Ok(Some(Peer::Remote(id)));
        }
        let Some(instance) = self.local.ports.holder(space, address)? else { return Ok(None) };
        let errno = |error: io::Error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw);
        Ok(self.local.connect(instance).map_err(errno)?.map(Peer::Local))
    }

    pub fn send(&mut self, peer: Peer, message: Addressed) {
        match (peer, &mut self.remote) {
            (Peer::Remote(id), Some((_, connections))) => connections.send(id, message, self.now),
            (Peer::Remote(_), None) => {}
            (Peer::Local(socket), _) => {
                // Capture before sending, so that the answer cannot precede it in the file.
                if self.qp1.capture.is_some() {
                    self.capture_local(message.clone());
                }
                self.local.send(socket, &Frame::Message(message));
            }
        }
    }

    /// Captures a message within the fabric as the packet that it would be between hosts.
    fn capture_local(&mut self, Addressed { from, to, message }: Addressed) {
        let (gid, body) = (GidEntry::table(self.address())[3].gid, Body::Message(message));
        let mad = Mad { transaction: 0, from, to, body, optional: local_fields() };
        self.qp1.send(None, gid, gid, &mad);
    }

    /// Answers [`Incoming::ListIds`].
    pub fn send_id_list(&mut self, peer: Peer, ids: Vec<IdResource>) {
        let Peer::Local(socket) = peer else { return };
        for id in ids.into_iter().map(Some).chain([None]) {
            self.local.send(socket, &Frame::Listed(id));
        }
    }

    /// Forgets a request from another host as if it had been lost, so that it is retransmitted.
    pub fn drop_request(&mut self, peer: Peer) {
        if let (Peer::Remote(id), Some((_, connections))) = (peer, &mut self.remote) {
            connections.remove(&mut self.local.ports, id);
        }
    }

    /// Stops waiting for a peer's RTU.
    pub fn skip_rtu(&mut self, peer: Peer) {
        if let (Peer::Remote(id), Some((_, connections))) = (peer, &mut self.remote) {
            connections.skip_rtu(id);
        }
    }

    /// Reads the clock, takes everything that has arrived, and runs the retransmission timers.
    pub fn receive(&mut self) -> Vec<(Peer, Incoming)> {
        self.now = self.virtual_time().unwrap_or_else(Instant::now);
        let (mut received, mut mads, own) = (Vec::new(), Vec::new(), self.address());
        for (socket, frame) in self.local.receive() {
            let mut report = |incoming| received.push((Peer::Local(socket), incoming));
            match frame {
                Ok(Frame::Message(message)) => report(Incoming::Message(message)),
                Ok(Frame::Forwarded { source, destination, mad }) => {
                    let mad = Mad::decode(&mad).filter(|_| Some(destination) == own);
                    mads.extend(mad.map(|mad| (source, mad)));
                }
                Ok(Frame::ListIds) => report(Incoming::ListIds),
                Ok(Frame::Listed(_)) => {}
                Err(reason) => report(Incoming::Closed(reason)),
            }
        }
        self.read_port(&mut mads);
        if let Some((uplink, connections)) = &mut self.remote {
            for (source, mad) in mads {
                connections.receive(&mut self.local.ports, &*uplink.host, source, mad, self.now);
            }
            connections.run_timers(&mut self.local.ports, self.now);
            received.extend(connections.incoming.drain(..).map(|(id, it)| (Peer::Remote(id), it)));
        }
        received
    }

    /// Reads MADs from the network. Those for another instance are forwarded, and the rest kept.
    fn read_port(&mut self, kept: &mut Vec<(Gid, Mad)>) {
        for _ in 0..MAX_READS {
            let Some((uplink, _)) = &mut self.remote else { return };
            let Some(mads) = self.qp1.receive(&mut *uplink.port) else { return };
            let destination = uplink.host.address();
            for (source, mad) in mads {
                // A source in this fabric is forged, and could connect a program to local QPs.
                if self.reach(source.to_canonical()) != Reach::Network {
                    continue;
                }
                let ports = &mut self.local.ports;
                match owner_of(ports, source, &mad).filter(|&owner| owner != ports.instance()) {
                    Some(owner) => {
                        let mad = mad.encode().to_vec();
                        self.local.try_send(owner, &Frame::Forwarded { source, destination, mad });
                    }
                    None => kept.push((source, mad)),
                }
            }
        }
    }

    /// Sends the queued MADs, and arms the poller for the next arrival, timer or `deadline`.
    pub fn flush_and_arm(&mut self, deadline: Option<Instant>) {
        let mut timer = None;
        if let Some((Uplink { host, port }, connections)) = &mut self.remote {
            for (to, mad) in connections.outbox.drain(..) {
                self.qp1.send(Some(&mut **port), host.address(), to, &mad);
            }
            port.descriptor().inspect(|&descriptor| self.local.watch_once(descriptor));
            timer = connections.next_deadline();
        }
        self.local.set_timer(deadline.into_iter().chain(timer).min());
    }
}
