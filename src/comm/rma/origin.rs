//! The origin's side of a window: a queue for each target, which the epoch may hold back.

use super::SpareFragments;
use super::registry::{WindowAccess, WindowState, Windows};
use crate::comm::transport::{
    Channel, Context, Control, Kind, Lock, Network, Notice, RmaChunk, RmaTransfer, Work,
};
use crate::comm::{Error, Failure, OpCounts, Result};
use crate::{Buffer, RemoteAddress};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// Finished fragments that may be queued for one target before further operations block.
const MAX_QUEUED: usize = 16;
/// The bytes of RDMA outstanding to one target: enough to keep it busy, and few enough for their
/// buffers to stay in the cache.
const MAX_RDMA_BYTES: usize = 384 << 10;

/// Whether the epoch lets a target's queue be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Open,
    /// The queue waits for the lock to be granted.
    Requested,
    /// The queue waits for every target of `start` to post.
    Starting,
}

/// Whether a target has permitted RDMA. Without permission its memory might be deregistered, and
/// the NAK would fail the whole connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RdmaPermit {
    #[default]
    NotRequested,
    Requested,
    Granted,
}

pub enum Queued {
    Fragment { words: Vec<u64>, writes: u32 },
    Rdma { buffer: Buffer, at: RemoteAddress, chunk: RmaChunk },
    Notice(Notice),
}

impl Queued {
    /// The puts and accumulates that the item completes.
    fn writes(&self) -> u32 {
        match self {
            Self::Fragment { writes, .. } => *writes,
            Self::Rdma { chunk, .. } => matches!(chunk, RmaChunk::Put { is_last: true }).into(),
            Self::Notice(_) => 0,
        }
    }
}

#[derive(Default)]
pub struct Outbound {
    pub gate: Gate,
    pub permit: RdmaPermit,
    queue: VecDeque<Queued>,
    pub is_stalled: bool,
    /// The count of finished fragments. A notice that reports it is queued behind them.
    fragments: u32,
    /// Whether anything has been queued since the last flush.
    is_dirty: bool,
    /// Whether there has been an operation since the target was last locked.
    pub is_used: bool,
    /// Flushes that are unanswered, and bytes of RDMA that are outstanding.
    pub flushes: u32,
    rdma_bytes: usize,
    /// The target's posts that no `start` has matched yet.
    pub posts: u32,
    /// Whether `start` has ever named the target.
    pub was_started: bool,
    pub error: Option<Error>,
    /// Whether the error discarded queued operations.
    has_lost: bool,
}

impl Outbound {
    pub fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Whether another item may be queued. A queue that waits for a lock or a post is unbounded,
    /// since the wait may end only after this rank's next call.
    pub fn has_room(&self) -> bool {
        self.queue.len() < MAX_QUEUED && (self.queue.is_empty() || self.rdma_bytes < MAX_RDMA_BYTES)
            || self.gate != Gate::Open
    }

    /// Whether the whole queue has been sent, and every flush has been answered.
    pub fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.flushes == 0 && !self.has_lost
    }

    /// As [`Self::is_settled`], and any lock that was requested is held.
    pub fn is_flushed(&self) -> bool {
        self.is_settled() && self.gate != Gate::Requested
    }

    /// Whether the head of the queue may leave.
    fn may_send(&self, to: &Channel) -> bool {
        match self.queue.front() {
            // A notice could overtake the RDMA that it must follow.
            Some(Queued::Notice(_)) => self.rdma_bytes == 0,
            Some(Queued::Rdma { .. }) if self.permit != RdmaPermit::Granted => false,
            Some(Queued::Rdma { .. }) if self.rdma_bytes >= MAX_RDMA_BYTES => false,
            front => front.is_some() && to.has_backlog_room(),
        }
    }

    fn send(
        &mut self,
        window: Context,
        free: &mut SpareFragments,
        to: &mut Channel,
    ) -> Result<(), Failure> {
        while self.gate == Gate::Open && self.may_send(to) {
            let item = self.queue.pop_front().expect("it may be sent");
            let counts = to.counters.wanted(OpCounts::of_writes(item.writes()));
            match item {
                Queued::Fragment { words, .. } => {
                    to.append_data(Kind::OPERATIONS, window, [words.as_bytes(), &[]], counts)?;
                    // Free the memory of a queue that grew past the limit while the epoch held it
                    // back.
                    if self.queue.len() <= MAX_QUEUED {
                        free.push(words);
                    }
                }
                Queued::Rdma { buffer, at, chunk } => {
                    self.rdma_bytes += buffer.len();

                    let rma = RmaTransfer { window, chunk };
                    to.queue_on_max(Work::Access { buffer, at, rma, counts })?;
                }
                Queued::Notice(notice) => to.send_control(window, Control::Window(notice))?,
            }
        }
        Ok(())
    }
}

impl WindowState {
    /// Takes a target's active fragment, unless it is empty.
    fn close_fragment(&mut self, target: usize) -> Option<Queued> {
        self.staged.retain(|&staged| staged != target);
        let (words, writes) = self.staging.close(target, &mut self.free)?;
        self.outbound[target].fragments = self.outbound[target].fragments.wrapping_add(1);
        Some(Queued::Fragment { words, writes })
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
}

impl WindowAccess<'_> {
    /// Finishes a target's active fragment, and queues it behind the others.
    pub fn seal(&mut self, target: usize) {
        if let Some(fragment) = self.state.close_fragment(target) {
            self.push(target, fragment);
        }
    }

    /// Starts a new active fragment for a target, sized for operations of this many words.
    pub fn renew(&mut self, target: usize, words: usize) {
        self.seal(target);
        self.state.staging.open(target, words, &mut self.state.free);
        self.state.staged.push(target);
        (self.state.is_used, self.state.outbound[target].is_used) = (true, true);
    }

    pub fn push(&mut self, target: usize, item: Queued) {
        let outbound = &mut self.state.outbound[target];
        outbound.is_dirty = !matches!(item, Queued::Notice(_));
        self.state.is_used |= outbound.is_dirty;
        outbound.is_used |= outbound.is_dirty;
        if matches!(item, Queued::Rdma { .. }) && outbound.permit == RdmaPermit::NotRequested {
            outbound.permit = RdmaPermit::Requested;
            _ = self.network.notify(target, self.state.context, Notice::RdmaRequest);
        }
        outbound.queue.push_back(item);
        self.post_backlog(target);
    }

    /// Requests a target's lock, and holds its queue back until the grant.
    pub fn request_lock(&mut self, target: usize, lock: Lock) -> Result<()> {
        let outbound = &mut self.state.outbound[target];
        outbound.is_used = false;
        outbound.check()?;
        outbound.gate = Gate::Requested;
        outbound.error = self.network.notify(target, self.state.context, Notice::Lock(lock)).err();
        outbound.check()
    }

    /// Sends as much of a target's queue as the epoch and the channel allow.
    pub fn post_backlog(&mut self, target: usize) {
        let (outbound, free) = (&mut self.state.outbound[target], &mut self.state.free);
        let sent = outbound.check();
        let sent = sent.and_then(|()| {
            self.network.with(target, |to| outbound.send(self.state.context, free, to))
        });
        if let Err(error) = sent {
            self.fail(target, error);
        } else if !outbound.queue.is_empty() && !std::mem::replace(&mut outbound.is_stalled, true) {
            self.state.stalled.push(target);
        }
    }

    /// Queues a flush or an unlock behind the active fragment. A flush with nothing before it is
    /// skipped.
    pub fn flush(&mut self, target: usize, unlock: bool) {
        self.seal(target);
        let outbound = &mut self.state.outbound[target];
        if outbound.is_dirty || unlock {
            outbound.flushes += 1;
            let notice = Notice::Flush { fragments: outbound.fragments, unlock };
            self.push(target, Queued::Notice(notice));
        }
    }

    /// Queues the end of an epoch that `start` began.
    pub fn complete(&mut self, target: usize) {
        self.seal(target);
        let notice = Notice::Complete { fragments: self.state.outbound[target].fragments };
        self.push(target, Queued::Notice(notice));
    }

    /// Fails every pending and future operation on a target.
    #[cold]
    pub fn fail(&mut self, target: usize, error: Error) {
        let staged = self.state.close_fragment(target);
        let outbound = &mut self.state.outbound[target];
        outbound.has_lost |= staged.is_some() || !outbound.queue.is_empty();
        let writes = outbound.queue.drain(..).chain(staged).map(|item| item.writes()).sum();
        let error = outbound.error.get_or_insert(error);
        if let Some(to) = self.network.existing(target) {
            to.counters.fail(OpCounts::of_writes(writes), error);
            self.fetches.fail(self.state.context, to, error);
        }
        self.state.check_posts();
    }
}

impl Windows {
    /// Whether any operation is still unsent, or has RDMA outstanding.
    pub fn hold_operations(&self) -> bool {
        let has_rdma = |outbound: &Outbound| outbound.rdma_bytes != 0 && outbound.error.is_none();
        self.open.values().any(|state| {
            !state.staged.is_empty()
                || !state.stalled.is_empty()
                || state.outbound.iter().any(has_rdma)
        })
    }

    /// Handles the completion of one chunk of a large get or put. RDMA gives the target no
    /// completion, so a notice tells it of each whole operation.
    pub fn on_rma_done(
        &mut self,
        target: usize,
        RmaTransfer { window, chunk }: RmaTransfer,
        buffer: Buffer,
        network: &mut Network,
    ) {
        let Some(channel) = network.existing(target) else { return };
        let notice = match chunk {
            RmaChunk::Get { fetch, offset } => {
                self.fetches.on_read(fetch, offset, &buffer, channel).then_some(Notice::Read)
            }
            RmaChunk::Put { is_last } => is_last.then_some(Notice::Wrote),
        };
        if let Some(state) = self.open.get_mut(&window) {
            state.outbound[target].rdma_bytes -= buffer.len();
        }
        channel.pool.give(buffer);
        _ = match notice {
            // In verbs, a WRITE's completion does not say that the target can see the bytes. A
            // later receive on the same QP does, and every later record waits for this one.
            Some(Notice::Wrote) if !channel.stream.handshake.peer_orders_writes => {
                let wrote = Control::Window(Notice::Wrote);
                network.with(target, |to| to.send_after_rdma(window, wrote, OpCounts::NONE))
            }
            Some(notice) => network.notify(target, window, notice),
            None => Ok(()),
        };
    }
}
