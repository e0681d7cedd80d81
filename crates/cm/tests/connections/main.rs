//! Tests of the connection manager. Two managers on one fabric share no more than two processes do.
#![cfg(not(loom))]

mod channels;
mod exchanges;
mod formats;
mod hosts;
mod injected;
mod network;
mod ports;
mod processes;

use bnxt_re::{Fabric, QpNum, Transport};
use bnxt_re_cm::*;
use network::start;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long to wait for something that must happen.
const DEADLINE: Duration = Duration::from_secs(20);
const SERVICE: &str = "127.0.0.1:7471";
/// The contexts of ids that a test creates, and of those that it accepts.
const CREATED: u64 = 1;
const ACCEPTED: u64 = 2;

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

fn readable(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    let timeout = u16::try_from(within.as_millis()).unwrap();
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], timeout).unwrap() == 1
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
    }
}

fn channel_on(fabric: &Fabric) -> EventChannel {
    EventChannel::open(&start(fabric, Vec::new(), None)).unwrap()
}

/// Channels of separate managers on a private fabric.
fn managers<const N: usize>() -> [EventChannel; N] {
    let fabric = Fabric::private().unwrap();
    std::array::from_fn(|_| channel_on(&fabric))
}

fn param(qp: u32, data: &[u8]) -> ConnParam {
    ConnParam { qp: QpNum(qp), private_data: data.to_vec(), ..ConnParam::default() }
}

/// A QP number that no other connection has.
fn new_qp() -> u32 {
    static LAST: AtomicU32 = AtomicU32::new(1 << 20);
    LAST.fetch_add(1, Relaxed)
}

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    data.iter().copied().chain(std::iter::repeat(0)).take(length).collect()
}

fn rejected(reason: RejectReason) -> EventKind {
    EventKind::Rejected(reason, vec![0; 148])
}

/// Common sequences of calls.
trait Steps {
    fn id(&self, space: PortSpace) -> Id;
    fn next(&self) -> Event;
    fn listener(&self, space: PortSpace, address: &str) -> Id;
    fn resolved(&self, space: PortSpace, address: &str) -> Id;
    fn connect_to(&self, address: &str) -> Id;
    fn request(&self) -> (Id, ConnParam);
    fn accept_next(&self) -> Id;
    fn confirm(&self, id: Id);
}

impl Steps for EventChannel {
    fn id(&self, space: PortSpace) -> Id {
        let transport = if space == PortSpace::Tcp { Transport::Rc } else { Transport::Ud };
        self.create(CREATED, space, transport).unwrap()
    }

    #[track_caller]
    fn next(&self) -> Event {
        assert!(readable(self.as_fd(), DEADLINE), "no event came");
        self.try_event().unwrap().expect("a readable channel has an event")
    }

    fn listener(&self, space: PortSpace, address: &str) -> Id {
        let id = self.id(space);
        self.bind(id, at(address)).unwrap();
        self.listen(id).unwrap();
        id
    }

    fn resolved(&self, space: PortSpace, address: &str) -> Id {
        let id = self.id(space);
        self.resolve_address(id, None, at(address), DEADLINE).unwrap();
        assert_eq!(self.next(), Event { id, context: CREATED, kind: EventKind::AddressResolved });
        self.resolve_route(id, DEADLINE).unwrap();
        assert_eq!(self.next().kind, EventKind::RouteResolved);
        id
    }

    fn connect_to(&self, address: &str) -> Id {
        let id = self.resolved(PortSpace::Tcp, address);
        self.connect(id, &param(new_qp(), b"")).unwrap();
        id
    }

    #[track_caller]
    fn request(&self) -> (Id, ConnParam) {
        match self.next().kind {
            EventKind::Request(id, _, param) => (id, param),
            other => panic!("{other:?} is not a request"),
        }
    }

    fn accept_next(&self) -> Id {
        let (id, _) = self.request();
        self.accept(id, ACCEPTED, &param(new_qp(), b"")).unwrap();
        id
    }

    fn confirm(&self, id: Id) {
        assert!(matches!(self.next().kind, EventKind::Response(_)));
        self.establish(id).unwrap();
    }
}

/// Connects to a server that listens on [`SERVICE`]. Returns the client's id and the server's.
fn connection(client: &EventChannel, server: &EventChannel) -> (Id, Id) {
    let (active, passive) = (client.connect_to(SERVICE), server.accept_next());
    client.confirm(active);
    assert_eq!(
        server.next(),
        Event { id: passive, context: ACCEPTED, kind: EventKind::Established }
    );
    (active, passive)
}

/// A client, and a server that listens on [`SERVICE`].
fn client_and_server() -> [EventChannel; 2] {
    let [client, server] = managers();
    server.listener(PortSpace::Tcp, SERVICE);
    [client, server]
}
