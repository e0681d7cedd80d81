//! The state machine: REQ, REP and RTU or REJ to connect, DREQ and DREP to part, and SIDR.

use super::agent::{Agent, End, Held, Id, State};
use super::attributes::PathTerms;
use super::events::EventKind;
use super::mad::duration;
use super::message::{
    Message, Offer, Packet, REP_DATA, REQ_DATA, RejectReason, Request, SIDR_REP_DATA,
    SIDR_REQ_DATA, UDP_QKEY,
};
use super::network::Network;
use bnxt_re_backend::QpNum;
use bnxt_re_backend::Transport::{Rc, Ud};
use nix::errno::Errno;
use std::time::{Duration, Instant};

/// How long a request waits for a bound port to listen. Some servers announce their port first,
/// and get away with it only because a real network is slower than this one.
const HOLD: Duration = Duration::from_secs(1);
/// Others, such as perftest, bind only as their client calls. A call to an empty port is
/// repeated for this long, and this often.
const REDIAL_FOR: Duration = Duration::from_millis(250);
const REDIAL_EVERY: Duration = Duration::from_millis(5);
/// How long a DREQ waits for the other program to disconnect too.
const DREP_TIMEOUT: Duration = Duration::from_secs(4);

impl<N: Network> Agent<N> {
    /// Changes state, and starts the new state's timer.
    pub fn enter(&mut self, id: Id, state: State) {
        let now = self.now;
        let end = self.end(id);
        let deadline = match state {
            State::DreqSent => Some(now + DREP_TIMEOUT),
            State::Timewait => Some(now + duration(end.path_terms.ack_timeout)),
            _ => None,
        };
        end.state = state;
        let peer_qp = end.terms.qp;
        if state > State::Established && self.peer_qps.get(&peer_qp) == Some(&id) {
            self.peer_qps.remove(&peer_qp);
        }
        self.set_deadline(id, deadline);
    }

    fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.end(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    fn send(&mut self, id: Id, message: Message, next: State) {
        let end = self.end(id);
        if let (Some(peer), to) = (end.peer, end.remote) {
            self.network.send(peer, &Packet { from: id.0, to, message });
        }
        self.enter(id, next);
    }

    fn conclude(&mut self, id: Id, next: State, event: EventKind) {
        self.enter(id, next);
        self.report(id, event);
    }

    pub fn connect(&mut self, id: Id, offer: &Offer) -> nix::Result<()> {
        let end = self.end_in(id, State::RouteResolved)?;
        let (source, destination) = end.source.zip(end.destination).ok_or(Errno::EINVAL)?;
        let (space, transport) = (end.space, end.transport);
        end.own_qp = Some(offer.qp);
        let offer = match transport {
            Rc => offer.fitted(REQ_DATA)?,
            Ud => Offer { private_data: offer.private_data.clone(), ..Offer::default() }
                .fitted(SIDR_REQ_DATA)?,
        };
        end.terms = Offer { private_data: Vec::new(), ..offer };
        let (PathTerms { mtu, traffic_class, ack_timeout, .. }, psn) =
            (end.path_terms, end.receive_psn);
        let request = Request {
            space,
            transport,
            source,
            destination,
            traffic_class,
            ack_timeout,
            mtu,
            psn,
            offer,
        };
        let peer = self.network.find(space, destination)?;
        self.end(id).call = Some((request.clone(), self.now + REDIAL_FOR));
        self.call(id, peer, request);
        Ok(())
    }

    fn call(&mut self, id: Id, peer: Option<N::Peer>, request: Request) {
        let transport = request.transport;
        self.end(id).peer = peer;
        self.send(id, Message::Req(request), State::ReqSent);
        if peer.is_none() {
            self.handle(id, Message::bare_refusal(transport, RejectReason::INVALID_SERVICE_ID));
        }
    }

    fn call_again(&mut self, id: Id) {
        let (request, _) = self.end(id).call.clone().expect("it has called before");
        let peer = self.network.find(request.space, request.destination).ok().flatten();
        self.call(id, peer, request);
    }

    /// As in Linux, a failure refuses the connection, unless that is already established.
    pub fn accept(&mut self, id: Id, context: u64, offer: &Offer) -> nix::Result<()> {
        self.reply(id, offer).inspect_err(|_| _ = self.reject(id, RejectReason::CONSUMER, &[]))?;
        self.end(id).context = Some(context);
        Ok(())
    }

    fn reply(&mut self, id: Id, offer: &Offer) -> nix::Result<()> {
        let end = self.end_in(id, State::ReqReceived)?;
        end.own_qp = Some(offer.qp);
        let (message, next) = if end.transport == Ud {
            let offer = Offer { qkey: UDP_QKEY, ..offer.fitted(SIDR_REP_DATA)? };
            (Message::SidrRep { refusal: None, offer }, State::Closed)
        } else {
            let offer = Offer { retry_count: 0, ..offer.fitted(REP_DATA)? };
            end.terms.responder_resources = offer.responder_resources;
            end.terms.initiator_depth = offer.initiator_depth;
            (Message::Rep { offer, psn: end.receive_psn }, State::RepSent)
        };
        self.send(id, message, next);
        Ok(())
    }

    /// The caller's confirmation. To Linux it is an acceptance with no terms, and fails as one.
    pub fn establish(&mut self, id: Id) -> nix::Result<()> {
        match self.end(id) {
            End { transport: Ud, .. } => self.reply(id, &Offer::default()),
            End { state: State::RepReceived, .. } => {
                self.send(id, Message::Rtu, State::Established);
                Ok(())
            }
            _ => self.reject(id, RejectReason::CONSUMER, &[]).and(Err(Errno::EINVAL)),
        }
    }

    /// Takes the news of a path migration, which changes nothing with only one path.
    pub fn notify_migrated(&mut self, id: Id) -> nix::Result<()> {
        self.end_in(id, State::Established).map(drop)
    }

    /// Takes a message on the QP in place of the RTU.
    pub fn notify_established(&mut self, id: Id) -> nix::Result<()> {
        match self.end(id).state {
            State::RepSent => self.handle(id, Message::Rtu),
            State::Established => return Err(Errno::EISCONN),
            _ => return Err(Errno::EINVAL),
        }
        if let Some(peer) = self.end(id).peer {
            self.network.confirm(peer);
        }
        Ok(())
    }

    pub fn reject(&mut self, id: Id, reason: RejectReason, data: &[u8]) -> nix::Result<()> {
        if self.end(id).transport == Ud {
            self.end_in(id, State::ReqReceived)?;
        }
        self.refuse(id, reason, data)
    }

    fn refuse(&mut self, id: Id, reason: RejectReason, data: &[u8]) -> nix::Result<()> {
        let end = self.end(id);
        if !(State::ReqSent..=State::RepReceived).contains(&end.state) {
            return Err(Errno::EINVAL);
        }
        let message = Message::refusal(end.transport, reason, data)?;
        self.send(id, message, State::Closed);
        Ok(())
    }

    pub fn disconnect(&mut self, id: Id) -> nix::Result<()> {
        let (qp, has_device) = (self.end(id).terms.qp, self.end(id).gid().is_some());
        match self.end(id).state {
            State::Established => self.send(id, Message::Dreq(qp), State::DreqSent),
            State::DreqReceived => self.send(id, Message::Drep, State::Timewait),
            State::Listening if has_device => {}
            state if state < State::ReqSent => return Err(Errno::EINVAL),
            _ => {}
        }
        Ok(())
    }

    /// Tells the other end that this one is being destroyed.
    pub fn take_leave(&mut self, id: Id) {
        let reason = match self.end(id).state {
            State::ReqSent => RejectReason::TIMEOUT,
            _ => RejectReason::CONSUMER,
        };
        // Each does nothing in the states that the other is for.
        let _ = self.refuse(id, reason, &[]).or_else(|_| self.disconnect(id));
    }

    /// Tells every end on another host that this process is ending.
    pub fn leave_other_hosts(&mut self) {
        let remote = self.ends.iter().filter(|(_, end)| end.is_remote);
        for id in remote.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.take_leave(id);
        }
    }

    /// A peer has died. Its ends say what they would have said if it had destroyed them.
    pub fn lose(&mut self, peer: N::Peer, reason: RejectReason) {
        self.held.retain(|held| held.peer != peer);
        let bereft = self.ends.iter().filter(|(_, end)| end.peer == Some(peer));
        let mut bereft: Vec<_> = bereft.map(|(&id, _)| id).collect();
        bereft.sort();
        for id in bereft {
            let end = self.end(id);
            let message = match end.state {
                State::Established => Message::Dreq(QpNum(0)),
                State::DreqSent => Message::Drep,
                _ => Message::bare_refusal(end.transport, reason),
            };
            self.handle(id, message);
        }
    }

    /// A peer has not answered this id, however often it was asked.
    pub fn give_up(&mut self, peer: N::Peer, id: Id) {
        let end = self.ends.get(&id).filter(|end| end.peer == Some(peer));
        if end.is_some_and(|end| matches!(end.state, State::ReqSent | State::RepSent)) {
            self.conclude(id, State::Closed, EventKind::TimedOut);
        }
    }

    pub fn receive(&mut self, peer: N::Peer, Packet { from, to, message }: Packet) {
        if let Message::Req(request) = message {
            return self.admit(Held { peer, from, request, until: self.now + HOLD });
        }
        let id = if to == 0 {
            // The caller gave up before it had an answer.
            self.held.retain(|held| (held.peer, held.from) != (peer, from));
            let mut ends = self.ends.iter();
            ends.find(|(_, end)| (end.peer, end.remote) == (Some(peer), from)).map(|(&id, _)| id)
        } else {
            let end = self.ends.get_mut(&Id(to)).filter(|end| end.peer == Some(peer));
            end.filter(|end| end.state == State::ReqSent || end.remote == from).map(|end| {
                end.remote = from;
                Id(to)
            })
        };
        match (id, message) {
            (Some(id), message) => self.handle(id, message),
            (None, Message::Dreq(_)) => {
                self.network.send(peer, &Packet { from: to, to: from, message: Message::Drep });
            }
            (None, _) => {}
        }
    }

    fn handle(&mut self, id: Id, message: Message) {
        use State::*;
        let now = self.now;
        let end = self.end(id);
        match (end.state, message) {
            (ReqSent, Message::Rej { reason: RejectReason::INVALID_SERVICE_ID, .. })
                if end.call.as_ref().is_some_and(|&(_, until)| now < until) =>
            {
                end.peer = None;
                self.set_deadline(id, Some(now + REDIAL_EVERY));
            }
            (ReqSent, Message::Rep { offer, psn }) => {
                let offer = offer.mirrored();
                let retry_count = end.terms.retry_count;
                end.terms = Offer { retry_count, private_data: Vec::new(), ..offer };
                end.send_psn = psn;
                if !self.take_peer_qp(id) {
                    let stale = Message::bare_refusal(Rc, RejectReason::STALE);
                    self.send(id, stale.clone(), RepReceived);
                    return self.handle(id, stale);
                }
                self.conclude(id, RepReceived, EventKind::Response(offer));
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
            (ReqSent, Message::SidrRep { refusal, offer }) => {
                let event = match (refusal, end.path()) {
                    (Some(status), _) => EventKind::Unreachable(status, offer.private_data),
                    (None, _) if offer.qkey != UDP_QKEY => EventKind::AddressError(Errno::EINVAL),
                    (None, path) => EventKind::ServiceFound(offer, path.expect("it was resolved")),
                };
                self.conclude(id, Closed, event);
            }
            _ => {}
        }
    }

    /// Notes the QP at an id's other end, unless another connection has it. That one must then be
    /// stale, and is ended. Only this fabric's QPs are known by their numbers alone.
    fn take_peer_qp(&mut self, id: Id) -> bool {
        let end = self.end(id);
        let qp = end.terms.qp;
        if end.is_remote || end.transport == Ud {
            return true;
        }
        let &mut holder = self.peer_qps.entry(qp).or_insert(id);
        if holder != id {
            let _ = self.disconnect(holder);
        }
        holder == id
    }

    /// Gives a request to its listener, holds it, or refuses it.
    fn admit(&mut self, held: Held<N::Peer>) {
        let Some(listener) = self.bound_for(&held.request, State::Listening) else {
            if held.until > self.now && self.bound_for(&held.request, State::Bound).is_some() {
                return self.held.push_back(held);
            }
            // Linux finds the service by its port, and only then compares addresses.
            let reason = match self.on_port(&held.request, State::Listening).next() {
                Some(_) => RejectReason::CONSUMER,
                None => RejectReason::INVALID_SERVICE_ID,
            };
            let message = Message::bare_refusal(held.request.transport, reason);
            return self.network.send(held.peer, &Packet { from: 0, to: held.from, message });
        };
        let Held { peer, from, request, .. } = held;
        let &mut End { channel, backlog, .. } = self.end(listener);
        let is_remote = self.network.is_remote(peer);
        if is_remote && self.queue(channel).requests(listener) >= backlog {
            return self.network.ignore(peer);
        }
        let id = self.create(channel, None, request.space, request.transport);
        let path_terms = PathTerms::requested(&request);
        let (end, offer) = (self.end(id), request.offer.mirrored());
        (end.state, end.peer, end.remote) = (State::ReqReceived, Some(peer), from);
        (end.source, end.destination) = (Some(request.destination), Some(request.source));
        (end.is_remote, end.path_terms) = (is_remote, path_terms);
        (end.terms, end.send_psn) = (Offer { private_data: Vec::new(), ..offer }, request.psn);
        if !self.take_peer_qp(id) {
            let _ = self.refuse(id, RejectReason::STALE, &[]);
            self.destroy(id);
            return;
        }
        self.report(listener, EventKind::Request(id, request.transport, offer));
    }

    /// Looks again at the held requests, after a port or the time has changed.
    pub fn review_held(&mut self) {
        for held in std::mem::take(&mut self.held) {
            self.admit(held);
        }
    }

    /// Sets the clock, and does what is due.
    pub fn advance(&mut self, now: Instant) {
        self.now = now;
        if self.held.front().is_some_and(|held| held.until <= now) {
            self.review_held();
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(due, _)| due <= now) {
            match self.end(id).state {
                State::ReqSent => self.call_again(id),
                State::DreqSent => {
                    let event = EventKind::Disconnected(Some(Errno::ETIMEDOUT));
                    self.conclude(id, State::Timewait, event);
                }
                _ => self.conclude(id, State::Closed, EventKind::TimewaitExit),
            }
        }
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        let held = self.held.front().map(|held| held.until);
        self.deadlines.first().map(|&(due, _)| due).into_iter().chain(held).min()
    }
}
