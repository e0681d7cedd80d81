//! Shares one CQ among any number of waiting tasks.
//!
//! While a task sleeps, the CQ is armed, or has an event that the watcher will see, or the watcher is
//! about to arm it. Whoever arms the CQ then polls it.

use super::routing::{Routing, Topic};
use super::watcher;
use crate::CompletionQueue;
use bnxt_re_backend::{Error, OsContext, Result};
use bnxt_re_os::{Barrier, BiasedLock};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use tokio::task::coop;

pub struct Dispatcher {
    pub cq: CompletionQueue,
    /// Held from a poll until its completion is delivered, which keeps the completions in order.
    state: BiasedLock<State>,
}

#[derive(Default)]
struct State {
    routing: Routing,
    /// The waits that have found nothing at first, and have not ended.
    waits: usize,
    last_serial: u64,
    watcher: Option<Waker>,
    /// Whether an event or a new wait has come since the CQ was last armed. A new wait counts because
    /// arming spins briefly on the emulator.
    needs_arming: bool,
    /// Whether the watcher has gone.
    is_closed: bool,
}

/// One wait by one task.
struct Wait<'a> {
    dispatcher: &'a Dispatcher,
    topic: Topic,
    /// It has one once it counts among [`State::waits`].
    serial: Option<u64>,
}

impl Dispatcher {
    pub fn new(cq: &CompletionQueue) -> Result<Arc<Self>> {
        let state = BiasedLock::new(State::default(), Barrier::new());
        let dispatcher = Arc::new(Self { cq: cq.clone(), state });
        watcher::spawn(&dispatcher, cq.descriptor()?).in_order_to("register a CQ with tokio")?;
        Ok(dispatcher)
    }

    /// Wakes tasks only after unlocking, since a wake-up can drop a future, which takes the lock.
    #[inline]
    fn with_state<R>(&self, act: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let outcome = act(&mut state);
        if !state.routing.woken.is_empty() {
            let woken = std::mem::take(&mut state.routing.woken);
            drop(state);
            woken.into_iter().for_each(Waker::wake);
        }
        outcome
    }

    #[inline]
    pub fn with_routing<R>(&self, act: impl FnOnce(&mut Routing) -> R) -> R {
        self.with_state(|state| act(&mut state.routing))
    }

    /// Delivers completions until `take` finds what it wants, or the CQ is empty.
    pub fn try_take<T>(
        &self,
        mut take: impl FnMut(&mut Routing) -> Option<T>,
    ) -> Result<Option<T>> {
        self.with_routing(|routing| routing.drain(&self.cq, &mut take))
    }

    /// As [`Self::try_take`], but waits on a topic until `take` finds something.
    pub fn wait_for<T>(
        &self,
        topic: Topic,
        mut take: impl FnMut(&mut Routing) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        let mut wait = Wait { dispatcher: self, topic, serial: None };
        poll_fn(move |cx| wait.poll(cx, &mut take))
    }

    /// Has `waker` woken when a wait wants the CQ armed, and says whether one does.
    pub fn wants_arming(&self, waker: &Waker) -> bool {
        self.with_state(|state| {
            state.watcher.get_or_insert_with(|| waker.clone());
            state.needs_arming && !state.routing.sleepers.is_empty()
        })
    }

    /// Delivers the completions that have raised an event, and says whether any task still sleeps.
    pub fn handle_event(&self) -> Result<bool> {
        self.with_state(|state| {
            state.needs_arming = true;
            // A task that is awake polls for itself, and on the emulator an empty poll may yield the core.
            let all_awake = &mut |routing: &mut Routing| routing.sleepers.is_empty().then_some(());
            Ok(state.routing.drain(&self.cq, all_awake)?.is_none())
        })
    }

    pub fn arm(&self) -> Result<()> {
        self.with_state(|state| state.needs_arming = false);
        self.cq.arm()?;
        self.try_take(|_| None::<()>).map(drop)
    }

    pub fn close(&self) {
        self.with_state(|state| {
            state.is_closed = true;
            state.routing.wake_all();
        });
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        // The watcher ends when it next runs.
        if let Some(watcher) =
            self.state.lock_unless_inherited().and_then(|mut it| it.watcher.take())
        {
            watcher.wake();
        }
    }
}

impl Wait<'_> {
    #[inline]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: &mut impl FnMut(&mut Routing) -> Option<T>,
    ) -> Poll<Result<T>> {
        let dispatcher = self.dispatcher;
        // A CQ that is never empty must let other tasks run.
        let Poll::Ready(budget) = coop::poll_proceed(cx) else {
            dispatcher.with_state(|state| self.join(state));
            return Poll::Pending;
        };
        let mut has_armed = false;
        loop {
            match dispatcher.with_state(|state| self.step(state, cx.waker(), has_armed, take)) {
                Step::Ready(outcome) => {
                    budget.made_progress();
                    return Poll::Ready(outcome);
                }
                Step::Sleep => return Poll::Pending,
                Step::Arm => dispatcher.cq.arm()?,
            }
            has_armed = true;
        }
    }

    #[inline]
    fn step<T>(
        &mut self,
        state: &mut State,
        waker: &Waker,
        has_armed: bool,
        take: &mut impl FnMut(&mut Routing) -> Option<T>,
    ) -> Step<T> {
        if let Some(serial) = self.serial.filter(|_| !has_armed) {
            state.routing.sleepers.remove(&(self.topic, serial));
        }
        if let Some(outcome) = state.routing.drain(&self.dispatcher.cq, take).transpose() {
            state.waits -= usize::from(self.serial.take().is_some());
            return Step::Ready(outcome);
        }
        if state.is_closed {
            let reason =
                "the runtime that the CQ was registered with has shut down, or the CQ has failed";
            return Step::Ready(Err(Error::Invalid(reason.into())));
        }
        let serial = self.join(state);
        // A lone wait arms the CQ itself, which spares two task switches. With several, the watcher
        // does so after the other tasks have run, so that their requests overlap.
        state.needs_arming |= !has_armed;
        if state.needs_arming && state.waits == 1 {
            state.needs_arming = false;
            return Step::Arm;
        }
        state.routing.woken.extend(state.watcher.as_ref().filter(|_| state.needs_arming).cloned());
        state.routing.sleepers.insert((self.topic, serial), waker.clone());
        Step::Sleep
    }

    #[inline]
    fn join(&mut self, state: &mut State) -> u64 {
        *self.serial.get_or_insert_with(|| {
            state.waits += 1;
            state.last_serial += 1;
            state.last_serial
        })
    }
}

enum Step<T> {
    Ready(Result<T>),
    Arm,
    Sleep,
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(serial) = self.serial {
            self.dispatcher.with_state(|state| {
                state.waits -= 1;
                state.routing.sleepers.remove(&(self.topic, serial))
            });
        }
    }
}
