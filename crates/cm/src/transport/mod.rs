//! Delivers CM messages once and in order, or reports that the peer has gone or timed out.
//!
//! Each CM on a fabric is an *instance*, with a small number. Instances talk over Unix sockets
//! (`local`), and share their port spaces through a mapped file (`ports`). Other hosts are reached
//! with MADs on QP 1 (`qp1`), which `remote` retransmits, through the NIC that `uplinks` chooses.
//! When a process dies, a `disconnector` sends them the MADs that it has left in `exit_records`.

#[cfg(feature = "roce")]
mod disconnector;
mod exit_records;
mod local;
mod ports;
mod qp1;
mod query;
mod remote;
mod uplinks;

#[cfg(feature = "roce")]
pub use disconnector::Disconnector;
pub use ports::Claim;
pub use query::{ProcessIds, list_ids};
pub use uplinks::{LocalNic, Reach, Uplink};

use crate::protocol::{Addressed, Body, ConnectRequest, IdResource, Incoming, Mad};
use bnxt_re_backend::gid_of;
use bnxt_re_emulator::GidEntry;
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::Capture;
use exit_records::{ExitRecord, ExitRecords};
use local::{Frame, LocalSockets, Poller, SocketId};
use nix::errno::Errno;
use ports::Ports;
use qp1::Qp1;
use remote::{CommId, Connections, RoutedMad, local_fields, owner_of};
use std::io;
use std::time::Instant;
use uplinks::Uplinks;

/// The most reads of the packet port in one pass, so that a flood cannot starve the program.
const MAX_READS: usize = 64;

/// The CM at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Local(SocketId),
    /// Each connection to another host counts as a peer of its own.
    Remote(CommId),
}

pub struct CmTransport {
    local: LocalSockets,
    qp1: Qp1,
    pub uplinks: Uplinks,
    remote: Connections,
    exit_records: ExitRecords,
    failovers: Vec<LocalNic>,
    /// The real or virtual time of the last [`Self::receive`].
    pub now: Instant,
}

impl CmTransport {
    pub fn open(fabric: Fabric, uplinks: Vec<Uplink>, pcap: Option<Capture>) -> io::Result<Self> {
        let local = LocalSockets::open(fabric.clone())?;
        let mut monitors = uplinks.iter().flat_map(|uplink| &uplink.monitor);
        monitors.try_for_each(|monitor| local.watch_monitor(monitor.as_fd()))?;
        Ok(Self {
            local,
            qp1: Qp1::new(pcap),
            uplinks: Uplinks(uplinks),
            remote: Connections::default(),
            exit_records: ExitRecords::new(fabric),
            failovers: Vec::new(),
            now: Instant::now(),
        })
    }

    /// What the CM's thread sleeps on, without holding the transport.
    pub fn poller(&self) -> Poller {
        self.local.poller.clone()
    }

    pub fn ports(&mut self) -> &mut Ports {
        &mut self.local.ports
    }

    pub fn virtual_time(&self) -> Option<Instant> {
        self.uplinks.0.first()?.host.virtual_time()
    }

    /// The peer to send a request to, or `None` if the port is known to be unbound.
    pub fn find(&mut self, request: &ConnectRequest) -> nix::Result<Option<Peer>> {
        let ConnectRequest { space, source, destination, .. } = *request;
        if !self.uplinks.0.is_empty() && self.uplinks.reach(destination.ip()) == Reach::Network {
            let [from, to] = [source, destination].map(|address| gid_of(address.ip()));
            return Ok(Some(Peer::Remote(self.remote.open(&mut self.local.ports, from, to)?)));
        }
        let Some(instance) = self.local.ports.holder(space, destination)? else { return Ok(None) };
        let errno = |error: io::Error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw);
        Ok(self.local.connect(instance).map_err(errno)?.map(Peer::Local))
    }

    pub fn send(&mut self, peer: Peer, message: Addressed) {
        match peer {
            Peer::Remote(id) => self.remote.send(id, message, self.now),
            Peer::Local(socket) => {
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
        let gid = GidEntry::table(self.uplinks.first().address)[3].gid;
        let body = Body::Message(message);
        let mad = Mad { transaction: 0, from, to, body, optional: local_fields() };
        self.qp1.send(gid, gid, &mad, |batch| batch.seal(0));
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
        if let Peer::Remote(id) = peer {
            self.remote.remove(&mut self.local.ports, id);
        }
    }

    /// Stops waiting for a peer's RTU.
    pub fn skip_rtu(&mut self, peer: Peer) {
        if let Peer::Remote(id) = peer {
            self.remote.skip_rtu(id);
        }
    }

    /// A NIC for each failover of its bond that [`Self::receive`] has seen since the last call.
    pub fn take_failovers(&mut self) -> Vec<LocalNic> {
        std::mem::take(&mut self.failovers)
    }

    /// Reads the clock, takes everything that has arrived, and runs the retransmission timers.
    pub fn receive(&mut self) -> Vec<(Peer, Incoming)> {
        self.now = self.virtual_time().unwrap_or_else(Instant::now);
        let (mut received, mut mads) = (Vec::new(), Vec::new());
        for (socket, frame) in self.local.receive() {
            let mut report = |incoming| received.push((Peer::Local(socket), incoming));
            match frame {
                Ok(Frame::Message(message)) => report(Incoming::Message(message)),
                Ok(Frame::Forwarded { source, destination, mad }) => {
                    mads.extend(Mad::decode(&mad).map(|mad| (source, destination, mad)));
                }
                Ok(Frame::ListIds) => report(Incoming::ListIds),
                Ok(Frame::Listed(_)) => {}
                Err(reason) => report(Incoming::Closed(reason)),
            }
        }
        if std::mem::take(&mut self.local.has_interface_changes) {
            self.failovers.extend(self.uplinks.update());
        }
        (0..self.uplinks.0.len()).for_each(|index| self.read_port(index, &mut mads));
        for (source, destination, mad) in mads {
            if let Some(uplink) = self.uplinks.at(destination).filter(|uplink| uplink.is_up()) {
                self.remote.receive(&mut self.local.ports, &*uplink.host, source, mad, self.now);
            }
        }
        self.remote.run_timers(&mut self.local.ports, self.now);
        received.extend(self.remote.incoming.drain(..).map(|(id, it)| (Peer::Remote(id), it)));
        received
    }

    /// Reads an uplink's MADs. Those for another instance are forwarded, and the rest kept.
    fn read_port(&mut self, index: usize, kept: &mut Vec<RoutedMad>) {
        for _ in 0..MAX_READS {
            let uplink = &mut self.uplinks.0[index];
            let Some(mads) = self.qp1.receive(&mut *uplink.port) else { return };
            let destination = uplink.host.address();
            for (source, mad) in mads {
                // A source in this fabric is forged, and could connect a program to local QPs.
                if self.uplinks.reach(source.to_canonical()) != Reach::Network {
                    continue;
                }
                let ports = &mut self.local.ports;
                match owner_of(ports, source, &mad).filter(|&owner| owner != ports.instance()) {
                    Some(owner) => {
                        let mad = mad.encode().to_vec();
                        self.local.try_send(owner, &Frame::Forwarded { source, destination, mad });
                    }
                    None => kept.push((source, destination, mad)),
                }
            }
        }
    }

    /// Sends the queued MADs, and arms the poller for the next arrival, timer or `deadline`.
    pub fn flush_and_arm(&mut self, deadline: Option<Instant>) {
        // The records come first, so that no peer has a connection that they do not show.
        for (id, exit_mad) in self.remote.take_exit_mads(self.now) {
            let record = exit_mad.and_then(|(source, destination, mad)| {
                let device = self.uplinks.at(source)?.device;
                Some(ExitRecord { device, source, destination, mad: mad.encode().to_vec() })
            });
            self.exit_records.set(id, record);
        }
        for uplink in &mut self.uplinks.0 {
            let (own, outbox) = (uplink.host.address(), &self.remote.outbox);
            let mut mads = outbox.iter().filter(|(from, ..)| *from == own).peekable();
            if mads.peek().is_some() && uplink.is_up() {
                mads.for_each(|(_, to, mad)| {
                    self.qp1.send(own, *to, mad, |it| uplink.port.send(it))
                });
            }
            uplink.port.descriptor().inspect(|&descriptor| self.local.watch_once(descriptor));
        }
        self.remote.outbox.clear();
        self.local.set_timer(deadline.into_iter().chain(self.remote.next_deadline()).min());
    }
}
