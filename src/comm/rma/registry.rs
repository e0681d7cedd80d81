//! The engine's table of open windows.

use super::fetches::Fetches;
use super::locks::Locks;
use super::operation::Apply;
use super::origin::Outbound;
use super::target::Inbound;
use super::{Element, SpareFragments, Staging, apply};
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

    /// Whether there has been an operation since the last fence.
    pub is_used: bool,
}

impl WindowState {
    /// A window of `T`.
    pub fn new<T: Element>(
        id: Context,
        memory: Arc<Region>,
        ranks: usize,
        staging: Staging,
    ) -> Self {
        Self {
            context: id,
            memory,
            apply: apply::<T>,
            staging: Arc::new(staging),
            free: Vec::new(),
            outbound: (0..ranks).map(|_| Outbound::default()).collect(),
            inbound: vec![Inbound::default(); ranks],
            locks: Locks::default(),
            staged: Vec::new(),
            stalled: Vec::new(),
            starting: Vec::new(),
            is_used: false,
        }
    }
}

/// One window's state, borrowed with the rest of the engine that its operations use.
pub struct WindowAccess<'a> {
    pub state: &'a mut WindowState,
    pub fetches: &'a mut Fetches,
    pub network: &'a mut Network,
}

#[derive(Default)]
pub struct Windows {
    pub open: BTreeMap<Context, WindowState>,
    /// A dropped window's memory, which stays registered for each rank that may have RDMA outstanding.
    pub(super) retained: BTreeMap<(Context, usize), Arc<Region>>,
    pub fetches: Fetches,
    /// How many windows have ever been opened. It is the same on every rank.
    pub opened: u32,
    /// Whether a peer has used a window since the progress thread last looked.
    pub has_served: bool,
}

impl Network {
    /// Sends a notice, at the latest at the end of this progress pass. A failure also fails the
    /// channel, so its waiters see it.
    pub fn notify(&mut self, rank: usize, window: Context, notice: Notice) -> Result<()> {
        self.with(rank, |to| to.send_control(window, Control::Window(notice)))
    }
}

impl Windows {
    fn for_each(&mut self, network: &mut Network, mut act: impl FnMut(WindowAccess<'_>)) {
        for state in self.open.values_mut() {
            act(WindowAccess { state, fetches: &mut self.fetches, network });
        }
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
                _ = network.notify(rank, context, Notice::Fault(WindowFault::Dropped));
                if state.inbound[rank].may_use_rdma
                    && network.notify(rank, context, Notice::RdmaRevoke).is_ok()
                {
                    self.retained.insert((context, rank), state.memory.clone());
                }
            }
        }
    }

    /// Why a rank can no longer use a window, if `context` is a window's.
    pub fn fault(&self, context: Context, rank: usize) -> Option<Error> {
        self.open.get(&context)?.outbound[rank].error.clone()
    }

    /// Whether a queue or a lock request is waiting for a peer, which must then be probed.
    pub fn is_waiting(&self) -> bool {
        self.open.values().any(|state| !state.stalled.is_empty() || state.locks.has_waiters())
    }

    /// Retries the stalled queues, after a progress pass that may have made room or opened an
    /// epoch.
    pub fn resume(&mut self, network: &mut Network) {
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
        self.retained.retain(|&(_, origin), _| origin != rank);
        let failure = network.existing(rank).and_then(|channel| channel.check().err());
        let Some(error) = failure.or(network.has_left.then_some(Error::Left)) else { return };
        self.for_each(network, |mut window| {
            window.fail(rank, error.clone());
            window.state.locks.forget(rank);
            window.state.grant(window.network);
        });
    }
}
