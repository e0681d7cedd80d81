//! The target's side of a window, and the handling of notices at both ends.

use super::origin::{Gate, RdmaPermit};
use super::registry::{WindowAccess, WindowState, Windows};
use crate::comm::transport::{Channel, Context, Control, Kind, Network, Notice, Work};
use crate::comm::{Error, Failure, Kinds, OpCounts, WindowFault};

/// The target's state for one origin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inbound {
    fragments: u32,
    /// The origin's `complete` calls that no `wait` has matched yet.
    pub completions: u32,
    /// Whether the origin has been sent `RdmaGrant`.
    pub may_use_rdma: bool,
}

const DROPPED: Notice = Notice::Fault(WindowFault::Dropped);

/// Answers `RdmaRevoke`. The answer arrives after this rank's outstanding RDMA, so the target can
/// then deregister the memory.
fn confirm_revoke(network: &mut Network, rank: usize, window: Context) {
    _ = network.with(rank, |to| {
        to.queue_on_max(Work::Fence)?;
        to.send_after_rdma(window, Control::Window(Notice::RdmaStopped), OpCounts::NONE)
    });
}

impl WindowState {
    /// Answers each rank whose wait for the lock is over.
    pub fn grant(&mut self, network: &mut Network) {
        while let Some(rank) = self.locks.admit() {
            let fault = self.locks.poisoned_by.map(WindowFault::HolderFailed);
            _ = network.notify(rank, self.context, fault.map_or(Notice::Granted, Notice::Fault));
        }
    }
}

impl Windows {
    /// Applies a fragment of operations.
    pub fn on_operations(
        &mut self,
        window: Context,
        operations: &[u8],
        from: &mut Channel,
    ) -> Result<(), Failure> {
        let Some(state) = self.open.get_mut(&window) else {
            return from.send_control(window, Control::Window(DROPPED));
        };
        self.has_served = true;
        let fragments = &mut state.inbound[from.rank].fragments;
        *fragments = fragments.wrapping_add(1);
        let max_fetched = from.limits.largest_coalesced();
        let mut reply = |tag: [u8; 8], bytes: &[u8]| {
            from.append_data(Kind::REPLY, window, [&tag, bytes], OpCounts::NONE)
        };
        let served = (state.apply)(&state.memory, operations, max_fetched, &mut reply)?;
        from.counters.count(Kinds::REMOTE_WRITE, served.writes);
        from.counters.count(Kinds::REMOTE_READ, served.reads);
        Ok(())
    }

    /// Acts on a notice, from an origin or from a target.
    pub fn on_notice(
        &mut self,
        rank: usize,
        window: Context,
        notice: Notice,
        network: &mut Network,
    ) -> Result<(), Failure> {
        let Some(state) = self.open.get_mut(&window) else {
            match notice {
                Notice::Lock(_)
                | Notice::Flush { .. }
                | Notice::Start
                | Notice::Post
                | Notice::RdmaRequest => _ = network.notify(rank, window, DROPPED),
                Notice::RdmaRevoke => confirm_revoke(network, rank, window),
                Notice::RdmaStopped => _ = self.retained.remove(&(window, rank)),
                _ => {}
            }
            return Ok(());
        };
        self.has_served = true;
        let (inbound, outbound) = (&mut state.inbound[rank], &mut state.outbound[rank]);
        let mut count =
            |kind| network.existing(rank).inspect(|from| from.counters.count(kind, 1)).is_some();
        let is_in_order = match notice {
            Notice::Lock(claim) => state.locks.ask(rank, claim),
            Notice::Flush { fragments, unlock } => {
                _ = network.notify(rank, window, Notice::Done);
                fragments == inbound.fragments && (!unlock || state.locks.release(rank))
            }
            Notice::Complete { fragments } => {
                inbound.completions = inbound.completions.saturating_add(1);
                fragments == inbound.fragments
            }
            Notice::Wrote => count(Kinds::REMOTE_WRITE),
            Notice::Read => count(Kinds::REMOTE_READ),
            Notice::Granted => std::mem::take(&mut outbound.gate) == Gate::Requested,
            Notice::Done => {
                outbound.flushes.checked_sub(1).map(|left| outbound.flushes = left).is_some()
            }
            Notice::RdmaRequest => {
                _ = network.notify(rank, window, Notice::RdmaGrant);
                !std::mem::replace(&mut inbound.may_use_rdma, true)
            }
            Notice::RdmaGrant => {
                std::mem::replace(&mut outbound.permit, RdmaPermit::Granted)
                    == RdmaPermit::Requested
            }
            // A `Fault` came first, and has stopped the queue.
            Notice::RdmaRevoke => {
                confirm_revoke(network, rank, window);
                outbound.error.is_some()
            }
            Notice::RdmaStopped => false,
            Notice::Start => true,
            Notice::Post => {
                outbound.posts = outbound.posts.saturating_add(1);
                state.check_posts();
                true
            }
            Notice::Fault(fault) => {
                let fetches = &mut self.fetches;
                WindowAccess { state, fetches, network }.fail(rank, Error::Window { rank, fault });
                if fault == WindowFault::Dropped {
                    state.locks.forget(rank);
                }
                true
            }
        };
        state.grant(network);
        if is_in_order { Ok(()) } else { Err(Failure::Protocol("a notice out of turn")) }
    }
}
