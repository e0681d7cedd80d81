//! Waiting on a CQ of the emulator, which the waiting thread must run.

use super::Buffers;
use bnxt_re_backend::{Backend, CqId, Error, EventQueue, Result};
use bnxt_re_driver::{Cq, Polled};
use bnxt_re_emulator::{Nic, RunningNic, Waiter};
use nix::sys::epoll::EpollFlags;
use std::cell::Cell;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

thread_local! {
    static WAITER: Cell<Option<Box<Waiter>>> = const { Cell::new(None) };
}

#[derive(Clone)]
pub(super) struct EmulatedCq {
    pub driver: Arc<Cq<Buffers>>,
    waiting: Arc<Waiting>,
}

struct Waiting {
    /// The completion channel. It is made on first use, so a CQ that is only polled needs no
    /// descriptor.
    channel: OnceLock<Arc<EventQueue<CqId>>>,
    making_channel: Mutex<()>,
    sleepers: AtomicUsize,
    nic: Arc<RunningNic>,
}

impl EmulatedCq {
    pub fn new(nic: &Arc<RunningNic>, capacity: u32) -> Result<Self> {
        let driver = Arc::new(Cq::create(Arc::<Nic>::clone(nic), capacity)?);
        let ((channel, making_channel, sleepers), nic) = (Default::default(), nic.clone());
        Ok(Self { driver, waiting: Arc::new(Waiting { channel, making_channel, sleepers, nic }) })
    }

    pub fn wait(&self, timeout: Duration) -> Result<Polled<Buffers>> {
        let poll = || self.poll_one().transpose();
        let deadline = Instant::now().checked_add(timeout);
        self.with_waiter(true, |waiter| {
            waiter.begin(deadline, |_| poll()).unwrap_or_else(|| {
                self.sleep_until(deadline, waiter)?.ok_or(Error::TimedOut(timeout))
            })
        })
    }

    /// Runs one wait by this thread, which serves this CQ's engines, and with `alone` no others.
    fn with_waiter<R>(&self, alone: bool, wait: impl FnOnce(&mut Waiter) -> R) -> R {
        let nic = &self.waiting.nic;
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
    ) -> Result<Option<Polled<Buffers>>> {
        let channel = self.channel()?;
        let mut sleep = || loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            self.rearm(channel, false);
            match self.poll_one()? {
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
            if let Some(outcome) = waiter.resume(&woken_by, || self.poll_one().transpose()) {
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
        let Waiting { channel, making_channel, nic, .. } = &*self.waiting;
        nic.check_owner()?;
        if channel.get().is_none() {
            let _guard = making_channel.lock();
            if channel.get().is_none() {
                let made = Arc::new(EventQueue::new()?);
                nic.attach_channel(self.id(), made.clone())?;
                let _ = channel.set(made);
            }
        }
        Ok(channel.wait())
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.channel()?.as_fd())
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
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

impl Deref for EmulatedCq {
    type Target = Cq<Buffers>;

    #[inline(always)]
    fn deref(&self) -> &Cq<Buffers> {
        &self.driver
    }
}
