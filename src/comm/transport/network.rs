//! The channels to all peers, and the devices that they use.

use super::{Channel, LocalDevice, State};
use crate::comm::peers::Directory;
use crate::comm::{CounterBindings, Error, Failure, FreeList, Limits, Result};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

pub struct Network {
    pub directory: Arc<Directory>,
    pub(super) channels: Vec<Option<Box<Channel>>>,
    pub devices: Vec<LocalDevice>,
    /// The ranks that have a channel.
    pub(super) known: Vec<usize>,
    pub(super) unreachable: BTreeSet<usize>,
    /// The ranks whose ring is polled, those with an open fragment, and those with a message ready.
    pub ring_ranks: Vec<usize>,
    coalescing: Vec<usize>,
    pub(super) ready: VecDeque<usize>,
    /// Ranks whose failure is yet to be reported: to the windows, and to a receive from any rank.
    pub newly_failed: Vec<usize>,
    pub(super) unreported: VecDeque<usize>,
    /// Whether work is pending that needs a later progress pass or a timer.
    pub needs_progress: bool,
    pub has_new_timer: bool,
    /// Whether a thread has waited for a message from any rank since the last probe.
    pub(super) awaits_any: bool,
    pub(super) next_pinged: usize,
    pub(super) next_probe: Instant,
    pub has_left: bool,
    /// The failure of a device, which fails every channel.
    broken: Option<Failure>,
    pub counters: CounterBindings,
    pub limits: Limits,
    large_buffers: Arc<FreeList<Vec<u8>>>,
}

impl Network {
    pub fn new(directory: Arc<Directory>, devices: Vec<LocalDevice>, limits: Limits) -> Self {
        Self {
            channels: (0..directory.size()).map(|_| None).collect(),
            directory,
            devices,
            known: Vec::new(),
            unreachable: BTreeSet::new(),
            ring_ranks: Vec::new(),
            coalescing: Vec::new(),
            ready: VecDeque::new(),
            newly_failed: Vec::new(),
            unreported: VecDeque::new(),
            needs_progress: false,
            has_new_timer: false,
            awaits_any: false,
            next_pinged: 0,
            next_probe: Instant::now(),
            has_left: false,
            broken: None,
            counters: CounterBindings::default(),
            limits,
            large_buffers: Arc::new(FreeList::for_large()),
        }
    }

    #[inline]
    pub fn existing(&mut self, rank: usize) -> Option<&mut Channel> {
        self.channels.get_mut(rank)?.as_deref_mut()
    }

    pub(super) fn get(&self, rank: usize) -> Option<&Channel> {
        self.channels.get(rank)?.as_deref()
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.channels.iter_mut().flatten().map(|channel| &mut **channel)
    }

    /// A rank's channel, created on first use. This does not connect it.
    pub fn channel(&mut self, rank: usize) -> Result<&mut Channel> {
        if self.existing(rank).is_none() {
            self.add(rank)?;
        }
        Ok(self.existing(rank).expect("it has been added"))
    }

    #[cold]
    fn add(&mut self, rank: usize) -> Result<()> {
        self.directory.check_rank(rank)?;
        let peer = self.directory.peer(rank)?;

        if peer.route().is_err() && self.unreachable.insert(rank) {
            self.ended(rank);
        }
        let route = peer.route().map_err(|why| Error::Unreachable { rank, reason: why.clone() })?;
        self.unreachable.remove(&rank);
        let pool = self.devices[route.local].pool.clone();
        let mut channel =
            Channel::new(rank, route.clone(), self.limits, pool, self.large_buffers.clone());
        channel.counters = self.counters.clone();
        if let Some(failure) = &self.broken {
            channel.end(Some(failure.clone()), false);
        }
        self.channels[rank] = Some(Box::new(channel));
        self.known.push(rank);
        Ok(())
    }

    /// A rank's channel. If it is closed, this starts to connect it.
    #[inline]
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
        self.call(rank, Channel::connect)
    }

    /// Runs a connection management step on a channel, and fails the channel if the step fails.
    pub(super) fn call(
        &mut self,
        rank: usize,
        act: impl FnOnce(&mut Channel, &mut LocalDevice) -> Result<(), Failure>,
    ) -> Result<()> {
        let Some(channel) = self.channels[rank].as_deref_mut() else { return Ok(()) };
        let device = &mut self.devices[channel.route.local];
        let was_live = channel.is_live();
        let room = if was_live { Ok(()) } else { device.make_room(self.known.len()) };
        let outcome = room.map_err(Failure::from).and_then(|()| act(channel, device));
        if !was_live && channel.is_live() {
            (self.needs_progress, self.has_new_timer) = (true, true);
        }
        self.track(rank, outcome)
    }

    /// Runs `act` on a rank's channel, connecting it if need be, and fails the channel if `act`
    /// fails.
    #[inline]
    pub fn with<R>(
        &mut self,
        rank: usize,
        act: impl FnOnce(&mut Channel) -> Result<R, Failure>,
    ) -> Result<R> {
        let outcome = act(self.open(rank)?);
        self.track(rank, outcome)
    }

    /// Must follow every operation on a channel. Lists the channel if it has an open fragment or a
    /// message, and fails it if `outcome` is an error.
    #[inline(always)]
    pub fn track<R>(&mut self, rank: usize, outcome: Result<R, Failure>) -> Result<R> {
        if let Some(Some(channel)) = self.channels.get_mut(rank) {
            if !channel.is_coalescing && channel.has_open_fragment() {
                (channel.is_coalescing, self.needs_progress) = (true, true);
                self.coalescing.push(rank);
            }
            if !channel.is_ready && channel.inbox.has_message() {
                channel.is_ready = true;
                self.ready.push_back(rank);
            }
        }
        outcome.map_err(|cause| self.fail(rank, cause))
    }

    /// Fails a channel, unless it has failed already. Returns the error to give to its users.
    #[cold]
    pub fn fail(&mut self, rank: usize, cause: Failure) -> Error {
        let Some(channel) = self.existing(rank) else { return Error::Peer { rank, cause } };
        if channel.is_released() {
            self.finish(rank);
        } else if channel.state != State::Failed {
            // A rank that was never connected and cannot be found may simply have left the job.
            let is_reportable = match cause {
                Failure::Left => false,
                Failure::NoLink(_) => true,
                _ => channel.is_live(),
            };
            channel.end(Some(cause.clone()), false);
            self.ended(rank);
            self.unreported.extend(is_reportable.then_some(rank));
        }
        let cause =
            self.existing(rank).and_then(|channel| channel.failure.clone()).unwrap_or(cause);
        Error::Peer { rank, cause }
    }

    pub(super) fn ended(&mut self, rank: usize) {
        self.ring_ranks.retain(|&ring_ranks| ring_ranks != rank);
        self.newly_failed.push(rank);
        self.needs_progress = true;
    }

    /// Fails every channel, because a device has failed.
    #[cold]
    pub fn fail_all(&mut self, error: crate::Error) {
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

    /// Advances the delivery of all that was sent to a rank. Returns the outcome once that is over.
    pub fn flush(&mut self, rank: usize) -> Option<Result<()>> {
        if self.existing(rank)?.is_live() && !self.with(rank, Channel::drain).unwrap_or(true) {
            return None;
        }
        Some(self.existing(rank)?.check_delivered())
    }

    /// Sends every open fragment, except where it would only join a backlog.
    #[inline(always)]
    pub fn close_fragments(&mut self) {
        for at in (0..self.coalescing.len()).rev() {
            let rank = self.coalescing[at];
            let Some(channel) = self.existing(rank) else { continue };
            if !channel.has_open_fragment() || !channel.is_backed_up() {
                channel.is_coalescing = false;
                let outcome = channel.close_fragment();
                self.coalescing.swap_remove(at);
                _ = self.track(rank, outcome);
            }
        }
    }
}
