//! The transports: the switchboard within the fabric, and QP 1 beyond it.

use super::conversation::own_extras;
use super::datagrams::Datagrams;
use super::gateway::{Call, Gateway, News, addressee};
use super::listing::IdResource;
use super::mad::{Body, Mad};
use super::message::RejectReason;
use super::message::{Packet, PortSpace};
use super::network::{Network, Reach};
use crate::fabric::{CmTransport, Heard, LineId, Ports};
use crate::transport::roce::{Capture, Host, Port};
use crate::{GidEntry, is_this_host};
use bnxt_re_backend::{Gid, Mtu, gid_of};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

/// How often the port is read in one turn, so that a flood cannot keep the program's calls out.
const MOST_READS: usize = 64;

/// A connection manager's place on a network.
pub struct Uplink {
    /// The address.
    pub host: Arc<dyn Host>,
    /// Where packets for QP 1 come, whichever process of the fabric they are for.
    pub port: Box<dyn Port>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Station(LineId),
    Remote(Call),
}

/// What one station sends another.
#[derive(Serialize, Deserialize)]
pub(super) enum Parcel {
    Packet(Packet),
    /// A datagram that came to the wrong process.
    Forwarded {
        source: Gid,
        destination: Gid,
        mad: Vec<u8>,
    },
    /// Asks for the station's ids.
    ListIds,
    /// One of them, or the end of the list.
    Listed(Option<IdResource>),
}

impl Parcel {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::new()).expect("a vector has room")
    }
}

/// What the rules are to hear from a peer.
pub enum Arrival {
    News(News),
    /// It has gone, which refuses the requests to it for this reason.
    HangUp(RejectReason),
    /// It wants the list of ids.
    ListIds,
}

pub struct Links {
    transport: CmTransport,
    datagrams: Datagrams,
    outside: Option<(Uplink, Gateway)>,
}

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

impl Links {
    pub fn new(transport: CmTransport, uplink: Option<Uplink>, capture: Option<Capture>) -> Self {
        let outside = uplink.map(|uplink| {
            let gateway = Gateway::new(uplink.host.address(), uplink.host.mtu(), Instant::now());
            (uplink, gateway)
        });
        Self { transport, datagrams: Datagrams::new(capture), outside }
    }

    fn host(&self) -> Option<&dyn Host> {
        self.outside.as_ref().map(|(uplink, _)| &*uplink.host)
    }

    pub fn virtual_time(&self) -> Option<Instant> {
        self.host()?.virtual_time()
    }

    pub(super) fn reply(&mut self, asker: Peer, parcel: &Parcel) {
        if let Peer::Station(line) = asker {
            self.transport.send(line, parcel.encode());
        }
    }

    /// Everything that has come so far.
    pub fn hear(&mut self, now: Instant) -> Vec<(Peer, Arrival)> {
        let (mut arrivals, mut mads, own) = (Vec::new(), Vec::new(), self.address());
        for (line, heard) in self.transport.hear() {
            let arrival = match heard {
                Heard::HangUp => Arrival::HangUp(RejectReason::CONSUMER),
                Heard::Declined => Arrival::HangUp(RejectReason::NO_RESOURCES),
                Heard::Message(bytes) => match postcard::from_bytes(&bytes) {
                    Ok(Parcel::Packet(packet)) => Arrival::News(News::Packet(packet)),
                    Ok(Parcel::Forwarded { source, destination, mad }) => {
                        let mad = Mad::decode(&mad).filter(|_| Some(destination) == own);
                        mads.extend(mad.map(|mad| (source, mad)));
                        continue;
                    }
                    Ok(Parcel::ListIds) => Arrival::ListIds,
                    Ok(Parcel::Listed(_)) | Err(_) => continue,
                },
            };
            arrivals.push((Peer::Station(line), arrival));
        }
        self.read_port(&mut mads);
        if let Some((_, gateway)) = &mut self.outside {
            let ports = &mut self.transport.ports;
            gateway.set_time(now);
            mads.into_iter().for_each(|(source, mad)| gateway.receive(ports, source, mad));
            gateway.keep_up(ports);
            let news = gateway.news.drain(..);
            arrivals.extend(news.map(|(call, news)| (Peer::Remote(call), Arrival::News(news))));
        }
        arrivals
    }

    /// Keeps the datagrams that are this station's or nobody's, and passes on the others.
    fn read_port(&mut self, kept: &mut Vec<(Gid, Mad)>) {
        for _ in 0..MOST_READS {
            let Some((uplink, _)) = &mut self.outside else { return };
            let Some(mads) = self.datagrams.receive(&mut *uplink.port) else { return };
            let destination = uplink.host.address();
            for (source, mad) in mads {
                // One that claims to be from this fabric could connect a program to its QPs.
                if self.reach(source.to_canonical()) != Reach::Network {
                    continue;
                }
                let ports = &self.transport.ports;
                match addressee(ports, source, &mad).filter(|&it| it != ports.station()) {
                    Some(station) => {
                        let mad = mad.encode().to_vec();
                        let parcel = Parcel::Forwarded { source, destination, mad };
                        self.transport.offer(station, parcel.encode());
                    }
                    None => kept.push((source, mad)),
                }
            }
        }
    }

    /// Sends what is waiting. The ringer is to ring when something comes, or by `next`.
    pub fn rest(&mut self, next: Option<Instant>) {
        let mut own_next = None;
        if let Some((Uplink { host, port }, gateway)) = &mut self.outside {
            for (to, mad) in gateway.outbox.drain(..) {
                self.datagrams.send(Some(&mut **port), host.address(), to, &mad);
            }
            port.descriptor().inspect(|&descriptor| self.transport.ring_for(descriptor));
            own_next = gateway.next_deadline();
        }
        self.transport.ring_at(next.into_iter().chain(own_next).min());
    }

    /// Captures a message within the fabric, as the packet that it would be between hosts.
    fn capture(&mut self, Packet { from, to, message }: Packet) {
        let gid = GidEntry::table(self.address())[3].gid;
        let extras = own_extras();
        let mad = Mad { transaction: 0, from, to, body: Body::Message(message), extras };
        self.datagrams.send(None, gid, gid, &mad);
    }
}

impl Network for Links {
    type Peer = Peer;

    fn address(&self) -> Option<Gid> {
        self.host().map(Host::address)
    }

    fn mtu(&self) -> Mtu {
        self.host().map_or(Mtu::default(), Host::mtu)
    }

    fn reach(&self, address: IpAddr) -> Reach {
        let (gid, address) = (gid_of(address), address.to_canonical());
        let Some(host) = self.host() else {
            return if is_this_host(gid) { Reach::Fabric } else { Reach::Nowhere };
        };
        let own = host.address().to_canonical();
        // A fabric that is itself on loopback may have others there.
        let is_alias = address.is_loopback() && !own.is_loopback();
        let is_single = !address.is_multicast()
            && !address.is_unspecified()
            && address != IpAddr::from([255; 4]);
        if address == own || is_alias || host.is_neighbour(gid) {
            Reach::Fabric
        } else if is_single && address.is_ipv4() == own.is_ipv4() {
            Reach::Network
        } else {
            Reach::Nowhere
        }
    }

    fn has_route(&self, address: IpAddr) -> bool {
        self.host().is_some_and(|host| host.has_route(gid_of(address)))
    }

    fn ports(&mut self) -> &mut Ports {
        &mut self.transport.ports
    }

    fn find(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<Peer>> {
        let is_remote = self.host().is_some() && self.reach(address.ip()) == Reach::Network;
        Ok(match self.outside.as_mut().filter(|_| is_remote) {
            Some((_, gateway)) => {
                Some(Peer::Remote(gateway.dial(&mut self.transport.ports, gid_of(address.ip()))?))
            }
            None => self.transport.dial(space as u8, address).map_err(errno)?.map(Peer::Station),
        })
    }

    fn send(&mut self, peer: Peer, packet: &Packet) {
        match (peer, &mut self.outside) {
            (Peer::Remote(call), Some((_, gateway))) => gateway.send(call, packet),
            (Peer::Remote(_), None) => {}
            (Peer::Station(line), _) => {
                // It is captured first, so that no answer comes before it there.
                if self.datagrams.capture.is_some() {
                    self.capture(packet.clone());
                }
                self.transport.send(line, Parcel::Packet(packet.clone()).encode());
            }
        }
    }

    fn is_remote(&self, peer: Peer) -> bool {
        matches!(peer, Peer::Remote(_))
    }

    fn ignore(&mut self, peer: Peer) {
        if let (Peer::Remote(call), Some((_, gateway))) = (peer, &mut self.outside) {
            gateway.forget(&mut self.transport.ports, call);
        }
    }

    fn confirm(&mut self, peer: Peer) {
        if let (Peer::Remote(call), Some((_, gateway))) = (peer, &mut self.outside) {
            gateway.confirm(call);
        }
    }
}
