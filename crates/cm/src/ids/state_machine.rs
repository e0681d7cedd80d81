//! The connection state machine: REQ, REP and RTU or REJ to connect, DREQ and DREP to disconnect,
//! and SIDR to resolve a UD service. The transport delivers each message once and in order.

use super::pending::PendingRequest;
use super::{EventKind, Id, IdEntry, IdTable, PathParams};
use crate::protocol::*;
use crate::transport::{Claim, Peer};
use bnxt_re_backend::QpNum;
use bnxt_re_backend::Transport::{Rc, Ud};
use nix::errno::Errno;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How long a request waits for a bound port to listen. Some servers announce their port before
/// they listen, which works on hardware only because a real network is slower.
const LISTEN_WAIT: Duration = Duration::from_secs(1);
/// Other servers, such as perftest, bind only as their client connects. A request to an unbound
/// port is resent for this long, at this interval.
const RESEND_FOR: Duration = Duration::from_millis(250);
const RESEND_EVERY: Duration = Duration::from_millis(5);
/// How often address resolution looks whether a port has come up.
const QUERY_EVERY: Duration = Duration::from_millis(20);
/// How long a DREQ waits for the remote program to disconnect too.
const DREP_TIMEOUT: Duration = Duration::from_secs(4);

impl IdTable {
    /// Changes an id's state, and starts the new state's timer.
    pub(super) fn enter(&mut self, id: Id, state: State) {
        let now = self.network.now;
        let entry = self.entry(id);
        let deadline = match state {
            State::AddressQuery => entry.query.map(|(.., until)| until.min(now + QUERY_EVERY)),
            State::DreqSent => Some(now + DREP_TIMEOUT),
            State::Timewait => Some(now + duration(entry.path_params.ack_timeout)),
            _ => None,
        };
        let (old, remote_qp) = (std::mem::replace(&mut entry.state, state), entry.param.qp);
        if let Some(Claim { space, address, .. }) = entry.claim {
            let key = |state| (space, address.port(), state, address.ip(), id);
            self.bound.remove(&key(old));
            self.bound.extend(matches!(state, State::Bound | State::Listening).then(|| key(state)));
        }
        if state > State::Established && self.remote_qps.get(&remote_qp) == Some(&id) {
            self.remote_qps.remove(&remote_qp);
        }
        self.set_deadline(id, deadline);
    }

    fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.entry(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    /// Sends a message if the id has a peer, and enters the state `next`.
    fn send(&mut self, id: Id, message: Message, next: State) {
        let entry = self.entry(id);
        if let (Some(peer), to) = (entry.peer, entry.remote_id) {
            self.network.send(peer, Addressed { from: id.0, to, message });
        }
        self.enter(id, next);
    }

    /// Enters the state `next`, and reports an event.
    fn conclude(&mut self, id: Id, next: State, event: EventKind) {
        self.enter(id, next);
        self.report(id, event);
    }

    pub fn connect(&mut self, id: Id, param: &ConnParam) -> nix::Result<()> {
        let entry = self.entry_in(id, State::RouteResolved)?;
        let (source, destination) = entry.source.zip(entry.destination).ok_or(Errno::EINVAL)?;
        let (space, transport) = (entry.space, entry.transport);
        entry.local_qp = Some(param.qp);
        let param = match transport {
            Rc => param.fitted(REQ_DATA)?,
            Ud => ConnParam { private_data: param.private_data.clone(), ..ConnParam::default() }
                .fitted(SIDR_REQ_DATA)?,
        };
        entry.param = ConnParam { private_data: Vec::new(), ..param };
        let PathParams { mtu, traffic_class, ack_timeout, .. } = entry.path_params;
        let request = ConnectRequest {
            space,
            transport,
            source,
            destination,
            traffic_class,
            ack_timeout,
            mtu,
            psn: entry.receive_psn,
            param,
        };
        let peer = self.network.find(&request)?;
        self.entry(id).request = Some((request.clone(), self.network.now + RESEND_FOR));
        self.send_request(id, peer, request);
        Ok(())
    }

    fn send_request(&mut self, id: Id, peer: Option<Peer>, request: ConnectRequest) {
        let (transport, remote_id) = (request.transport, self.entry(id).remote_id);
        self.set_peer(id, peer, remote_id);
        self.send(id, Message::Req(request), State::ReqSent);
        if peer.is_none() {
            self.handle(id, Message::empty_rejection(transport, RejectReason::INVALID_SERVICE_ID));
        }
    }

    fn resend_request(&mut self, id: Id) {
        let (request, _) = self.entry(id).request.clone().expect("a request has been sent");
        let peer = self.network.find(&request).ok().flatten();
        self.send_request(id, peer, request);
    }

    /// As in Linux, a failure rejects the connection, unless that is already established.
    pub fn accept(&mut self, id: Id, context: u64, param: &ConnParam) -> nix::Result<()> {
        self.reply(id, param).inspect_err(|_| _ = self.reject(id, RejectReason::CONSUMER, &[]))?;
        self.entry(id).context = Some(context);
        Ok(())
    }

    fn reply(&mut self, id: Id, param: &ConnParam) -> nix::Result<()> {
        let entry = self.entry_in(id, State::ReqReceived)?;
        entry.local_qp = Some(param.qp);
        let (message, next) = if entry.transport == Ud {
            let param = ConnParam { qkey: UDP_QKEY, ..param.fitted(SIDR_REP_DATA)? };
            (Message::SidrRep { error: None, param }, State::Closed)
        } else {
            let param = ConnParam { retry_count: 0, ..param.fitted(REP_DATA)? };
            entry.param.responder_resources = param.responder_resources;
            entry.param.initiator_depth = param.initiator_depth;
            (Message::Rep { param, psn: entry.receive_psn }, State::RepSent)
        };
        self.send(id, message, next);
        Ok(())
    }

    /// Sends the RTU. To Linux this is an accept with no parameters, so it fails as an accept does.
    pub fn establish(&mut self, id: Id) -> nix::Result<()> {
        match self.entry(id) {
            IdEntry { transport: Ud, .. } => self.reply(id, &ConnParam::default()),
            IdEntry { state: State::RepReceived, .. } => {
                self.send(id, Message::Rtu, State::Established);
                Ok(())
            }
            _ => self.reject(id, RejectReason::CONSUMER, &[]).and(Err(Errno::EINVAL)),
        }
    }

    /// `IBV_EVENT_PATH_MIG`, which changes nothing because there is only one path.
    pub fn notify_migrated(&mut self, id: Id) -> nix::Result<()> {
        self.entry_in(id, State::Established).map(drop)
    }

    /// `IBV_EVENT_COMM_EST`: a packet on the QP stands in for the RTU.
    pub fn notify_established(&mut self, id: Id) -> nix::Result<()> {
        match self.entry(id).state {
            State::RepSent => self.handle(id, Message::Rtu),
            State::Established => return Err(Errno::EISCONN),
            _ => return Err(Errno::EINVAL),
        }
        if let Some(peer) = self.entry(id).peer {
            self.network.skip_rtu(peer);
        }
        Ok(())
    }

    pub fn reject(&mut self, id: Id, reason: RejectReason, data: &[u8]) -> nix::Result<()> {
        if self.entry(id).transport == Ud {
            self.entry_in(id, State::ReqReceived)?;
        }
        self.send_rejection(id, reason, data)
    }

    fn send_rejection(&mut self, id: Id, reason: RejectReason, data: &[u8]) -> nix::Result<()> {
        let entry = self.entry(id);
        if !(State::ReqSent..=State::RepReceived).contains(&entry.state) {
            return Err(Errno::EINVAL);
        }
        let message = Message::rejection(entry.transport, reason, data)?;
        self.send(id, message, State::Closed);
        Ok(())
    }

    pub fn disconnect(&mut self, id: Id) -> nix::Result<()> {
        let (qp, has_device) = (self.entry(id).param.qp, self.entry(id).gid().is_some());
        match self.entry(id).state {
            State::Established => self.send(id, Message::Dreq(qp), State::DreqSent),
            State::DreqReceived => self.send(id, Message::Drep, State::Timewait),
            State::Listening if has_device => {}
            state if state < State::ReqSent => return Err(Errno::EINVAL),
            _ => {}
        }
        Ok(())
    }

    /// Rejects or disconnects, as the state requires, for an id that is being destroyed.
    pub(super) fn shut_down(&mut self, id: Id) {
        let reason = match self.entry(id).state {
            State::ReqSent => RejectReason::TIMEOUT,
            _ => RejectReason::CONSUMER,
        };
        // Each call fails without effect in the states that the other handles.
        let _ = self.send_rejection(id, reason, &[]).or_else(|_| self.disconnect(id));
    }

    /// Shuts down every connection to another host, because this process is exiting.
    pub fn shut_down_remote_ids(&mut self) {
        let remote = self.entries.iter().filter(|(_, entry)| entry.is_remote);
        for id in remote.map(|(&id, _)| id).collect::<BTreeSet<_>>() {
            self.shut_down(id);
        }
    }

    /// Handles a peer's death as if it had destroyed each of its ids.
    fn peer_closed(&mut self, peer: Peer, reason: RejectReason) {
        self.pending.withdraw(peer, 0..=u32::MAX);
        for id in self.ids_of(peer, 0..=u32::MAX) {
            let entry = self.entry(id);
            let message = match entry.state {
                State::Established => Message::Dreq(QpNum(0)),
                State::DreqSent => Message::Drep,
                _ => Message::empty_rejection(entry.transport, reason),
            };
            self.handle(id, message);
        }
    }

    /// Handles a REQ or a REP whose retries are used up.
    fn timed_out(&mut self, peer: Peer, id: Id) {
        let entry = self.entries.get(&id).filter(|entry| entry.peer == Some(peer));
        if entry.is_some_and(|entry| matches!(entry.state, State::ReqSent | State::RepSent)) {
            self.conclude(id, State::Closed, EventKind::TimedOut);
        }
    }

    /// Acts on what the transport has received.
    pub(super) fn receive(&mut self, peer: Peer, incoming: Incoming) {
        match incoming {
            Incoming::Message(message) => self.dispatch(peer, message),
            Incoming::Timeout(id) => self.timed_out(peer, Id(id)),
            Incoming::Closed(reason) => self.peer_closed(peer, reason),
            Incoming::ListIds => self.network.send_id_list(peer, self.resources()),
        }
    }

    /// Finds the id that a message is for.
    fn dispatch(&mut self, peer: Peer, Addressed { from, to, message }: Addressed) {
        if let Message::Req(request) = message {
            return self.dispatch_request(PendingRequest {
                peer,
                from,
                request,
                until: self.network.now + LISTEN_WAIT,
            });
        }
        let id = if to == 0 {
            // The active side has withdrawn its request before it learned our ID.
            self.pending.withdraw(peer, from..=from);
            self.ids_of(peer, from..=from).pop_first()
        } else {
            let is_for = |entry: &IdEntry| {
                entry.peer == Some(peer)
                    && (entry.state == State::ReqSent || entry.remote_id == from)
            };
            self.entries.get(&Id(to)).is_some_and(is_for).then(|| {
                self.set_peer(Id(to), Some(peer), from);
                Id(to)
            })
        };
        match (id, message) {
            (Some(id), message) => self.handle(id, message),
            (None, Message::Dreq(_)) => {
                self.network.send(peer, Addressed { from: to, to: from, message: Message::Drep });
            }
            (None, _) => {}
        }
    }

    /// The state transitions for a received message.
    fn handle(&mut self, id: Id, message: Message) {
        use State::*;
        let now = self.network.now;
        let entry = self.entry(id);
        match (entry.state, message) {
            (ReqSent, Message::Rej { reason: RejectReason::INVALID_SERVICE_ID, .. })
                if entry.request.as_ref().is_some_and(|&(_, until)| now < until) =>
            {
                let remote_id = entry.remote_id;
                self.set_peer(id, None, remote_id);
                self.set_deadline(id, Some(now + RESEND_EVERY));
            }
            (ReqSent, Message::Rep { param, psn }) => {
                let param = param.mirrored();
                let retry_count = entry.param.retry_count;
                entry.param = ConnParam { retry_count, private_data: Vec::new(), ..param };
                entry.send_psn = psn;
                if !self.take_remote_qp(id) {
                    let stale = Message::empty_rejection(Rc, RejectReason::STALE);
                    self.send(id, stale.clone(), RepReceived);
                    return self.handle(id, stale);
                }
                self.conclude(id, RepReceived, EventKind::Response(param));
            }
            (RepSent, Message::Rtu) => self.conclude(id, Established, EventKind::Established),
            (
                ReqSent | ReqReceived | RepSent | RepReceived | Established | DreqSent,
                Message::Rej { reason, private_data },
            ) => {
                self.conclude(id, Closed, EventKind::Rejected(reason, private_data));
            }
            (RepSent | Established, Message::Dreq(_)) => {
                self.conclude(id, DreqReceived, EventKind::Disconnected(None));
            }
            // Two DREQs that cross answer each other.
            (DreqSent, Message::Drep | Message::Dreq(_)) => {
                self.conclude(id, Timewait, EventKind::Disconnected(None));
            }
            (ReqSent, Message::SidrRep { error, param }) => {
                let event = match (error, entry.path()) {
                    (Some(status), _) => EventKind::Unreachable(status, param.private_data),
                    (None, _) if param.qkey != UDP_QKEY => EventKind::AddressError(Errno::EINVAL),
                    (None, path) => EventKind::ServiceFound(param, path.expect("it was resolved")),
                };
                self.conclude(id, Closed, event);
            }
            _ => {}
        }
    }

    /// Records an id's remote QP. If another connection has that QP, it is stale: it is
    /// disconnected, and this returns false. Only within a fabric does a number identify a QP.
    fn take_remote_qp(&mut self, id: Id) -> bool {
        let entry = self.entry(id);
        let qp = entry.param.qp;
        if entry.is_remote || entry.transport == Ud {
            return true;
        }
        let &mut holder = self.remote_qps.entry(qp).or_insert(id);
        if holder != id {
            let _ = self.disconnect(holder);
        }
        holder == id
    }

    /// Whether a request's address is bound but not yet listening, and the request may still wait.
    fn must_wait(&self, PendingRequest { request, until, .. }: &PendingRequest) -> bool {
        *until > self.network.now
            && self.bound_for(request, State::Listening).is_none()
            && self.bound_for(request, State::Bound).is_some()
    }

    /// Gives a request to its listener, keeps it pending, or rejects it.
    fn dispatch_request(&mut self, pending: PendingRequest) {
        let nic = self.network.uplinks.nic_of(pending.request.destination.ip());
        // Within the fabric, the caller is on the same device, and gets DEVICE_REMOVAL.
        if matches!(pending.peer, Peer::Remote(_)) && (self.is_removed)(nic.device) {
            return self.network.drop_request(pending.peer);
        }
        if self.must_wait(&pending) {
            return self.pending.push(pending);
        }
        let PendingRequest { peer, from, ref request, .. } = pending;
        let Some(listener) = self.bound_for(request, State::Listening) else {
            // Linux finds the service by its port, and only then compares addresses.
            let reason = match self.has_listener_on_port(request) {
                true => RejectReason::CONSUMER,
                false => RejectReason::INVALID_SERVICE_ID,
            };
            let message = Message::empty_rejection(request.transport, reason);
            return self.network.send(peer, Addressed { from: 0, to: from, message });
        };
        let request = pending.request;
        let &mut IdEntry { channel, backlog, events_unread, .. } = self.entry(listener);
        let is_remote = matches!(peer, Peer::Remote(_));
        if is_remote
            && events_unread >= backlog
            && self.queue(channel).requests(listener) >= backlog
        {
            return self.network.drop_request(peer);
        }
        let id = self.create(channel, None, request.space, request.transport);
        let path_params = PathParams::requested(&request);
        self.set_peer(id, Some(peer), from);
        self.attach(id, nic);
        self.set_addresses(id, request.destination, request.source, is_remote);
        let (entry, param) = (self.entry(id), request.param.mirrored());
        (entry.state, entry.path_params) = (State::ReqReceived, path_params);
        entry.param = ConnParam { private_data: Vec::new(), ..param };
        entry.send_psn = request.psn;
        if !self.take_remote_qp(id) {
            let _ = self.send_rejection(id, RejectReason::STALE, &[]);
            self.destroy(id);
            return;
        }
        self.report(listener, EventKind::Request(id, request.transport, param));
    }

    /// Dispatches the requests for a port that need wait no longer, after the port has changed.
    pub(super) fn retry_pending(&mut self, port: u16) {
        for number in self.pending.for_port(port) {
            if !self.must_wait(self.pending.get(number)) {
                let pending = self.pending.remove(number);
                self.dispatch_request(pending);
            }
        }
    }

    /// Runs the timers that have expired.
    pub(super) fn run_timers(&mut self) {
        let now = self.network.now;
        while let Some((_, number)) = self.pending.oldest().filter(|&(due, _)| due <= now) {
            let pending = self.pending.remove(number);
            self.dispatch_request(pending);
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(due, _)| due <= now) {
            match self.entry(id).state {
                State::AddressQuery => self.continue_query(id),
                State::ReqSent => self.resend_request(id),
                State::DreqSent => {
                    let event = EventKind::Disconnected(Some(Errno::ETIMEDOUT));
                    self.conclude(id, State::Timewait, event);
                }
                _ => self.conclude(id, State::Closed, EventKind::TimewaitExit),
            }
        }
    }

    /// When the next timer expires.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let pending = self.pending.oldest().map(|(due, _)| due);
        self.deadlines.first().map(|&(due, _)| due).into_iter().chain(pending).min()
    }
}
