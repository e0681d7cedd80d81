//! Completion queues: polling, blocking, and waiting on a descriptor.

use super::{Buffers, Completion, Device};
use bnxt_re_backend::{Backend, CqId, Error, EventQueue, Result};
use bnxt_re_driver::Cq;
use bnxt_re_emulator::BusyPoll;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

const POLLS_BEFORE_CLOCK: u32 = 64;

/// A completion queue (CQ). Clones are handles to the same queue, and any thread may use one.
#[derive(Clone)]
pub struct CompletionQueue {
    driver: Arc<Cq<Buffers>>,
    waiting: Arc<Waiting>,
}

struct Waiting {
    /// The completion channel. It is made on first use, so a CQ that is only polled needs no
    /// descriptor.
    channel: OnceLock<Arc<EventQueue<CqId>>>,
    making_channel: Mutex<()>,
    sleepers: AtomicUsize,
    busy_poll: BusyPoll,
    device: Device,
}

impl CompletionQueue {
    pub(super) fn new(device: Device, capacity: u32) -> Result<Self> {
        let driver = Arc::new(Cq::create(device.nic().clone(), capacity)?);
        let (channel, making_channel, sleepers, busy_poll) = Default::default();
        Ok(Self {
            driver,
            waiting: Arc::new(Waiting { channel, making_channel, sleepers, busy_poll, device }),
        })
    }

    pub(super) fn driver(&self) -> &Arc<Cq<Buffers>> {
        &self.driver
    }

    /// Its number, as events give it.
    pub fn id(&self) -> CqId {
        self.driver.id()
    }

    /// How many unread completions it holds. Far more than that overruns the CQ, and fails its QPs.
    pub fn capacity(&self) -> u32 {
        self.driver.capacity()
    }

    /// Changes the capacity, keeping every unread completion.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        self.driver.resize(capacity)
    }

    /// Takes the next completion, if there is one. It fails if the queue has overrun.
    #[inline(always)]
    pub fn poll(&self) -> Result<Option<Completion>> {
        Ok(self.driver.poll_one()?.map(Completion))
    }

    /// Appends up to `max` completions, and says how many.
    #[inline]
    pub fn poll_into(&self, completions: &mut Vec<Completion>, max: usize) -> Result<usize> {
        self.driver.poll_cq(max, |polled| completions.push(Completion(polled)))
    }

    /// Takes the next completion, polling briefly and then sleeping. After `timeout` it fails
    /// with [`Error::TimedOut`]; `Duration::MAX` waits for ever.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let poll = || self.poll().transpose();
        if let Some(outcome) = (0..POLLS_BEFORE_CLOCK).find_map(|_| poll()) {
            return outcome;
        }
        let (start, Waiting { device, busy_poll, .. }) = (Instant::now(), &*self.waiting);
        device.nic().spin_before_arming(busy_poll, timeout, poll).unwrap_or_else(|| {
            self.sleep_until(start.checked_add(timeout))?.ok_or(Error::TimedOut(timeout))
        })
    }

    #[cold]
    fn sleep_until(&self, deadline: Option<Instant>) -> Result<Option<Completion>> {
        let channel = self.channel()?;
        let sleep = || loop {
            let expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            self.arm()?;
            match self.poll()? {
                None if !expired => channel.sleep(deadline)?,
                outcome => return Ok(outcome),
            }
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
        };
        self.waiting.sleepers.fetch_add(1, SeqCst);
        let outcome = sleep();
        // This thread may have taken a wake-up that was meant for several.
        if self.waiting.sleepers.fetch_sub(1, SeqCst) > 1 {
            channel.push(self.id());
        }
        outcome
    }

    fn channel(&self) -> Result<&Arc<EventQueue<CqId>>> {
        let Waiting { channel, making_channel, device, .. } = &*self.waiting;
        device.nic().check_owner()?;
        if channel.get().is_none() {
            let _guard = making_channel.lock();
            if channel.get().is_none() {
                let made = Arc::new(EventQueue::new()?);
                device.nic().attach_channel(self.id(), made.clone())?;
                let _ = channel.set(made);
            }
        }
        Ok(channel.wait())
    }

    /// The descriptor that [`Self::arm`] makes readable. Do not read from it.
    ///
    /// To await a completion: `arm`, then `poll`, and if that gives none, wait until the
    /// descriptor is readable and start again. `examples/tokio.rs` does so.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.channel()?.as_fd())
    }

    /// Clears the descriptor, and makes it readable once at the next completion. If a completion is
    /// already unread, that happens at once.
    pub fn arm(&self) -> Result<()> {
        self.arm_for(false)
    }

    /// As [`Self::arm`], but only for a failure or a [solicited](crate::Request::solicited)
    /// message.
    pub fn arm_solicited(&self) -> Result<()> {
        self.arm_for(true)
    }

    fn arm_for(&self, solicited_only: bool) -> Result<()> {
        let channel = self.channel()?;
        let had_event = channel.pop().is_some();
        channel.discard(self.id());
        if had_event {
            // Arm twice: the first call ignores the completion that raised the last event.
            self.driver.arm(solicited_only);
        }
        if self.driver.arm(solicited_only) {
            channel.push(self.id());
        }
        Ok(())
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({})", self.id())
    }
}
