//! The channels to all peers, and the devices that they use.

use super::connection::{Errand, Owner};
use super::handshake::{Caller, Greeting};
use super::pool::Shelf;
use super::wire::Context;
use super::{Channel, Rail, State};
use crate::comm::tally::Bindings;
use crate::comm::{Directory, Error, Failure, Limits, Message, Result};
use crate::{Buffer, Completion};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most peers that have a ring open. Each is polled on every turn.
const MOST_RINGS: usize = 8;
/// Few, since a WRITE that takes the long way lands only when the CQ is polled.
const LOOKS: usize = 400;

/// What a completion has brought.
pub enum Event {
    /// There may be fragments to take from this rank, or room to send to it.
    Stirred(usize),
    /// A READ or a WRITE on this rank's part of a window has finished.
    Accessed(usize, Errand, Buffer),
}

pub struct Network {
    pub directory: Arc<Directory>,
    pub(super) channels: Vec<Option<Box<Channel>>>,
    pub rails: Vec<Rail>,
    /// The ranks that have a channel.
    pub(super) known: Vec<usize>,
    pub(super) unreachable: BTreeSet<usize>,
    /// The ranks whose ring is polled, whose draft holds records, and whose inbox a message.
    pub ringed: Vec<usize>,
    drafting: Vec<usize>,
    ready: VecDeque<usize>,
    /// Ranks whose failure the windows have yet to hear of, and a receive from any rank.
    pub newly_failed: Vec<usize>,
    pub(super) unreported: VecDeque<usize>,
    /// Whether something has been left that needs a later turn or a timer.
    pub is_restless: bool,
    pub has_new_timer: bool,
    /// Whether a thread has waited for a message from any rank since the last probe.
    pub(super) awaits_any: bool,
    pub(super) next_pinged: usize,
    pub(super) next_probe: Instant,
    pub(super) connect_timeout: Duration,
    pub has_left: bool,
    /// Why a device no longer works.
    broken: Option<Failure>,
    pub counters: Bindings,
    pub limits: Limits,
    landing_room: Arc<Shelf<Vec<u8>>>,
}

impl Network {
    pub fn new(
        directory: Arc<Directory>,
        rails: Vec<Rail>,
        limits: Limits,
        connect_timeout: Duration,
    ) -> Self {
        Self {
            channels: (0..directory.size()).map(|_| None).collect(),
            directory,
            rails,
            known: Vec::new(),
            unreachable: BTreeSet::new(),
            ringed: Vec::new(),
            drafting: Vec::new(),
            ready: VecDeque::new(),
            newly_failed: Vec::new(),
            unreported: VecDeque::new(),
            is_restless: false,
            has_new_timer: false,
            awaits_any: false,
            next_pinged: 0,
            next_probe: Instant::now(),
            connect_timeout,
            has_left: false,
            broken: None,
            counters: Bindings::default(),
            limits,
            landing_room: Arc::new(Shelf::for_large()),
        }
    }

    #[inline(always)]
    pub fn existing(&mut self, rank: usize) -> Option<&mut Channel> {
        self.channels.get_mut(rank)?.as_deref_mut()
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.channels.iter_mut().flatten().map(|channel| &mut **channel)
    }

    /// A rank's channel, which is made if it is new. Nothing is connected.
    #[inline(always)]
    pub fn channel(&mut self, rank: usize) -> Result<&mut Channel> {
        if self.existing(rank).is_none() {
            self.add(rank)?;
        }
        Ok(self.existing(rank).expect("it has been added"))
    }

    #[cold]
    fn add(&mut self, rank: usize) -> Result<()> {
        let size = self.channels.len();
        if rank >= size {
            return Err(Error::NoSuchRank { rank, size });
        }
        let peer = self.directory.peer(rank)?;
        let unreachable =
            |reason: &crate::comm::Unreachable| Error::Unreachable { rank, reason: reason.clone() };
        if peer.route().is_err() && self.unreachable.insert(rank) {
            self.ended(rank);
        }
        let route = peer.route().map_err(unreachable)?.clone();
        self.unreachable.remove(&rank);
        let (pool, room) = (self.rails[route.local].pool.clone(), self.landing_room.clone());
        let mut channel = Channel::new(rank, route, self.limits, pool, room);
        channel.counters = self.counters.clone();
        if let Some(failure) = &self.broken {
            channel.end(Some(failure.clone()), false);
        }
        self.channels[rank] = Some(Box::new(channel));
        self.known.push(rank);
        Ok(())
    }

    /// A rank's channel, on its way to being connected if it was closed.
    #[inline(always)]
    pub fn open(&mut self, rank: usize) -> Result<&mut Channel> {
        if !self.existing(rank).is_some_and(|channel| channel.is_live()) {
            self.connect(rank)?;
        }
        Ok(self.existing(rank).expect("it is live"))
    }

    #[cold]
    fn connect(&mut self, rank: usize) -> Result<()> {
        if self.has_left {
            return Err(Error::Left);
        }
        self.channel(rank)?.check()?;
        // The peer may have been released since its channel was made.
        self.directory.peer(rank)?;
        self.call(rank, |channel, caller| channel.connect(caller))
    }

    /// Lets a channel send datagrams and make its QPs.
    pub(super) fn call(
        &mut self,
        rank: usize,
        act: impl FnOnce(&mut Channel, &mut Caller<'_>) -> Result<(), Failure>,
    ) -> Result<()> {
        let Some(channel) = self.channels[rank].as_deref_mut() else { return Ok(()) };
        let rail = &mut self.rails[channel.route.local];
        let was_live = channel.is_live();
        let room = if was_live { Ok(()) } else { rail.make_room(self.known.len()) };
        let caller = &mut Caller { rank: self.directory.rank(), rail };
        let outcome = room.map_err(Failure::from).and_then(|()| act(channel, caller));
        if !was_live && channel.is_live() {
            (self.is_restless, self.has_new_timer) = (true, true);
        }
        self.settle(rank, outcome)
    }

    /// Acts on a channel that is live, and fails it if the act does.
    #[inline(always)]
    pub fn with<R>(
        &mut self,
        rank: usize,
        act: impl FnOnce(&mut Channel) -> Result<R, Failure>,
    ) -> Result<R> {
        let outcome = act(self.open(rank)?);
        self.settle(rank, outcome)
    }

    /// Follows any act on a channel: notes its draft and its messages, or fails it.
    #[inline(always)]
    pub fn settle<R>(&mut self, rank: usize, outcome: Result<R, Failure>) -> Result<R> {
        if let Some(Some(channel)) = self.channels.get_mut(rank) {
            if !channel.is_drafting && channel.has_draft() {
                (channel.is_drafting, self.is_restless) = (true, true);
                self.drafting.push(rank);
            }
            if !channel.is_ready && channel.inbox.has_message() {
                channel.is_ready = true;
                self.ready.push_back(rank);
            }
        }
        outcome.map_err(|cause| self.fail(rank, cause))
    }

    /// Fails a channel, unless it has failed already, and gives the error for its callers.
    #[cold]
    pub fn fail(&mut self, rank: usize, cause: Failure) -> Error {
        let Some(channel) = self.existing(rank) else { return Error::Peer { rank, cause } };
        if channel.is_released() {
            self.finish(rank);
        } else if channel.state != State::Failed {
            // One that was never connected and cannot be found may have left in good order.
            let is_news = match cause {
                Failure::Left => false,
                Failure::NoLink(_) => true,
                _ => channel.is_live(),
            };
            channel.end(Some(cause.clone()), false);
            self.ended(rank);
            self.unreported.extend(is_news.then_some(rank));
        }
        let cause =
            self.existing(rank).and_then(|channel| channel.failure.clone()).unwrap_or(cause);
        Error::Peer { rank, cause }
    }

    pub(super) fn ended(&mut self, rank: usize) {
        self.ringed.retain(|&ringed| ringed != rank);
        self.newly_failed.push(rank);
        self.is_restless = true;
    }

    /// A device has stopped, and with it everything.
    #[cold]
    pub fn break_down(&mut self, error: crate::Error) {
        if self.broken.is_none() {
            // This wakes the waiters even if there is no channel to fail.
            self.ended(self.directory.rank());
        }
        let failure = self.broken.get_or_insert(error.into()).clone();
        self.known.clone().into_iter().for_each(|rank| _ = self.fail(rank, failure.clone()));
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Takes a step towards delivering all that has been sent, and gives the outcome once it has.
    pub fn flush(&mut self, rank: usize) -> Option<Result<()>> {
        if self.existing(rank)?.is_live() && !self.with(rank, Channel::drain).unwrap_or(true) {
            return None;
        }
        Some(self.existing(rank)?.check_delivered())
    }

    /// Takes a completion from a rail's CQ.
    #[inline(always)]
    pub fn on_completion(&mut self, rail: usize, completion: Completion) -> Option<Event> {
        let (rank, path, is_receive) = match Owner::of(completion.id()) {
            Owner::Connection { rank, path, is_receive } => (rank, path, is_receive),
            Owner::Rail { is_receive } => return self.on_datagram(rail, completion, is_receive),
        };
        let channel = self.existing(rank)?;
        // One that was polled in the same batch as the end of its stream is no longer wanted.
        channel.stream.connections[path as usize]
            .qp
            .as_ref()
            .filter(|qp| qp.number() == completion.qp())?;
        let outcome = match completion.error() {
            Some(error) => Err(error.into()),
            None if is_receive => channel.on_arrival(path, completion),
            None => match channel.on_sent(path, completion) {
                Some((errand, buffer)) => return Some(Event::Accessed(rank, errand, buffer)),
                None => Ok(()),
            },
        };
        outcome.map_err(|cause| self.fail(rank, cause)).ok().map(|()| Event::Stirred(rank))
    }

    #[cold]
    fn on_datagram(
        &mut self,
        rail: usize,
        completion: Completion,
        is_receive: bool,
    ) -> Option<Event> {
        let datagram = self.rails[rail].complete(completion, is_receive);
        let greeting = Greeting::decode(&datagram.map_err(|error| self.break_down(error)).ok()??)?;
        let has_left = self.has_left;
        // One from a rank that cannot be reached cannot be answered either.
        self.channel(greeting.from).ok()?;
        let answer = |channel: &mut Channel, caller: &mut Caller<'_>| {
            channel.on_greeting(greeting, has_left, caller)
        };
        self.call(greeting.from, answer).ok().map(|()| Event::Stirred(greeting.from))
    }

    /// Whether a rank's ring holds something new.
    #[inline(always)]
    pub fn has_ring_news(&mut self, rank: usize) -> bool {
        self.existing(rank).is_some_and(|channel| channel.has_ring_news())
    }

    /// Spins on the rings alone for about as long as a reply takes, and says whose has news.
    #[inline(always)]
    pub fn watch_rings(&self) -> Option<usize> {
        let channel = |&rank: &usize| self.channels[rank].as_deref();
        if !self.ringed.iter().filter_map(channel).any(|it| it.stream.incoming.was_written) {
            return None;
        }
        for _ in 0..LOOKS / self.ringed.len() {
            for rank in &self.ringed {
                if channel(rank).is_some_and(Channel::has_ring_news) {
                    return Some(*rank);
                }
            }
        }
        None
    }

    /// The short way for a reply: what a turn and [`Self::take`] would give, or else `None`.
    #[inline(always)]
    pub fn take_written(&mut self, rank: usize) -> Option<Message> {
        let channel = self.existing(rank)?;
        let (trailer, body) = channel.lone_message()?;
        if let Err(cause) = channel.pass_lone(trailer, body.length) {
            self.fail(rank, cause);
            return None;
        }
        if channel.consume(body.length) {
            self.report_consumed(rank);
        }
        Some(Message { source: rank, body })
    }

    /// After a rank's fragments have been taken: sends what that allows or calls for.
    #[inline(always)]
    pub fn resume(&mut self, rank: usize) -> Result<(), Failure> {
        let Some(Some(channel)) = self.channels.get_mut(rank) else { return Ok(()) };
        if channel.deserves_ring() {
            std::hint::cold_path();
            let others = self.ringed.iter().filter(|&&ringed| ringed != rank).count();
            if channel.open_ring(others < MOST_RINGS)? && others == self.ringed.len() {
                self.ringed.push(rank);
            }
            self.is_restless = true;
        }
        channel.resume()?;
        if channel.stream.release.is_heard { self.wind_down(rank) } else { Ok(()) }
    }

    /// Before a sleep: asks every peer to stop writing to its ring.
    pub fn close_rings(&mut self) {
        let channels = &self.channels;
        self.ringed.retain(|&rank| channels[rank].as_ref().is_some_and(|it| it.polls_ring()));
        self.ringed.clone().into_iter().for_each(|rank| _ = self.with(rank, Channel::close_ring));
    }

    /// Whether such a request may still be waiting for credits, which could come in that ring.
    pub fn may_miss_rings(&self) -> bool {
        self.ringed.iter().filter_map(|&rank| self.channels[rank].as_deref()).any(Channel::is_stuck)
    }

    /// Ships the drafts that would not have to wait.
    #[inline(always)]
    pub fn ship_drafts(&mut self) {
        for at in (0..self.drafting.len()).rev() {
            let rank = self.drafting[at];
            let Some(channel) = self.existing(rank) else { continue };
            if !channel.has_draft() || !channel.is_backed_up() {
                channel.is_drafting = false;
                let outcome = channel.ship();
                self.drafting.swap_remove(at);
                _ = self.settle(rank, outcome);
            }
        }
    }

    /// The oldest message of a collective call from a rank.
    pub fn receive(&mut self, rank: usize, context: Context) -> Option<Result<Message>> {
        match self.existing(rank).and_then(|channel| channel.inbox.pop_collective(context)) {
            Some(body) => Some(Ok(Message { source: rank, body })),
            None => self.why_none_from(rank).map(Err),
        }
    }

    /// Whether a message from a rank, or from any, is there to take, or why none can come.
    /// Those that came before a failure are still given.
    #[inline(always)]
    pub fn expect(&mut self, from: Option<usize>) -> Option<Result<()>> {
        let has_message = |rank: &usize| {
            self.channels
                .get(*rank)
                .and_then(Option::as_ref)
                .is_some_and(|it| it.inbox.has_message())
        };
        match from {
            Some(rank) if !has_message(&rank) => self.why_none_from(rank).map(Err),
            None if !self.ready.iter().any(has_message) => self.why_none_can_come().map(Err),
            _ => Some(Ok(())),
        }
    }

    /// The oldest of the program's messages from a rank.
    #[inline(always)]
    pub fn take(&mut self, rank: usize) -> Option<Message> {
        let channel = self.existing(rank)?;
        let body = channel.inbox.pop()?;
        if channel.consume(body.length) {
            self.report_consumed(rank);
        }
        Some(Message { source: rank, body })
    }

    #[cold]
    fn report_consumed(&mut self, rank: usize) {
        _ = self.with(rank, Channel::report_consumed);
    }

    /// The next of the ranks that have a message, which take turns.
    #[inline(always)]
    pub fn next_ready(&mut self) -> Option<usize> {
        while let Some(rank) = self.ready.pop_front() {
            let channel = self.existing(rank)?;
            channel.is_ready = channel.inbox.has_message();
            if channel.is_ready {
                self.ready.push_back(rank);
                return Some(rank);
            }
        }
        None
    }
}
