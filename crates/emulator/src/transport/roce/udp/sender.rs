//! Sends packets with `sendmmsg` and UDP GSO, for the fewest passes through the kernel's stack.

use super::socket::{DEFAULT_HOP_LIMIT, FLOW_INFO, GSO, Socket};
use crate::transport::roce::{Batch, Header, Interface, IpUdpFields, UDP_PORT};
use bnxt_re_os::{Datagrams, Label, set_option};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::io;
use std::os::fd::AsFd;

/// The most segments that every kernel accepts in one GSO send.
const MAX_SEGMENTS: usize = 64;
const MAX_BYTES: usize = u16::MAX as usize - IpUdpFields::MAX_BYTES;
/// How long a batch waits for a full socket, before the rest of it is dropped.
const SEND_TIMEOUT_MS: u8 = 2;

/// A socket that sends RoCEv2 packets from an address.
pub struct Sender {
    socket: Socket,
    port: u16,
    peer_port: u16,
    pub(super) interface: Interface,
    datagrams: Datagrams,
    can_segment: bool,
}

/// How many packets from `first` on can be sent as one GSO datagram. They must all be for one
/// QP, since the receiver steers them by the first.
fn run_length(batch: &Batch, first: usize) -> usize {
    let entries = &batch.entries[first..];
    let (size, start) = (entries[0].range.len(), entries[0].range.start);
    let flow = |at: usize| {
        let qp = Header::destination(&batch.bytes[entries[at].range.clone()]);
        (qp, IpUdpFields { source_port: 0, identification: 0, ..entries[at].envelope })
    };
    let follows = |&at: &usize| {
        let (before, entry) = (&entries[at - 1], &entries[at]);
        before.range == (entry.range.start.wrapping_sub(size)..entry.range.start)
            && entry.range.len() <= size
            && entry.range.end - start <= MAX_BYTES
            // If GSO fails the packets are sealed again, which a corrupted one cannot be.
            && entry.damage.is_none()
            && flow(at) == flow(0)
    };
    1 + (1..entries.len().min(MAX_SEGMENTS)).take_while(follows).count()
}

impl Sender {
    /// Opens it on an ephemeral port.
    pub fn open(interface: &Interface) -> io::Result<Self> {
        let socket = interface.sending_socket()?;
        Ok(Self {
            port: socket.local_addr()?.port(),
            peer_port: UDP_PORT,
            can_segment: set_option(socket.as_fd(), GSO, 0).is_ok(),
            socket,
            interface: interface.clone(),
            datagrams: Datagrams::default(),
        })
    }

    /// Sends a datagram to port 4791 of our own address. Errors are ignored.
    pub(super) fn send_to_self(&self, bytes: &[u8]) {
        let _ = self
            .socket
            .send_to(bytes, self.interface.socket_address(self.interface.gid(), UDP_PORT));
    }

    /// Seals the packets from `first` on, and builds each datagram's address and control messages.
    fn prepare(&mut self, batch: &mut Batch, mut first: usize, are_sealed: bool) {
        self.datagrams.labels.clear();
        while first < batch.entries.len() {
            let count = if self.can_segment { run_length(batch, first) } else { 1 };
            for (identification, index) in (0..).zip(first..first + count) {
                let envelope = &mut batch.entries[index].envelope;
                if !are_sealed || envelope.identification != identification {
                    (envelope.source_port, envelope.identification) = (self.port, identification);
                    batch.seal(index);
                }
            }
            let (head, tail) = (&batch.entries[first], &batch.entries[first + count - 1]);
            let IpUdpFields { destination, hop_limit, traffic_class, flow_label, .. } =
                head.envelope;
            let peer = self.interface.socket_address(destination, self.peer_port);
            let mut label = Label::to(peer, head.range.start..tail.range.end);
            if count > 1 {
                label.set(GSO, &(head.range.len() as u16).to_ne_bytes());
            }
            if hop_limit != DEFAULT_HOP_LIMIT {
                label.set(self.interface.family().hop_limit, &i32::from(hop_limit).to_ne_bytes());
            }
            if traffic_class != 0 {
                let class = i32::from(traffic_class).to_ne_bytes();
                label.set(self.interface.family().traffic_class, &class);
            }
            if flow_label != 0 && peer.is_ipv6() {
                label.set(FLOW_INFO, &flow_label.to_be_bytes());
            }
            self.datagrams.labels.push(label);
            first += count;
        }
    }

    /// As [`Port::send`](crate::transport::roce::Port::send).
    pub fn send(&mut self, batch: &mut Batch) {
        self.prepare(batch, 0, false);
        let (mut next, mut may_wait) = (0, true);
        while let Some(label) = self.datagrams.labels.get(next) {
            let (start, is_run) = (label.range.start, label.get(GSO).is_some());
            match self.datagrams.send(self.socket.as_fd(), next, &batch.bytes) {
                Ok(sent) => next += sent,
                Err(Errno::EAGAIN) if may_wait => {
                    let mut room = [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)];
                    may_wait = poll(&mut room, SEND_TIMEOUT_MS) == Ok(1);
                }
                Err(Errno::EAGAIN) => return,
                // The route or its interface does not support GSO.
                Err(Errno::EIO | Errno::EINVAL) if is_run => {
                    (self.can_segment, next) = (false, 0);
                    let first = batch.entries.partition_point(|entry| entry.range.start < start);
                    self.prepare(batch, first, true);
                }
                // No route, or a firewall: the datagram is dropped, as the network might drop it.
                Err(_) => next += 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::roce::{Operation, icrc};
    use bnxt_re_backend::QpNum;
    use bnxt_re_hw::{Psn, WqeType};
    use nix::libc::{SO_NO_CHECK, SOL_SOCKET};
    use std::net::UdpSocket;

    #[test]
    fn a_run_that_is_refused_leaves_packet_by_packet() {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        receiver.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        let address = receiver.local_addr().unwrap();
        let interface = Interface::with(address.ip()).unwrap();
        let mut sender = Sender { peer_port: address.port(), ..Sender::open(&interface).unwrap() };
        // The kernel refuses GSO on a socket that sends no checksums.
        set_option(sender.socket.as_fd(), (SOL_SOCKET, SO_NO_CHECK), 1).unwrap();
        let envelope = IpUdpFields::between(interface.gid(), interface.gid());
        let mut batch = Batch::new(1 << 16);
        for (psn, to) in (0..).zip([64, 65, 65, 65, 66]) {
            let send = Operation::Request(WqeType::SEND);
            let header = Header::only(send, QpNum(to), Psn::from_bits(psn));
            batch.push(envelope, &header, 256, |_| Ok::<_, ()>(())).unwrap();
        }
        sender.send(&mut batch);
        let (envelope, mut room) =
            (IpUdpFields { source_port: sender.port, ..envelope }, [0; 1024]);
        for (_, packet) in batch.packets() {
            let size = receiver.recv(&mut room).unwrap();
            assert_eq!(&room[..size], packet);
            assert!(packet.ends_with(&icrc::of(&envelope, packet).to_le_bytes()));
        }
    }
}
