//! The engine's table of open windows.

use super::fetches::Fetches;
use super::locks::Locks;
use super::operation::Apply;
use super::origin::Outbound;
use super::target::Inbound;
use super::{SpareFragments, Staging};
use crate::Region;
use crate::comm::transport::{Context, Control, Network, Notice};
use crate::comm::{Error, Result, WindowFault};
use std::collections::BTreeMap;
use std::sync::Arc;

/// One window: this rank's memory, and its state as origin and as target for each rank.
pub struct WindowState {
    pub context: Context,
    pub memory: Arc<Region>,
    pub apply: Apply,
    pub staging: Arc<Staging>,
    pub free: SpareFragments,
    pub outbound: Vec<Outbound>,
    pub inbound: Vec<Inbound>,
    pub locks: Locks,
    /// The targets that may have an active fragment, and those whose queue is not empty.
    pub staged: Vec<usize>,
    pub stalled: Vec<usize>,
    /// The targets of `start`, until all of them have posted.
    pub starting: Vec<usize>,
    /// For each rank, whether it has been a target of `start`.
    pub was_started: Vec<bool>,
    /// Whether there has been an operation since the last fence.
    pub is_used: bool,
}

/// One window's state, borrowed with the rest of the engine that its operations use.
pub struct WindowAccess<'a> {
    pub state: &'a mut WindowState,
    pub fetches: &'a mut Fetches,
    pub network: &'a mut Network,
}

/// A dropped window's memory, which stays registered while a rank may have RDMA outstanding.
pub struct RetainedMemory {
    pub window: Context,
    pub rank: usize,
    _memory: Arc<Region>,
}

#[derive(Default)]
pub struct Windows {
    pub(super) open: BTreeMap<Context, WindowState>,
    pub(super) kept: Vec<RetainedMemory>,
    pub fetches: Fetches,
    /// How many windows have ever been opened. It is the same on every rank.
    pub opened: u32,
    pub(super) has_served: bool,
}

/// Sends a notice, at the latest at the end of this progress pass. A failure also fails the
/// channel, so its waiters see it.
pub fn send_notice(
    network: &mut Network,
    rank: usize,
    window: Context,
    notice: Notice,
) -> Result<()> {
    network.with(rank, |to| to.send_control(window, Control::Window(notice)))
}

impl Windows {
    #[inline]
    pub fn access<'a>(
        &'a mut self,
        id: Context,
        network: &'a mut Network,
    ) -> Option<WindowAccess<'a>> {
        Some(WindowAccess { state: self.open.get_mut(&id)?, fetches: &mut self.fetches, network })
    }

    fn for_each(&mut self, network: &mut Network, mut act: impl FnMut(WindowAccess<'_>)) {
        for state in self.open.values_mut() {
            act(WindowAccess { state, fetches: &mut self.fetches, network });
        }
    }

    pub fn add(
        &mut self,
        context: Context,
        memory: Arc<Region>,
        apply: Apply,
        ranks: usize,
        words: usize,
    ) -> Arc<Staging> {
        let (staging, free) = Staging::new(ranks, words);
        let state = WindowState {
            context,
            memory,
            apply,
            staging: Arc::new(staging),
            free,
            outbound: (0..ranks).map(|_| Outbound::default()).collect(),
            inbound: vec![Inbound::default(); ranks],
            locks: Locks::default(),
            staged: Vec::new(),
            stalled: Vec::new(),
            starting: Vec::new(),
            was_started: vec![false; ranks],
            is_used: false,
        };
        self.open.entry(context).insert_entry(state).get().staging.clone()
    }

    /// Closes a window. Unless every rank has finished with it, the connected ranks are told, since
    /// they may be waiting for a lock, a post or a `complete`.
    pub fn remove(&mut self, context: Context, is_finished: bool, network: &mut Network) {
        let Some(mut state) = self.open.remove(&context).filter(|_| !is_finished) else { return };
        let dropped = Error::Window { rank: network.directory.rank(), fault: WindowFault::Dropped };
        self.fetches.orphan(context);
        for rank in network.each().map(|to| to.rank).collect::<Vec<_>>() {
            let fetches = &mut self.fetches;
            WindowAccess { state: &mut state, fetches, network }.fail(rank, dropped.clone());
            if network.existing(rank).is_some_and(|to| to.is_live() && !to.stream.is_closing) {
                _ = send_notice(network, rank, context, Notice::Fault(WindowFault::Dropped));
                if state.inbound[rank].may_use_rdma
                    && send_notice(network, rank, context, Notice::RdmaRevoke).is_ok()
                {
                    self.kept.push(RetainedMemory {
                        window: context,
                        rank,
                        _memory: state.memory.clone(),
                    });
                }
            }
        }
    }

    /// Why a rank can no longer use a window, if `context` is a window's.
    pub fn fault(&self, context: Context, rank: usize) -> Option<Error> {
        self.open.get(&context)?.outbound[rank].error.clone()
    }

    pub fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether a queue or a lock request is waiting for a peer, which must then be probed.
    pub fn is_waiting(&self) -> bool {
        self.open
            .values()
            .any(|state| !state.stalled.is_empty() || state.locks.waiters().next().is_some())
    }

    /// Whether a peer has used a window since this was last called.
    pub fn take_served(&mut self) -> bool {
        std::mem::take(&mut self.has_served)
    }

    /// Retries the stalled queues, after a progress pass that may have made room or opened an
    /// epoch.
    #[inline]
    pub fn resume(&mut self, network: &mut Network) {
        if self.open.is_empty() {
            return;
        }
        for state in self.open.values_mut().filter(|state| !state.stalled.is_empty()) {
            for target in std::mem::take(&mut state.stalled) {
                state.outbound[target].is_stalled = false;
                WindowAccess { state, fetches: &mut self.fetches, network }.post_backlog(target);
            }
        }
    }

    /// Finishes every active fragment.
    pub fn seal_all(&mut self, network: &mut Network) {
        self.for_each(network, |mut window| {
            while let Some(&target) = window.state.staged.last() {
                window.seal(target);
            }
        });
    }

    /// Fails a rank's operations and locks in every window, if its stream has ended in failure.
    pub fn on_failure(&mut self, rank: usize, network: &mut Network) {
        self.kept.retain(|kept| kept.rank != rank);
        let failure = network.existing(rank).and_then(|channel| channel.check().err());
        let Some(error) = failure.or(network.has_left.then_some(Error::Left)) else { return };
        self.for_each(network, |mut window| {
            window.fail(rank, error.clone());
            window.state.locks.forget(rank);
            window.state.grant(window.network);
        });
    }
}
