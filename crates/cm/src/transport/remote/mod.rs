//! A process's connections to other hosts, by communication ID.
//!
//! A MAD may arrive at any process of the fabric. So each connection holds a [token](Ports) for its
//! local ID, and a passive one holds another for the remote ID, by which the others find its owner.

mod connection;

pub use connection::local_fields;

use super::ports::Ports;
use crate::protocol::*;
use bnxt_re_backend::{Gid, Transport, gid_of};
use bnxt_re_emulator::transport::roce::Host;
use bnxt_re_os::secret;
use connection::{Actions, Connection};
use nix::errno::Errno;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

/// The most passive connections that have received nothing but a request.
const MAX_HALF_OPEN: usize = 2048;
/// The most connections in each of the two sets of closed ones.
const MAX_CLOSED: usize = 1024;
/// The remote ID that the id table sees. The value is arbitrary, since each connection counts as
/// its own peer.
const REMOTE_ID: u32 = 1;

/// A connection's local communication ID, as it is on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(u32);

/// A MAD, after its source and its destination.
pub type RoutedMad = (Gid, Gid, Mad);

type Timers = BTreeSet<(Instant, CommId)>;

fn local_token(id: u32) -> u64 {
    id.into()
}

fn remote_token(address: Gid, id: u32) -> u64 {
    1 << 32 | u64::from(crc32fast::hash(&address.octets()) ^ id)
}

/// The instance that has a MAD's connection, or for a new request its port.
pub fn owner_of(ports: &mut Ports, source: Gid, mad: &Mad) -> Option<u16> {
    let token = if mad.to == 0 { remote_token(source, mad.from) } else { local_token(mad.to) };
    ports.token_holder(token).ok()?.or_else(|| {
        let Body::Message(Message::Req(request)) = &mad.body else { return None };
        ports.holder(request.space, request.destination).ok()?
    })
}

/// Picks a random communication ID that no process of the fabric is using.
fn new_id(ports: &mut Ports) -> nix::Result<u32> {
    loop {
        let id = (secret() as u32).max(1);
        match ports.take_token(local_token(id)) {
            Err(Errno::EADDRINUSE) => {}
            taken => return taken.map(|()| id),
        }
    }
}

#[derive(Default)]
pub struct Connections {
    by_id: HashMap<CommId, Connection>,
    /// The passive connections, by remote address and remote ID.
    passive: HashMap<(Gid, u32), CommId>,
    half_open: usize,
    retransmissions: Timers,
    /// When to forget each closed connection on which the program has sent a message.
    closed: Timers,
    /// The same for those that no program answered. Any host can cause these, so they have a limit
    /// of their own and never evict the others.
    unanswered: Timers,
    /// The MADs to send.
    pub outbox: Vec<RoutedMad>,
    /// The connections whose state has changed since [`Self::take_exit_mads`].
    changed: BTreeSet<CommId>,
    /// What to pass up to the id table.
    pub incoming: Vec<(CommId, Incoming)>,
}

impl Connections {
    fn timers(&mut self, connection: &Connection) -> &mut Timers {
        match (connection.state, connection.handle) {
            (State::Closed, 0) => &mut self.unanswered,
            (State::Closed, _) => &mut self.closed,
            _ => &mut self.retransmissions,
        }
    }

    fn insert(&mut self, connection: Connection) -> CommId {
        let id = CommId(connection.local_id);
        self.timers(&connection).extend(connection.deadline.map(|due| (due, id)));
        self.half_open += usize::from(connection.is_half_open());
        self.by_id.insert(id, connection);
        id
    }

    fn take(&mut self, id: CommId) -> Option<Connection> {
        let connection = self.by_id.remove(&id)?;
        if let Some(due) = connection.deadline {
            self.timers(&connection).remove(&(due, id));
        }
        self.half_open -= usize::from(connection.is_half_open());
        Some(connection)
    }

    /// Runs one step of a connection, queues the resulting actions, and updates its timer.
    fn step(&mut self, id: CommId, step: impl FnOnce(&mut Connection) -> Actions) {
        let Some(mut connection) = self.take(id) else { return };
        let before = connection.state;
        let Actions { send, deliver, timed_out } = step(&mut connection);
        self.changed.extend((connection.state != before).then_some(id));
        let to = connection.handle;
        self.outbox.extend(send.map(|mad| (connection.own_address, connection.address, mad)));
        deliver.into_iter().for_each(|message| self.deliver(id, to, message));
        self.incoming.extend(timed_out.then_some((id, Incoming::Timeout(to))));
        self.insert(connection);
    }

    fn deliver(&mut self, id: CommId, to: u32, message: Message) {
        self.incoming.push((id, Incoming::Message(Addressed { from: REMOTE_ID, to, message })));
    }

    /// Forgets a connection, and sends nothing.
    pub fn remove(&mut self, ports: &mut Ports, id: CommId) {
        let Some(Connection { address, remote_id, is_active, .. }) = self.take(id) else { return };
        self.changed.insert(id);
        ports.release_token(local_token(id.0));
        if !is_active {
            self.passive.remove(&(address, remote_id));
            ports.release_token(remote_token(address, remote_id));
        }
    }

    /// Creates an active connection. The caller must then send its request.
    pub fn open(&mut self, ports: &mut Ports, from: Gid, to: Gid) -> nix::Result<CommId> {
        let id = self.insert(Connection::active(from, to, new_id(ports)?));
        self.changed.insert(id);
        Ok(id)
    }

    /// Each connection that has changed, with what to send for it if the process dies.
    pub fn take_exit_mads(&mut self, now: Instant) -> Vec<(CommId, Option<RoutedMad>)> {
        let exit_mad = |it: &Connection| Some((it.own_address, it.address, it.exit_mad(now)?));
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|id| (id, self.by_id.get(&id).and_then(exit_mad))).collect()
    }

    pub fn send(&mut self, id: CommId, Addressed { from, message, .. }: Addressed, now: Instant) {
        self.step(id, |connection| {
            connection.handle = from;
            connection.send(message, now)
        });
    }

    pub fn skip_rtu(&mut self, id: CommId) {
        self.step(id, Connection::skip_rtu);
    }

    /// Retransmits, gives up and forgets connections, as their timers expire.
    pub fn run_timers(&mut self, ports: &mut Ports, now: Instant) {
        while let Some(&(_, id)) = self.retransmissions.first().filter(|(due, _)| *due <= now) {
            self.step(id, |connection| connection.on_timeout(now));
        }
        let expired = |timers: &Timers| {
            timers.first().filter(|(due, _)| *due <= now || timers.len() > MAX_CLOSED).copied()
        };
        while let Some((_, id)) = expired(&self.closed).or(expired(&self.unanswered)) {
            self.remove(ports, id);
        }
    }

    /// When the next timer expires.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [&self.retransmissions, &self.closed, &self.unanswered];
        timers.into_iter().filter_map(|timers| Some(timers.first()?.0)).min()
    }

    /// Handles a MAD from the network.
    pub fn receive(&mut self, ports: &mut Ports, at: &dyn Host, from: Gid, mad: Mad, now: Instant) {
        let id = match mad.to {
            0 => self.passive.get(&(from, mad.from)).copied(),
            to => Some(CommId(to)),
        };
        match id
            .filter(|id| self.by_id.get(id).is_some_and(|it| it.matches(from, at.address(), &mad)))
        {
            Some(id) => self.step(id, |connection| connection.receive(mad, now)),
            None => self.receive_unmatched(ports, at, from, mad),
        }
    }

    /// Handles a MAD that belongs to no connection. The answer is at most one MAD, so a forged
    /// source address amplifies nothing.
    fn receive_unmatched(&mut self, ports: &mut Ports, host: &dyn Host, source: Gid, mad: Mad) {
        let reject =
            |service, reason| (Message::empty_rejection(service, reason), MsgResponse::Req);
        let (message, response_to) = match &mad.body {
            _ if mad.from == 0 => return,
            &Body::Unsupported(transport, reason) => reject(transport, reason),
            Body::Message(Message::Req(request)) => {
                let addresses = [request.source, request.destination].map(|at| gid_of(at.ip()));
                if addresses != [source, host.address()] {
                    reject(request.transport, RejectReason::INVALID_GID)
                } else if request.mtu > host.mtu() {
                    reject(request.transport, RejectReason::INVALID_MTU)
                } else {
                    return self.open_passive(ports, &mad, request);
                }
            }
            Body::Message(Message::Rep { .. }) => {
                (Message::empty_rejection(Transport::Rc, RejectReason::STALE), MsgResponse::Rep)
            }
            Body::Message(Message::Dreq(_)) => (Message::Drep, MsgResponse::Other),
            _ => return,
        };
        let (body, service) = (Body::Message(message), mad.optional.service);
        let optional = OptionalFields { response_to, service, ..Default::default() };
        let answer = Mad { from: mad.to, to: mad.from, body, optional, ..mad };
        self.outbox.push((host.address(), source, answer));
    }

    fn open_passive(&mut self, ports: &mut Ports, mad: &Mad, request: &ConnectRequest) {
        let source = gid_of(request.source.ip());
        if self.half_open >= MAX_HALF_OPEN {
            return;
        }
        let Ok(local_id) = new_id(ports) else { return };
        // Without the token, retransmissions of the request still find the listener by its port.
        let _ = ports.take_token(remote_token(source, mad.from));
        let id = self.insert(Connection::passive(local_id, mad, request));
        self.passive.insert((source, mad.from), id);
        self.changed.insert(id);
        self.deliver(id, 0, Message::Req(request.clone()));
    }
}
