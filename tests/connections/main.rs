//! The connection manager's rules. Two managers on one fabric are as apart as two processes.
#![cfg(not(loom))]

mod channels;
mod exchanges;
mod formats;
mod hosts;
mod network;
mod ports;
mod processes;
mod strangers;
#[path = "../support/mod.rs"]
mod support;

use bnxt_re::{Fabric, QpNum, Transport};
use bnxt_re_emulator::cm::*;
use nix::errno::Errno;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use support::{PATIENCE, readable};

const SERVICE: &str = "127.0.0.1:7471";
/// The contexts of ids that are made, and of those that are accepted.
const MADE: u64 = 1;
const ACCEPTED: u64 = 2;

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

fn channel_on(fabric: &Fabric) -> EventChannel {
    ConnectionManager::start(fabric.clone()).unwrap().open_channel().unwrap()
}

/// Channels of separate managers on a private fabric.
fn stations<const N: usize>() -> [EventChannel; N] {
    let fabric = Fabric::private().unwrap();
    std::array::from_fn(|_| channel_on(&fabric))
}

fn offer(qp: u32, data: &[u8]) -> Offer {
    Offer { qp: QpNum(qp), private_data: data.to_vec(), ..Offer::default() }
}

/// A number that no other connection has.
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

/// Several steps at a time.
trait Steps {
    fn id(&self, space: PortSpace) -> Id;
    fn next(&self) -> Event;
    fn listener(&self, space: PortSpace, address: &str) -> Id;
    fn resolved(&self, space: PortSpace, address: &str) -> Id;
    fn call(&self, address: &str) -> Id;
    fn request(&self) -> (Id, Offer);
    fn accept_next(&self) -> Id;
    fn confirm(&self, id: Id);
}

impl Steps for EventChannel {
    fn id(&self, space: PortSpace) -> Id {
        let transport = if space == PortSpace::Tcp { Transport::Rc } else { Transport::Ud };
        self.create(MADE, space, transport).unwrap()
    }

    #[track_caller]
    fn next(&self) -> Event {
        assert!(readable(self.as_fd(), PATIENCE), "no event came");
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
        self.resolve_address(id, None, at(address)).unwrap();
        assert_eq!(self.next(), Event { id, context: MADE, kind: EventKind::AddressResolved });
        self.resolve_route(id, PATIENCE).unwrap();
        assert_eq!(self.next().kind, EventKind::RouteResolved);
        id
    }

    fn call(&self, address: &str) -> Id {
        let id = self.resolved(PortSpace::Tcp, address);
        self.connect(id, &offer(new_qp(), b"")).unwrap();
        id
    }

    #[track_caller]
    fn request(&self) -> (Id, Offer) {
        match self.next().kind {
            EventKind::Request(id, _, offer) => (id, offer),
            other => panic!("{other:?} is not a request"),
        }
    }

    fn accept_next(&self) -> Id {
        let (id, _) = self.request();
        self.accept(id, ACCEPTED, &offer(new_qp(), b"")).unwrap();
        id
    }

    fn confirm(&self, id: Id) {
        assert!(matches!(self.next().kind, EventKind::Response(_)));
        self.establish(id).unwrap();
    }
}

/// Connects to a server that listens on [`SERVICE`]. Returns the client's id and the server's.
fn connection(client: &EventChannel, server: &EventChannel) -> (Id, Id) {
    let (active, passive) = (client.call(SERVICE), server.accept_next());
    client.confirm(active);
    assert_eq!(
        server.next(),
        Event { id: passive, context: ACCEPTED, kind: EventKind::Established }
    );
    (active, passive)
}

/// A client, and a server that listens on [`SERVICE`].
fn client_and_server() -> [EventChannel; 2] {
    let [client, server] = stations();
    server.listener(PortSpace::Tcp, SERVICE);
    [client, server]
}
