//! A process's conversations with other hosts.
//!
//! Any process of a fabric may be handed a datagram. Each conversation holds a name in the
//! fabric for its own id and one for its caller's, by which the others find its station.

use super::conversation::{Conversation, Effects, Stage};
use super::mad::{Body, Extras, Mad, Subject};
use super::message::{Message, Packet, RejectReason};
use crate::fabric::Ports;
use bnxt_re_backend::{Gid, Mtu, Transport, gid_of};
use bnxt_re_os::secret;
use nix::errno::Errno;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

/// The most conversations whose callers have shown nothing but a request.
const MOST_HALF_OPEN: usize = 2048;
/// The most that are remembered once they are over, of those that a program has had a say in and
/// again of the others.
const MOST_OVER: usize = 1024;
/// What the rules are told is the other end's id. To them each conversation is a peer.
const OTHER_END: u32 = 1;

/// A conversation, by our communication id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call(u32);

/// What the rules are to hear of a conversation.
pub enum News {
    Packet(Packet),
    /// The peer of this id has not answered.
    Silence(u32),
}

fn own_name(id: u32) -> u64 {
    id.into()
}

fn callers_name(address: Gid, id: u32) -> u64 {
    1 << 32 | u64::from(crc32fast::hash(&address.octets()) ^ id)
}

/// The station that a datagram is for, if there is one.
pub fn addressee(ports: &Ports, source: Gid, mad: &Mad) -> Option<u16> {
    let name = if mad.to == 0 { callers_name(source, mad.from) } else { own_name(mad.to) };
    ports.bearer(name).ok()?.or_else(|| match &mad.body {
        Body::Message(Message::Req(request)) => {
            ports.holder(request.space as u8, request.destination).ok()?
        }
        _ => None,
    })
}

pub struct Gateway {
    address: Gid,
    mtu: Mtu,
    conversations: HashMap<Call, Conversation>,
    /// Those that others began, by their address and id.
    callers: HashMap<(Gid, u32), Call>,
    half_open: usize,
    repeats: BTreeSet<(Instant, Call)>,
    over: BTreeSet<(Instant, Call)>,
    /// Those that no program answered. Anyone can cause these, so they never displace the others.
    turned_away: BTreeSet<(Instant, Call)>,
    now: Instant,
    /// What is to be sent, and where.
    pub outbox: Vec<(Gid, Mad)>,
    pub news: Vec<(Call, News)>,
}

impl Gateway {
    pub fn new(address: Gid, mtu: Mtu, now: Instant) -> Self {
        Self {
            address,
            mtu,
            conversations: HashMap::new(),
            callers: HashMap::new(),
            half_open: 0,
            repeats: BTreeSet::new(),
            over: BTreeSet::new(),
            turned_away: BTreeSet::new(),
            now,
            outbox: Vec::new(),
            news: Vec::new(),
        }
    }

    /// A communication id that no process of the fabric is using.
    fn new_id(ports: &mut Ports) -> nix::Result<u32> {
        loop {
            let id = (secret() as u32).max(1);
            match ports.take_name(own_name(id)) {
                Err(Errno::EADDRINUSE) => {}
                taken => return taken.map(|()| id),
            }
        }
    }

    fn timers(&mut self, conversation: &Conversation) -> &mut BTreeSet<(Instant, Call)> {
        match (conversation.stage, conversation.id) {
            (Stage::Over, 0) => &mut self.turned_away,
            (Stage::Over, _) => &mut self.over,
            _ => &mut self.repeats,
        }
    }

    fn put(&mut self, conversation: Conversation) -> Call {
        let call = Call(conversation.own);
        self.timers(&conversation).extend(conversation.deadline.map(|due| (due, call)));
        self.half_open += usize::from(conversation.is_half_open());
        self.conversations.insert(call, conversation);
        call
    }

    fn take(&mut self, call: Call) -> Option<Conversation> {
        let conversation = self.conversations.remove(&call)?;
        if let Some(due) = conversation.deadline {
            self.timers(&conversation).remove(&(due, call));
        }
        self.half_open -= usize::from(conversation.is_half_open());
        Some(conversation)
    }

    fn step(&mut self, call: Call, step: impl FnOnce(&mut Conversation, Instant) -> Effects) {
        let Some(mut conversation) = self.take(call) else { return };
        let Effects { to_peer, to_rules, is_silent } = step(&mut conversation, self.now);
        let to = conversation.id;
        self.outbox.extend(to_peer.map(|mad| (conversation.address, mad)));
        let packets = to_rules.into_iter().map(|message| Packet { from: OTHER_END, to, message });
        let news = packets.map(News::Packet).chain(is_silent.then_some(News::Silence(to)));
        self.news.extend(news.map(|news| (call, news)));
        self.put(conversation);
    }

    /// Drops a conversation without a word.
    pub fn forget(&mut self, ports: &mut Ports, call: Call) {
        let Some(Conversation { address, remote, is_caller, .. }) = self.take(call) else { return };
        ports.release_name(own_name(call.0));
        if !is_caller {
            self.callers.remove(&(address, remote));
            ports.release_name(callers_name(address, remote));
        }
    }

    /// Begins a conversation, whose request must follow.
    pub fn dial(&mut self, ports: &mut Ports, address: Gid) -> nix::Result<Call> {
        let own = Self::new_id(ports)?;
        Ok(self.put(Conversation::outgoing(address, own, self.now)))
    }

    pub fn send(&mut self, call: Call, packet: &Packet) {
        self.step(call, |conversation, now| {
            conversation.id = packet.from;
            conversation.say(packet.message.clone(), now)
        });
    }

    pub fn confirm(&mut self, call: Call) {
        self.step(call, |conversation, now| {
            conversation.confirm(now);
            Effects::default()
        });
    }

    pub fn receive(&mut self, ports: &mut Ports, source: Gid, mad: Mad) {
        let call = match mad.to {
            0 => self.callers.get(&(source, mad.from)).copied(),
            to => Some(Call(to)),
        };
        let is_its = |call: &Call| {
            self.conversations.get(call).is_some_and(|it| it.address == source && it.owns(&mad))
        };
        match call.filter(is_its) {
            Some(call) => self.step(call, |it, now| it.hear(mad, now)),
            None => self.meet(ports, source, mad),
        }
    }

    /// Takes a datagram that is part of no conversation. No answer is larger than it.
    fn meet(&mut self, ports: &mut Ports, source: Gid, mad: Mad) {
        let refusal = |transport, reason| (Message::bare_refusal(transport, reason), Subject::Req);
        let (message, subject) = match &mad.body {
            _ if mad.from == 0 => return,
            &Body::Foreign(transport, reason) => refusal(transport, reason),
            Body::Message(Message::Req(request)) => {
                let addresses = [request.source, request.destination].map(|at| gid_of(at.ip()));
                if addresses != [source, self.address] {
                    refusal(request.transport, RejectReason::INVALID_GID)
                } else if request.mtu > self.mtu {
                    refusal(request.transport, RejectReason::INVALID_MTU)
                } else {
                    return self.admit(ports, source, request.transport, mad);
                }
            }
            Body::Message(Message::Rep { .. }) => {
                (Message::bare_refusal(Transport::Rc, RejectReason::STALE), Subject::Rep)
            }
            Body::Message(Message::Dreq(_)) => (Message::Drep, Subject::Other),
            _ => return,
        };
        let extras = Extras { subject, service: mad.extras.service, ..Extras::default() };
        let body = Body::Message(message);
        self.outbox.push((source, Mad { from: mad.to, to: mad.from, body, extras, ..mad }));
    }

    fn admit(&mut self, ports: &mut Ports, source: Gid, transport: Transport, mad: Mad) {
        if self.half_open >= MOST_HALF_OPEN {
            return;
        }
        let Ok(own) = Self::new_id(ports) else { return };
        // Without the name, the request's repeats still find the listener.
        let _ = ports.take_name(callers_name(source, mad.from));
        let call = self.put(Conversation::incoming(source, own, self.now, &mad, transport));
        self.callers.insert((source, mad.from), call);
        if let Body::Message(message) = mad.body {
            self.news.push((call, News::Packet(Packet { from: OTHER_END, to: 0, message })));
        }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// Repeats, gives up and forgets what is due.
    pub fn keep_up(&mut self, ports: &mut Ports) {
        while let Some(&(_, call)) = self.repeats.first().filter(|(due, _)| *due <= self.now) {
            self.step(call, Conversation::wake);
        }
        while let Some(call) = self.next_to_forget() {
            self.forget(ports, call);
        }
    }

    fn next_to_forget(&self) -> Option<Call> {
        [&self.over, &self.turned_away].into_iter().find_map(|ended| {
            let &(due, call) = ended.first()?;
            (due <= self.now || ended.len() > MOST_OVER).then_some(call)
        })
    }

    /// When [`Self::keep_up`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        [&self.repeats, &self.over, &self.turned_away]
            .into_iter()
            .filter_map(|due| Some(due.first()?.0))
            .min()
    }
}
