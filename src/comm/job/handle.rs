//! The handle to a job: its ranks and peers, and leaving it.

use super::collective::Collectives;
use crate::Device;
use crate::comm::peers::Directory;
use crate::comm::progress::SharedEngine;
use crate::comm::{Counter, Error, Kinds, Limits, Peer, Result};
use bnxt_re_os::Thread;
use std::fmt;
use std::sync::Arc;

/// This process's membership of a job. Clones are handles to the same one, and any thread may use
/// them.
///
/// When the last handle to it or to anything made from it is dropped, it [leaves](Self::leave).
#[derive(Clone)]
pub struct Job(pub(super) Arc<JobInner>);

pub(super) struct JobInner {
    pub shared: Arc<SharedEngine>,
    pub directory: Arc<Directory>,
    pub devices: Vec<Device>,
    pub limits: Limits,
    pub collectives: Collectives,
    pub thread: Option<Thread>,
}

impl Job {
    pub(crate) fn shared(&self) -> &SharedEngine {
        &self.0.shared
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.directory.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.directory.size()
    }

    /// Its devices.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// The sizes of its queues.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<()> {
        self.0.directory.check_rank(rank)
    }

    /// A rank's peer, which is looked up on first use. It says how the rank is reached, or why
    /// it is not.
    pub fn peer(&self, rank: usize) -> Result<Arc<Peer>> {
        self.check_rank(rank)?;
        Ok(self.0.directory.peer(rank)?)
    }

    /// The ranks whose peers have been looked up and not released, in order.
    pub fn peers(&self) -> Vec<usize> {
        self.0.directory.known()
    }

    /// The ranks to which this one holds connections, in order.
    pub fn connections(&self) -> Vec<usize> {
        let network = &mut self.shared().lock().network;
        network.each().filter(|channel| channel.is_live()).map(|channel| channel.rank).collect()
    }

    /// Has a counter count these kinds on every endpoint, now and later.
    pub fn bind(&self, counter: &Counter, kinds: Kinds) -> Result<()> {
        let (count, network) = (counter.count_for(self)?, &mut self.shared().lock().network);
        network.counters.bind(count, kinds);
        network.each().for_each(|channel| channel.counters.bind(count, kinds));
        Ok(())
    }

    /// Sends the messages that are being coalesced, and handles whatever has arrived, without
    /// waiting. Returns whether there was any work. The job's progress thread does this too, within
    /// two milliseconds.
    #[inline]
    pub fn progress(&self) -> bool {
        let (shared, engine) = (self.shared(), &mut *self.shared().lock());
        let progressed = shared.drive(engine);
        if progressed {
            // That pass may have stopped at the first message.
            shared.drive(engine);
        }
        progressed
    }

    /// Delivers what has been sent to a rank and by it, closes its connections and forgets its
    /// peer. A later send by either side connects afresh, even if the endpoint had failed.
    ///
    /// It is refused while a window is open. It fails if a message could not be delivered, and
    /// the peer is released all the same.
    pub fn release(&self, rank: usize) -> Result<()> {
        self.check_rank(rank)?;
        let (mut is_refused, mut ends) = (false, None);
        let closed = self.shared().wait(|engine| {
            is_refused = !engine.windows.open.is_empty();
            if is_refused {
                let reason = "free every window before releasing a peer";
                return Some(Err(Error::Invalid(reason.into())));
            }
            if let Some(channel) = engine.network.existing(rank)
                && *ends.get_or_insert(channel.ends) != channel.ends
                && channel.is_live()
            {
                // A later send has already reconnected.
                return Some(Ok(()));
            }
            engine.network.disconnect(rank)
        });
        if !is_refused {
            self.0.directory.release(rank);
            self.shared().waiters.notify();
        }
        closed
    }

    /// Delivers all that has been sent, and tells the connected ranks that this one has left. It
    /// waits for none of their programs. Other handles then give [`Error::Left`].
    ///
    /// It fails if something could not be delivered. While a window has operations that have not
    /// been flushed it is refused, and the job leaves when that window is dropped.
    ///
    /// Dropping the job leaves too, silently. `std::process::exit` delivers the messages but does
    /// not leave, so the other ranks then see this one die.
    pub fn leave(self) -> Result<()> {
        if self.shared().lock().windows.hold_operations() {
            return Err(Error::Invalid("end each window's epoch before leaving the job".into()));
        }
        self.0.leave()
    }
}

impl JobInner {
    fn leave(&self) -> Result<()> {
        let (mut remaining, mut outcome) = ((0..self.directory.size()).collect::<Vec<_>>(), Ok(()));
        self.shared.wait(|engine| {
            engine.windows.seal_all(&mut engine.network);
            engine.network.has_left = true;
            remaining.retain(|&rank| {
                let Some(closed) = engine.network.disconnect(rank) else { return true };
                outcome = outcome.clone().and(closed);
                false
            });
            remaining.is_empty().then_some(Ok(()))
        })?;
        self.shared.waiters.notify();
        outcome
    }
}

impl Drop for JobInner {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if !self.shared.exit.is_own() {
            return;
        }
        // A rank that panics does not leave: its peers must see it die.
        if !std::thread::panicking() {
            let _ = self.leave();
        }
        self.shared.stop();
        thread.join();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}
