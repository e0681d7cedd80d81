//! A device's ids, and how events and deadlines move each from phase to phase.

use super::failure::Failure;
use super::signal::Signal;
use bnxt_re_backend::cm::{Channel, Event, Id, Param};
use bnxt_re_backend::{Mtu, QpState};
use bnxt_re_cm::RejectReason;
use nix::errno::Errno;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How many requests may wait for a listener's program. It is Linux's default.
pub const BACKLOG: usize = 1024;
/// The longest timeout that rdma_cm takes: it counts milliseconds in an `int`.
const MAX_RESOLUTION: Duration = Duration::from_millis(i32::MAX as u64);
/// How often a full backlog is searched for withdrawn requests, which takes a call for each.
const PRUNE_INTERVAL: Duration = Duration::from_millis(100);
/// Linux lets a program reject only as a consumer, so this private data stands for `INVALID_MTU`.
const MTU_REJECTION: &[u8] = b"bnxt-re: the path MTU is too large\0";

/// Moves a QP to ERR, from any thread.
pub type Flush = Box<dyn FnOnce() + Send>;

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

/// A request that the program has not taken yet.
pub struct Incoming {
    pub id: Id,
    pub addresses: Addresses,
    pub param: Param,
}

pub enum Phase {
    /// A new id, or that of a request which the program has not answered.
    Idle,
    Listening {
        address: SocketAddr,
        requests: VecDeque<Incoming>,
        pruned_at: Option<Instant>,
    },
    /// The request is sent once the address and the route are resolved.
    Resolving {
        request: Param,
        timeout: Duration,
    },
    RequestSent,
    /// The server has accepted, and the program has yet to ready its QP.
    ReplyReceived(Param),
    /// The program has accepted, and the client has yet to confirm.
    ReplySent,
    Established,
    Ended(Failure),
}

pub struct Entry {
    pub phase: Phase,
    pub was_established: bool,
    pub flush: Option<Flush>,
    /// Raised at each change of phase.
    pub signals: Vec<Arc<Signal>>,
    deadline: Option<Instant>,
    /// Whether the channel still has the id.
    is_open: bool,
}

pub struct Table {
    pub channel: Arc<dyn Channel>,
    /// The name and the port of the device that the program has opened.
    device: (String, u8),
    mtu: Mtu,
    entries: HashMap<Id, Entry>,
    deadlines: BTreeSet<(Instant, Id)>,
}

impl Table {
    pub fn new(channel: Arc<dyn Channel>, device: (String, u8), mtu: Mtu) -> Self {
        Self { channel, device, mtu, entries: HashMap::new(), deadlines: BTreeSet::new() }
    }

    pub fn insert(&mut self, id: Id, signals: Vec<Arc<Signal>>) {
        let (phase, was_established, is_open) = (Phase::Idle, false, true);
        let entry = Entry { phase, was_established, flush: None, signals, deadline: None, is_open };
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: Id) {
        self.close(id, Failure::Disconnected);
        self.entries.remove(&id);
    }

    pub fn entry(&mut self, id: Id) -> &mut Entry {
        self.entries.get_mut(&id).expect("an entry lives as long as its handle")
    }

    /// Changes an id's phase, and returns the old one.
    pub fn enter(&mut self, id: Id, phase: Phase) -> Phase {
        if matches!(phase, Phase::ReplyReceived(_) | Phase::Established | Phase::Ended(_)) {
            self.set_deadline(id, None);
        }
        let entry = self.entry(id);
        entry.was_established |= matches!(phase, Phase::Established);
        entry.signals.iter().for_each(|signal| signal.raise());
        if entry.was_established {
            // The listener has no more interest in it.
            entry.signals.truncate(1);
        }
        std::mem::replace(&mut entry.phase, phase)
    }

    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.entry(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    /// Flushes an id's QP and tells its waiters, unless it has ended already.
    fn end(&mut self, id: Id, failure: Failure) {
        if matches!(self.entry(id).phase, Phase::Ended(_)) {
            return;
        }
        if let Some(flush) = self.entry(id).flush.take() {
            flush();
        }
        if let Phase::Listening { requests, .. } = self.enter(id, Phase::Ended(failure)) {
            requests.into_iter().for_each(|request| self.channel.destroy(request.id));
        }
    }

    /// Ends an id and destroys it, which tells the peer once.
    pub fn close(&mut self, id: Id, failure: Failure) {
        self.end(id, failure);
        if std::mem::take(&mut self.entry(id).is_open) {
            self.channel.destroy(id);
        }
    }

    /// Ends a connection. The id stays until the peer answers, so that a lost DREQ is repeated.
    pub fn disconnect(&mut self, id: Id) {
        match self.entry(id).phase {
            Phase::Established => {
                self.end(id, Failure::Disconnected);
                _ = self.channel.disconnect(id);
            }
            Phase::Ended(_) => {}
            _ => self.close(id, Failure::Disconnected),
        }
    }

    /// An id's addresses. It fails if they belong to another device than the program's.
    pub fn addresses(&self, id: Id) -> Result<Addresses, Failure> {
        if let Some(Phase::Ended(failure)) = self.entries.get(&id).map(|entry| &entry.phase) {
            return Err(failure.clone());
        }
        let failed = |errno| Failure::Call("rdma_query_route", errno);
        let route = self.channel.route(id).map_err(failed)?;
        if let Some((name, port)) = route.device.filter(|device| *device != self.device) {
            return Err(Failure::OtherDevice(name, port));
        }
        let local = route.local.ok_or(failed(Errno::EINVAL))?;
        Ok(Addresses { local, peer: route.peer.unwrap_or(local) })
    }

    /// Why a call in the middle of an id's handshake has failed.
    pub fn cause(&self, id: Id, call: &'static str, errno: Errno) -> Failure {
        match (&self.entries[&id].phase, errno) {
            (Phase::Ended(failure), _) => failure.clone(),
            // The peer's REJ has changed the id's state.
            (_, Errno::EINVAL) => Failure::Withdrawn,
            _ => Failure::Call(call, errno),
        }
    }

    /// Starts to resolve an address. The request follows without the program's help.
    pub fn connect(
        &mut self,
        id: Id,
        (source, destination): (Option<SocketAddr>, SocketAddr),
        request: Param,
        timeout: Duration,
    ) {
        let timeout = timeout.clamp(Duration::from_millis(1), MAX_RESOLUTION);
        self.enter(id, Phase::Resolving { request, timeout });
        if let Err(errno) = self.channel.resolve_address(id, source, destination, timeout) {
            let failure = match errno {
                Errno::EADDRNOTAVAIL | Errno::ENODEV if source.is_some() => Failure::Unbound(errno),
                _ => Failure::Unresolved(errno),
            };
            self.close(id, failure);
        }
    }

    pub fn handle(&mut self, id: Id, event: Event) {
        if !self.entries.contains_key(&id) {
            return;
        }
        if let Err(failure) = self.transition(id, event) {
            self.close(id, failure);
        }
    }

    fn transition(&mut self, id: Id, event: Event) -> Result<(), Failure> {
        match (&self.entries[&id].phase, event) {
            (_, Event::Request(new, param)) => self.queue_request(id, new, param),
            (&Phase::Resolving { timeout, .. }, Event::AddressResolved) => {
                self.addresses(id)?;
                self.channel.resolve_route(id, timeout).map_err(Failure::Unresolved)?;
            }
            (Phase::Resolving { request, .. }, Event::RouteResolved) => {
                let sent = self.channel.connect(id, request);
                sent.map_err(|errno| Failure::Call("rdma_connect", errno))?;
                self.enter(id, Phase::RequestSent);
            }
            (Phase::RequestSent, Event::Response(reply)) => {
                self.enter(id, Phase::ReplyReceived(reply));
            }
            (Phase::ReplySent, Event::Established) => _ = self.enter(id, Phase::Established),
            (_, Event::Disconnected) => {
                // Only a client that has confirmed can disconnect, so its RTU may have been lost.
                self.entry(id).was_established = true;
                return Err(Failure::Disconnected);
            }
            (_, Event::Unresolved(errno)) => return Err(Failure::Unresolved(errno)),
            (_, Event::Rejected(reason, private_data)) => {
                return Err(match private_data.starts_with(MTU_REJECTION) {
                    true => Failure::Rejected(RejectReason::INVALID_MTU, Vec::new()),
                    false => Failure::Rejected(RejectReason(reason), private_data),
                });
            }
            (_, Event::Unanswered) => return Err(Failure::Unanswered),
            // A listener on a wildcard address, or on Linux's loopback, gets no event of its own.
            (_, Event::DeviceRemoved) => {
                for id in Vec::from_iter(self.entries.keys().copied()) {
                    self.close(id, Failure::DeviceRemoved);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Keeps a request for the listener's program, or else rejects it.
    fn queue_request(&mut self, listener: Id, id: Id, param: Param) {
        let addresses = self.addresses(id);
        // Linux passes on the client's MTU unchecked.
        let asked = self.channel.qp_attributes(id, QpState::Rtr).ok().and_then(|it| it.path_mtu);
        if addresses.is_ok() && asked > Some(self.mtu) {
            _ = self.channel.reject(id, MTU_REJECTION);
            return self.channel.destroy(id);
        }
        self.prune_backlog(listener);
        let entry = self.entry(listener);
        match (&mut entry.phase, addresses) {
            (Phase::Listening { address, requests, .. }, Ok(addresses))
                if requests.len() < BACKLOG && admits(*address, addresses) =>
            {
                requests.push_back(Incoming { id, addresses, param });
                entry.signals.iter().for_each(|signal| signal.raise());
            }
            _ => self.channel.destroy(id),
        }
    }

    /// Drops the withdrawn requests from a full backlog. rdma_cm gives an id no events until it is
    /// accepted, so only a call shows that its client has given up.
    fn prune_backlog(&mut self, listener: Id) {
        let channel = self.channel.clone();
        if let Phase::Listening { requests, pruned_at, .. } = &mut self.entry(listener).phase
            && requests.len() >= BACKLOG
            && pruned_at.is_none_or(|then| then.elapsed() >= PRUNE_INTERVAL)
        {
            requests.retain(|request| {
                let probed = channel.qp_attributes(request.id, QpState::Rtr);
                probed.inspect_err(|_| channel.destroy(request.id)).is_ok()
            });
            *pruned_at = Some(Instant::now());
        }
    }

    /// Ends the handshakes that have taken too long, and says when the next will have.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(due, _)| due <= now) {
            let failure = match self.entry(id).phase {
                Phase::Resolving { .. } => Failure::Unresolved(Errno::ETIMEDOUT),
                _ => Failure::Unanswered,
            };
            self.close(id, failure);
        }
        self.deadlines.first().map(|&(due, _)| due)
    }
}

/// Linux takes a listener on loopback for one on a wildcard, and so gives it other hosts' requests.
/// The client writes these addresses, so this stops mistakes and not forgeries.
fn admits(listener: SocketAddr, Addresses { local, peer }: Addresses) -> bool {
    !listener.ip().is_loopback() || peer.ip().is_loopback() || peer.ip() == local.ip()
}

#[cfg(all(test, feature = "diag"))]
mod tests;
