//! Completion queues: polling, blocking, and waiting on a descriptor.

use super::{Buffers, Completion, Device};
use bnxt_re_backend::{Backend, CqId, Error, EventQueue, Result};
use bnxt_re_driver::Cq;
use bnxt_re_emulator::Waiter;
use bnxt_re_os::sync::tuning::LOOKS_PER_CLOCK;
use nix::sys::epoll::EpollFlags;
use std::cell::Cell;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

thread_local! {
    static WAITER: Cell<Option<Box<Waiter>>> = const { Cell::new(None) };
}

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
    device: Device,
}

impl CompletionQueue {
    pub(super) fn new(device: Device, capacity: u32) -> Result<Self> {
        let driver = Arc::new(Cq::create(device.nic().clone(), capacity)?);
        let (channel, making_channel, sleepers) = Default::default();
        Ok(Self {
            driver,
            waiting: Arc::new(Waiting { channel, making_channel, sleepers, device }),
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
        if let Some(outcome) = (0..LOOKS_PER_CLOCK).find_map(|_| poll()) {
            return outcome;
        }
        let deadline = Instant::now().checked_add(timeout);
        self.with_waiter(true, |waiter| {
            waiter.begin(deadline, |_| poll()).unwrap_or_else(|| {
                self.sleep_until(deadline, waiter)?.ok_or(Error::TimedOut(timeout))
            })
        })
    }

    /// Runs one wait by this thread, which serves this CQ's engines, and with `alone` no others.
    fn with_waiter<R>(&self, alone: bool, wait: impl FnOnce(&mut Waiter) -> R) -> R {
        let nic = self.waiting.device.nic();
        // A thread that is running its destructors gets a waiter for this call only.
        let mut waiter = WAITER.try_with(Cell::take).ok().flatten().unwrap_or_default();
        nic.assign(&mut waiter, nic.engines_of(self.id()), alone);
        let outcome = wait(&mut waiter);
        waiter.end();
        _ = WAITER.try_with(|kept| kept.set(Some(waiter)));
        outcome
    }

    #[cold]
    fn sleep_until(
        &self,
        deadline: Option<Instant>,
        waiter: &mut Waiter,
    ) -> Result<Option<Completion>> {
        let channel = self.channel()?;
        let mut sleep = || loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            self.rearm(channel, false);
            match self.poll()? {
                None if left != Some(Duration::ZERO) => {}
                outcome => return Ok(outcome),
            }
            let millis = Waiter::millis(left);
            let mut woken_by = Default::default();
            if millis == 0 || waiter.watch(channel.as_fd(), EpollFlags::EPOLLIN).is_err() {
                channel.sleep(deadline)?;
            } else {
                // A signal only ends the sleep early.
                woken_by = waiter.sleep_call()(millis, None).unwrap_or_default();
            }
            if let Some(outcome) = waiter.resume(&woken_by, || self.poll().transpose()) {
                return outcome.map(Some);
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
    /// To await a completion: `poll`, and if that gives none, `arm` and `poll` again. If there is still
    /// none, wait until the descriptor is readable and start again. `examples/tokio.rs` does so.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.channel()?.as_fd())
    }

    /// Clears the descriptor, and makes it readable once at the next completion. If a completion is
    /// already unread, that happens at once.
    ///
    /// Unless another of this thread's CQs has an event, the call first waits briefly for a completion,
    /// which spares the event loop a sleep. It yields the core, and while completions come in quick
    /// succession it spins for up to 100 µs.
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
        self.rearm(channel, solicited_only);
        self.with_waiter(false, |waiter| waiter.before_event_loop(channel));
        Ok(())
    }

    fn rearm(&self, channel: &EventQueue<CqId>, solicited_only: bool) {
        channel.count_in(None);
        let had_event = channel.pop().is_some();
        channel.discard(self.id());
        if had_event {
            // Arm twice: the first call ignores the completion that raised the last event.
            self.driver.arm(solicited_only);
        }
        if self.driver.arm(solicited_only) {
            channel.push(self.id());
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({})", self.id())
    }
}
