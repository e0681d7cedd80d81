//! What this rank does when others use its part of a window.

use super::notice::Notice;
use super::origin::{Gate, Reach};
use super::registry::{Open, Windows, tell};
use crate::comm::tally::Tally;
use crate::comm::transport::wire::{Control, Kind};
use crate::comm::transport::{Channel, Context, Network};
use crate::comm::{Error, Failure, Kinds, WindowFault};

/// What has come from one origin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inbound {
    fragments: u32,
    /// Ends of epochs that no `wait` has used.
    pub completions: u32,
    /// Whether it has been told that it may use RDMA.
    pub may_reach: bool,
}

const DROPPED: Notice = Notice::Fault(WindowFault::Dropped);

/// Lets a target close a dropped window's memory, once the RDMA that is on its way has got there.
fn withdraw(network: &mut Network, rank: usize, window: Context) {
    _ = network
        .with(rank, |to| to.tell_after_rdma(window, Control::Window(Notice::Gone), Tally::NONE));
}

impl Open {
    /// Answers those whose wait for the lock is over.
    pub fn grant(&mut self, network: &mut Network) {
        while let Some(rank) = self.locks.admit() {
            let fault = self.locks.spoiled_by.map(WindowFault::HolderFailed);
            _ = tell(network, rank, self.context, fault.map_or(Notice::Granted, Notice::Fault));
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
        let Some(open) = self.open.get_mut(&window) else {
            return from.tell(window, Control::Window(DROPPED));
        };
        self.has_served = true;
        let fragments = &mut open.inbound[from.rank].fragments;
        *fragments = fragments.wrapping_add(1);
        let most_fetched = from.limits.largest_coalesced();
        let mut reply = |ticket: [u8; 8], bytes: &[u8]| {
            from.append_data(Kind::REPLY, window, [&ticket, bytes], Tally::NONE)
        };
        let served = (open.apply)(&open.memory, operations, most_fetched, &mut reply)?;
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
        let Some(open) = self.open.get_mut(&window) else {
            match notice {
                Notice::Lock(_)
                | Notice::Flush { .. }
                | Notice::Start
                | Notice::Post
                | Notice::Reach => _ = tell(network, rank, window, DROPPED),
                Notice::Withdraw => withdraw(network, rank, window),
                Notice::Gone => self.kept.retain(|kept| (kept.window, kept.rank) != (window, rank)),
                _ => {}
            }
            return Ok(());
        };
        self.has_served = true;
        let (inbound, outbound) = (&mut open.inbound[rank], &mut open.outbound[rank]);
        let mut count =
            |kind| network.existing(rank).inspect(|from| from.counters.count(kind, 1)).is_some();
        let is_in_order = match notice {
            Notice::Lock(claim) => open.locks.ask(rank, claim),
            Notice::Flush { fragments, unlock } => {
                _ = tell(network, rank, window, Notice::Done);
                fragments == inbound.fragments && (!unlock || open.locks.release(rank))
            }
            Notice::Complete { fragments } => {
                inbound.completions = inbound.completions.saturating_add(1);
                fragments == inbound.fragments
            }
            Notice::Wrote => count(Kinds::REMOTE_WRITE),
            Notice::Read => count(Kinds::REMOTE_READ),
            Notice::Granted => std::mem::take(&mut outbound.gate) == Gate::Asked,
            Notice::Done => {
                outbound.flushes.checked_sub(1).map(|left| outbound.flushes = left).is_some()
            }
            Notice::Reach => {
                _ = tell(network, rank, window, Notice::Reachable);
                !std::mem::replace(&mut inbound.may_reach, true)
            }
            Notice::Reachable => {
                std::mem::replace(&mut outbound.reach, Reach::Agreed) == Reach::Asked
            }
            // It follows the fault, which has stopped the queue.
            Notice::Withdraw => {
                withdraw(network, rank, window);
                outbound.error.is_some()
            }
            Notice::Gone => false,
            Notice::Start => true,
            Notice::Post => {
                outbound.posts = outbound.posts.saturating_add(1);
                open.check_posts();
                true
            }
            Notice::Fault(fault) => {
                open.fail(rank, Error::Window { rank, fault }, &mut self.fetches, network);
                if fault == WindowFault::Dropped {
                    open.locks.forget(rank);
                }
                true
            }
        };
        open.grant(network);
        if is_in_order { Ok(()) } else { Err(Failure::Protocol("a notice out of turn")) }
    }
}
