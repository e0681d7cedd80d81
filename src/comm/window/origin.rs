//! What this rank sends to a window's targets: a queue for each, and the epoch that holds it.

use super::FreeList;
use super::fetches::Fetches;
use super::notice::{Claim, Notice};
use super::registry::{Open, Windows, tell};
use crate::Buffer;
use crate::comm::tally::Tally;
use crate::comm::transport::wire::{Control, Kind};
use crate::comm::transport::{Channel, Context, Network, Reading, Work};
use crate::comm::{Error, Failure, Result};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// Finished fragments that may wait for one target before its writers do.
const MOST_QUEUED: usize = 16;

/// Whether the epoch lets a target's queue go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Open,
    /// `lock_all` has yet to ask for this lock, and will not unless it is needed.
    Unasked,
    /// Not until the lock is granted.
    Asked,
    /// Not until all posts have come.
    Starting,
}

pub enum Queued {
    Fragment {
        words: Vec<u64>,
        writes: u32,
    },
    Rdma(Work),
    /// The end of a put that went by RDMA WRITE.
    Wrote,
    Notice(Notice),
}

#[derive(Default)]
pub struct Outbound {
    pub gate: Gate,
    queue: VecDeque<Queued>,
    pub is_stalled: bool,
    /// Fragments that have been finished. A notice that reports this is queued behind them.
    fragments: u32,
    /// Whether anything has been queued since the last flush.
    is_dirty: bool,
    /// Flushes that have not been answered, and READs that have not finished.
    pub flushes: u32,
    reads: u32,
    /// Posts that no `start` has used.
    pub posts: u32,
    pub error: Option<Error>,
    /// Whether that came with something still queued.
    has_lost: bool,
}

impl Outbound {
    pub fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn has_room(&self) -> bool {
        self.queue.len() < MOST_QUEUED
    }

    /// Whether the queue has left, and every flush has been answered.
    pub fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.flushes == 0 && !self.has_lost
    }

    /// Whether the head of the queue may leave.
    fn may_send(&self, to: &Channel) -> bool {
        match self.queue.front() {
            // Once the epoch has ended, the target may change what a READ has yet to see.
            Some(Queued::Notice(_)) => self.reads == 0,
            front => front.is_some() && to.has_backlog_room(),
        }
    }

    fn send(
        &mut self,
        window: Context,
        free: &mut FreeList,
        to: &mut Channel,
    ) -> Result<(), Failure> {
        while self.gate == Gate::Open && self.may_send(to) {
            match self.queue.pop_front().expect("it may be sent") {
                Queued::Fragment { words, writes } => {
                    let tally = to.counters.wanted(Tally::of_writes(writes));
                    to.append_data(Kind::OPERATIONS, window, [words.as_bytes(), &[]], tally)?;
                    free.give(words);
                }
                Queued::Rdma(work) => {
                    self.reads += u32::from(matches!(work, Work::Read { .. }));
                    to.queue_on_max(work)?;
                }
                Queued::Wrote => {
                    let tally = to.counters.wanted(Tally::of_writes(1));
                    to.tell_after_writes(window, Control::Window(Notice::Wrote), tally)?;
                }
                Queued::Notice(notice) => to.tell(window, Control::Window(notice))?,
            }
        }
        Ok(())
    }
}

impl Open {
    /// Finishes a target's active fragment, and queues it behind the others.
    pub fn seal(&mut self, target: usize, fetches: &mut Fetches, network: &mut Network) {
        self.staged.retain(|&staged| staged != target);
        let mut words = Vec::new();
        let writes = self.staging.close(target, &mut self.free, &mut words);
        if words.is_empty() {
            return;
        }
        let fragments = &mut self.outbound[target].fragments;
        *fragments = fragments.wrapping_add(1);
        self.push(target, Queued::Fragment { words, writes }, fetches, network);
    }

    /// Gives a target a new active fragment.
    pub fn renew(&mut self, target: usize, fetches: &mut Fetches, network: &mut Network) {
        self.seal(target, fetches, network);
        self.staging.open(target, &mut self.free);
        self.staged.push(target);
        self.is_used = true;
        // The lock can be on its way while the fragment fills.
        self.ask(target, network);
    }

    pub fn push(
        &mut self,
        target: usize,
        item: Queued,
        fetches: &mut Fetches,
        network: &mut Network,
    ) {
        let outbound = &mut self.outbound[target];
        outbound.is_dirty = !matches!(item, Queued::Notice(_));
        self.is_used |= outbound.is_dirty;
        outbound.queue.push_back(item);
        self.pump(target, fetches, network);
    }

    /// Asks for the lock that `lock_all` has put off.
    pub fn ask(&mut self, target: usize, network: &mut Network) {
        if self.outbound[target].gate == Gate::Unasked {
            self.claim(target, Claim::Everywhere, network);
        }
    }

    pub fn claim(&mut self, target: usize, claim: Claim, network: &mut Network) {
        let outbound = &mut self.outbound[target];
        outbound.gate = Gate::Asked;
        if let Err(error) = tell(network, target, self.context, Notice::Lock(claim)) {
            outbound.error.get_or_insert(error);
        }
    }

    /// Sends as much of a target's queue as its epoch and its endpoint take.
    pub fn pump(&mut self, target: usize, fetches: &mut Fetches, network: &mut Network) {
        self.ask(target, network);
        let (outbound, free) = (&mut self.outbound[target], &mut self.free);
        let sent = outbound.check();
        let sent =
            sent.and_then(|()| network.with(target, |to| outbound.send(self.context, free, to)));
        if let Err(error) = sent {
            self.fail(target, error, fetches, network);
        } else if !outbound.queue.is_empty() && !std::mem::replace(&mut outbound.is_stalled, true) {
            self.stalled.push(target);
        }
    }

    /// Queues a flush or an unlock behind the active fragment, if the target has to hear of it.
    pub fn flush(
        &mut self,
        target: usize,
        unlock: bool,
        fetches: &mut Fetches,
        network: &mut Network,
    ) {
        self.seal(target, fetches, network);
        let outbound = &mut self.outbound[target];
        if outbound.is_dirty || unlock && outbound.gate != Gate::Unasked {
            outbound.flushes += 1;
            let notice = Notice::Flush { fragments: outbound.fragments, unlock };
            self.push(target, Queued::Notice(notice), fetches, network);
        }
    }

    /// Queues the end of an epoch that `start` began.
    pub fn complete(&mut self, target: usize, fetches: &mut Fetches, network: &mut Network) {
        self.seal(target, fetches, network);
        let notice = Notice::Complete { fragments: self.outbound[target].fragments };
        self.push(target, Queued::Notice(notice), fetches, network);
    }

    /// Opens the gates of `start`, if every target has posted or never will.
    pub fn check_posts(&mut self) {
        let has_posted = |outbound: &Outbound| outbound.posts != 0 || outbound.error.is_some();
        if self.starting.iter().all(|&target| has_posted(&self.outbound[target])) {
            for target in self.starting.drain(..) {
                let outbound = &mut self.outbound[target];
                (outbound.gate, outbound.posts) = (Gate::Open, outbound.posts.saturating_sub(1));
            }
        }
    }

    /// Fails all that is pending for a target, and all that comes later.
    #[cold]
    pub fn fail(
        &mut self,
        target: usize,
        error: Error,
        fetches: &mut Fetches,
        network: &mut Network,
    ) {
        self.staged.retain(|&staged| staged != target);
        let outbound = &mut self.outbound[target];
        let mut staged = Vec::new();
        let mut writes = self.staging.close(target, &mut self.free, &mut staged);
        outbound.has_lost |= !staged.is_empty() || !outbound.queue.is_empty();
        for item in outbound.queue.drain(..) {
            writes += match item {
                Queued::Fragment { writes, .. } => writes,
                other => matches!(other, Queued::Wrote).into(),
            };
        }
        let error = outbound.error.get_or_insert(error);
        if let Some(to) = network.existing(target) {
            to.counters.fail(Tally::of_writes(writes), error);
            fetches.fail(self.context, to, error);
        }
        self.check_posts();
    }
}

impl Windows {
    /// Whether some operation has yet to leave.
    pub fn hold_operations(&self) -> bool {
        self.open.values().any(|open| !open.staged.is_empty() || !open.stalled.is_empty())
    }

    /// Takes a piece of a large get.
    pub fn on_read(
        &mut self,
        target: usize,
        reading: Reading,
        buffer: Buffer,
        network: &mut Network,
    ) {
        let Some(from) = network.existing(target) else { return };
        let is_whole = self.fetches.on_read(reading.fetch, reading.offset, &buffer, from);
        from.pool.give(buffer);
        if let Some(open) = self.open.get_mut(&reading.window) {
            open.outbound[target].reads -= 1;
        }
        if is_whole {
            _ = tell(network, target, reading.window, Notice::Read);
        }
    }
}
