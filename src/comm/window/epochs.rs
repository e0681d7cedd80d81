//! Epochs: fence; post, start, complete and wait; and locks.

use super::Window;
use crate::comm::job::collective::CollectiveKind;
use crate::comm::rma::origin::{Gate, Outbound};
use crate::comm::rma::{Element, WindowAccess};
use crate::comm::transport::{Lock, Network, Notice, State};
use crate::comm::{Error, Result};

/// The current access epoch, which says which ranks this one may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Epoch {
    None,
    Fence,
    Started(Vec<usize>),
    Locked(Vec<usize>),
    LockedAll,
}

impl Epoch {
    fn covers(&self, rank: usize) -> bool {
        match self {
            Self::None => false,
            Self::Fence | Self::LockedAll => true,
            Self::Started(ranks) | Self::Locked(ranks) => ranks.contains(&rank),
        }
    }
}

fn refuse<R>(call: &'static str, reason: &'static str) -> Result<R> {
    Err(Error::Epoch { call, reason })
}

/// Starts to connect to some ranks. Fails only for a lack of descriptors or memory: the end of the
/// epoch reports any other failure.
fn connect(network: &mut Network, ranks: &[usize]) -> Result<()> {
    let mut failures = ranks.iter().filter_map(|&rank| network.open(rank).err());
    failures.find(Error::is_shortage).map_or(Ok(()), Err)
}

impl<T: Element> Window<T> {
    pub(super) fn check_covered(&self, rank: usize) -> Result<()> {
        self.job.check_rank(rank)?;
        if self.epoch.covers(rank) { Ok(()) } else { Err(Error::NoEpoch { rank }) }
    }

    fn covered(&self) -> Vec<usize> {
        match &self.epoch {
            Epoch::Started(ranks) | Epoch::Locked(ranks) => ranks.clone(),
            epoch => (0..self.accessible.len()).filter(|&rank| epoch.covers(rank)).collect(),
        }
    }

    fn enter(&mut self, epoch: Epoch) {
        self.covered().into_iter().for_each(|rank| self.accessible[rank] = 0);
        self.epoch = epoch;
        self.covered().into_iter().for_each(|rank| self.accessible[rank] = self.parts[rank].length);
    }

    /// Refuses to begin an epoch inside another. A fence with no operation after it does not count
    /// as one.
    fn check_outside(&self, call: &'static str) -> Result<()> {
        match self.epoch {
            Epoch::Fence if call != "fence" && self.with_engine(|access| access.state.is_used) => {
                refuse(call, "operations since the last fence need another fence first")
            }
            Epoch::None | Epoch::Fence => Ok(()),
            Epoch::Started(_) => {
                refuse(call, "the epoch that `start` began needs `complete` first")
            }
            Epoch::Locked(_) => refuse(call, "a lock is held, which needs `unlock` first"),
            Epoch::LockedAll => refuse(call, "`lock_all` needs `unlock_all` first"),
        }
    }

    /// Checks some ranks, and removes duplicates.
    fn group(&self, ranks: &[usize]) -> Result<Vec<usize>> {
        ranks.iter().try_for_each(|&rank| self.job.check_rank(rank))?;
        let mut group = ranks.to_vec();
        group.sort_unstable();
        group.dedup();
        Ok(group)
    }

    /// Waits until each of these targets is ready or has failed. Returns the first failure of a
    /// target that was not ready.
    fn await_each(&self, ranks: &[usize], is_ready: impl Fn(&Outbound) -> bool) -> Result<()> {
        let (mut next, mut outcome) = (0, Ok(()));
        self.wait_until(|WindowAccess { state, .. }| {
            while let Some(outbound) = ranks.get(next).map(|&rank| &state.outbound[rank]) {
                if !is_ready(outbound) {
                    outcome = outcome.clone().and(Err(outbound.error.clone()?));
                }
                next += 1;
            }
            Some(outcome.clone())
        })
    }

    fn flush_ranks(&self, ranks: &[usize], unlock: bool) -> Result<()> {
        self.with_engine(|mut window| ranks.iter().for_each(|&rank| window.flush(rank, unlock)));
        self.await_each(ranks, Outbound::is_flushed)
    }

    /// Waits until this rank's operations on one rank have taken effect there, and their results
    /// have come. The epoch goes on. After [`Self::lock`], the lock is then held.
    pub fn flush(&mut self, rank: usize) -> Result<()> {
        self.check_covered(rank)?;
        self.flush_ranks(&[rank], false)
    }

    /// [`Self::flush`] for every rank of the epoch.
    pub fn flush_all(&mut self) -> Result<()> {
        if self.epoch == Epoch::None {
            return refuse("flush_all", "there is no epoch");
        }
        let mut ranks = self.covered();
        if self.epoch == Epoch::LockedAll {
            ranks = self.split_by_use(ranks).0;
        }
        self.flush_ranks(&ranks, false)
    }

    /// Splits ranks into those that have had an operation since they were locked, and the others.
    fn split_by_use(&self, ranks: Vec<usize>) -> (Vec<usize>, Vec<usize>) {
        self.with_engine(|mut window| {
            ranks.iter().for_each(|&rank| window.seal(rank));
            ranks.into_iter().partition(|&rank| window.state.outbound[rank].is_used)
        })
    }

    /// Ends the epoch that the last fence began, and begins one that covers every rank. It is
    /// collective: on return, every rank's earlier operations have taken effect.
    pub fn fence(&mut self) -> Result<()> {
        self.check_outside("fence")?;
        if self.exposed_to.is_some() {
            return refuse("fence", "the epoch that `post` began needs `wait` first");
        }
        let settled = self.flush_ranks(&self.covered(), false);
        self.with_engine(|access| access.state.is_used = false);
        self.enter(Epoch::Fence);
        self.collective(CollectiveKind::Fence, settled)
    }

    /// Opens this rank's part to `origins`, each of which must `start` on it. It does not wait.
    pub fn post(&mut self, origins: &[usize]) -> Result<()> {
        if self.exposed_to.is_some() {
            return refuse("post", "the last one needs `wait` first");
        }
        let origins = self.group(origins)?;
        self.with_engine(|mut window| {
            connect(window.network, &origins)?;
            for &rank in &origins {
                if let Err(error) = window.network.notify(rank, self.context, Notice::Post) {
                    window.fail(rank, error);
                }
            }
            Ok::<_, Error>(())
        })?;
        self.exposed_to = Some(origins);
        Ok(())
    }

    /// Begins an epoch on `targets`. It does not wait: operations queue until all have posted.
    pub fn start(&mut self, targets: &[usize]) -> Result<()> {
        self.check_outside("start")?;
        let targets = self.group(targets)?;
        self.with_engine(|mut window| {
            connect(window.network, &targets)?;
            for &rank in &targets {
                window.state.outbound[rank].gate = Gate::Starting;
                // This detects a target that has gone or dropped its window, and so will never
                // post.
                if !std::mem::replace(&mut window.state.outbound[rank].was_started, true) {
                    _ = window.network.notify(rank, self.context, Notice::Start);
                }
                window.post_backlog(rank);
            }
            window.state.starting.clone_from(&targets);
            window.state.check_posts();
            Ok::<_, Error>(())
        })?;
        self.enter(Epoch::Started(targets));
        Ok(())
    }

    /// Ends the epoch that `start` began. It waits until the operations have left and their
    /// results have come; a target sees their effects when its `wait` returns.
    pub fn complete(&mut self) -> Result<()> {
        let Epoch::Started(targets) = self.epoch.clone() else {
            return refuse("complete", "`start` has not been called");
        };
        self.with_engine(|mut window| targets.iter().for_each(|&rank| window.complete(rank)));
        self.enter(Epoch::None);
        let sent = self.await_each(&targets, Outbound::is_settled);
        self.wait_until(|access| {
            (!access.fetches.awaits(self.context, &targets)).then_some(Ok(()))
        })?;
        sent
    }

    /// Ends the epoch that `post` began, once each of its origins has called `complete`.
    pub fn wait(&mut self) -> Result<()> {
        let Some(mut origins) = self.exposed_to.take() else {
            return refuse("wait", "`post` has not been called");
        };
        let mut outcome = Ok(());
        self.wait_until(|WindowAccess { state, .. }| {
            while let Some(&rank) = origins.last() {
                match &mut state.inbound[rank].completions {
                    0 => outcome = outcome.clone().and(Err(state.outbound[rank].error.clone()?)),
                    completions => *completions -= 1,
                }
                origins.pop();
            }
            Some(outcome.clone())
        })
    }

    fn await_grants(&self, ranks: &[usize]) -> Result<()> {
        self.await_each(ranks, |outbound| outbound.gate == Gate::Open)
    }

    /// Waits until a rank has answered a connection request, which shows that neither end lacks
    /// descriptors or memory.
    fn await_connection(&self, rank: usize) -> Result<()> {
        self.wait_until(|WindowAccess { network, .. }| match network.existing(rank) {
            Some(channel) if channel.state == State::ConnectingEager => None,
            channel => Some(channel.map_or(Ok(()), |channel| channel.check())),
        })
    }

    /// Asks for a rank's lock, and waits for it if it is this rank's own.
    fn claim(&self, rank: usize, lock: Lock) -> Result<()> {
        self.with_engine(|mut window| window.request_lock(rank, lock))?;
        if rank == self.job.rank() { self.await_grants(&[rank]) } else { Ok(()) }
    }

    /// Begins an epoch on one rank, which need make no call. Several ranks can be locked at once.
    ///
    /// It does not wait for the lock, unless that is this rank's own: operations queue until it
    /// is granted. It does wait for the locks before it, so ranks that lock in the same order
    /// cannot deadlock each other.
    pub fn lock(&mut self, rank: usize, lock: Lock) -> Result<()> {
        self.job.check_rank(rank)?;
        let mut held = match &self.epoch {
            Epoch::Locked(held) if held.contains(&rank) => {
                return refuse("lock", "that rank is locked already");
            }
            Epoch::Locked(held) => held.clone(),
            _ => self.check_outside("lock").map(|()| Vec::new())?,
        };
        // If an earlier lock has failed, its own flush or unlock reports that.
        _ = self.await_grants(&held);
        self.claim(rank, lock)?;
        held.push(rank);
        self.enter(Epoch::Locked(held));
        Ok(())
    }

    /// Flushes a rank, and gives up its lock.
    pub fn unlock(&mut self, rank: usize) -> Result<()> {
        let others: Vec<_> = match &self.epoch {
            Epoch::Locked(held) if held.contains(&rank) => {
                held.iter().copied().filter(|&other| other != rank).collect()
            }
            _ => return refuse("unlock", "`lock` has not been called for that rank"),
        };
        self.enter(if others.is_empty() { Epoch::None } else { Epoch::Locked(others) });
        self.flush_ranks(&[rank], true)
    }

    /// Begins an epoch with a shared lock on every rank, as [`Self::lock`] on each in the order of
    /// their numbers would. So it connects to them all.
    ///
    /// A rank that has failed is left out, and what is asked of it fails. If a rank cannot be
    /// connected to for lack of descriptors or memory, the call fails and holds no lock.
    pub fn lock_all(&mut self) -> Result<()> {
        self.check_outside("lock_all")?;
        let size = self.accessible.len();
        for rank in 0..size {
            let outcome = self.claim(rank, Lock::Shared).and_then(|()| {
                if rank + 1 < size {
                    self.await_grants(&[rank])
                } else {
                    self.await_connection(rank)
                }
            });
            if outcome.as_ref().is_err_and(|error| rank == self.job.rank() || error.is_shortage()) {
                _ = self.flush_ranks(&Vec::from_iter(0..=rank), true);
                return outcome;
            }
        }
        self.enter(Epoch::LockedAll);
        Ok(())
    }

    /// Flushes every rank, and gives up the locks of `lock_all`. A rank's failure is reported only
    /// if the epoch has used that rank.
    pub fn unlock_all(&mut self) -> Result<()> {
        if self.epoch != Epoch::LockedAll {
            return refuse("unlock_all", "`lock_all` has not been called");
        }
        let (used, unused) = self.split_by_use(self.covered());
        self.enter(Epoch::None);
        self.with_engine(|mut window| {
            used.iter().chain(&unused).for_each(|&rank| window.flush(rank, true))
        });
        _ = self.await_each(&unused, Outbound::is_flushed);
        self.await_each(&used, Outbound::is_flushed)
    }

    /// Ends this rank's access and exposure epochs, so that no operation is lost.
    pub(super) fn end_epochs(&mut self) -> Result<()> {
        let ended = self.end_access();
        if self.exposed_to.is_some() { ended.and(self.wait()) } else { ended }
    }

    /// Finishes the operations of a fence or lock epoch. An epoch that `start` began is not
    /// completed: its posts may never come, and its targets must not mistake part of it for the
    /// whole.
    pub(super) fn abandon_epochs(&mut self) {
        if !matches!(self.epoch, Epoch::Started(_)) {
            _ = self.end_access();
        }
    }

    fn end_access(&mut self) -> Result<()> {
        let ranks = self.covered();
        let ended = match self.epoch {
            Epoch::None => Ok(()),
            Epoch::Fence => self.flush_ranks(&ranks, false),
            Epoch::Started(_) => self.complete(),
            Epoch::Locked(_) => self.flush_ranks(&ranks, true),
            Epoch::LockedAll => self.unlock_all(),
        };
        self.enter(Epoch::None);
        ended
    }
}
