//! Delivers events to the program. An object is not destroyed until its events are acknowledged.

use bnxt_re_backend::{Event, EventQueue, Subject};
use bnxt_re_diag::Checker;
use bnxt_re_emulator::{Nic, Object};
use bnxt_re_os::{lock, tsan};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

/// The element of an event that names no object: the port's number.
const PORT: *mut c_void = std::ptr::without_provenance_mut(1);

/// How many of an object's events the program has taken and not acknowledged.
pub struct UnackedEvents {
    events: Mutex<u32>,
    all_acked: Condvar,
    /// Set before a thread waits, so that `acknowledge` can usually skip the futex wake.
    is_awaited: AtomicBool,
    nic: Weak<Nic>,
    object: Object,
}

impl UnackedEvents {
    /// How long a destroy verb waits for acknowledgements before it reports a hang to the checker.
    const ACK_TIMEOUT: Duration = Duration::from_secs(1);

    pub fn of(object: Object, nic: &Arc<Nic>) -> Arc<Self> {
        let (events, all_acked, is_awaited) = Default::default();
        let unacked =
            Arc::new(Self { events, all_acked, is_awaited, nic: Arc::downgrade(nic), object });
        let counted = unacked.clone();
        Checker::of(nic).inspect(|it| it.count_events(object, move || *lock(&counted.events)));
        unacked
    }

    fn await_acks(&self) {
        self.is_awaited.store(true, Relaxed);
        let is_pending = |events: &mut u32| *events != 0;
        drop(self.all_acked.wait_timeout_while(lock(&self.events), Self::ACK_TIMEOUT, is_pending));
        let is_stuck = is_pending(&mut lock(&self.events));
        if let Some(nic) = self.nic.upgrade().filter(|_| is_stuck) {
            Checker::of(&nic).inspect(|checker| checker.report_stuck(self.object));
        }
        drop(self.all_acked.wait_while(lock(&self.events), is_pending));
        tsan::note_completion();
    }

    pub fn acknowledge(&self, count: u32) {
        let mut events = lock(&self.events);
        let before = *events;
        *events = before.saturating_sub(count);
        if before != 0 && *events == 0 && self.is_awaited.load(Relaxed) {
            self.all_acked.notify_all();
        }
    }
}

/// An object that events can name.
pub struct EventSource {
    pub object: *mut c_void,
    pub unacked: Arc<UnackedEvents>,
}

// SAFETY: any of the program's threads may use an object.
unsafe impl Send for EventSource {}

/// The objects that one queue's events can name.
#[derive(Default)]
pub struct EventSources(Mutex<BTreeMap<Subject, EventSource>>);

impl EventSources {
    pub fn add<T>(&self, key: impl Into<Subject>, object: *mut T, unacked: Arc<UnackedEvents>) {
        lock(&self.0).insert(key.into(), EventSource { object: object.cast(), unacked });
    }

    /// Stops the delivery of an object's events.
    pub fn forget(&self, subject: impl Into<Subject>) -> Option<EventSource> {
        lock(&self.0).remove(&subject.into())
    }

    /// Stops the delivery of an object's events, and waits until those delivered are acknowledged.
    pub fn retire(&self, subject: impl Into<Subject>) {
        if let Some(EventSource { unacked, .. }) = self.forget(subject) {
            unacked.await_acks();
        }
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.0).keys().map(Subject::to_string).collect()
    }

    pub fn take_all(&self) -> BTreeMap<Subject, EventSource> {
        std::mem::take(&mut lock(&self.0))
    }

    /// Pops the next event whose object still exists, or that has no object, and passes both to
    /// `read`. Until `read` returns, even closing the device cannot free the object.
    #[inline(never)]
    pub fn take<E: Event, R>(
        &self,
        queue: &EventQueue<E>,
        read: impl Fn(E, *mut c_void) -> R,
    ) -> Option<R> {
        // While the lock is held, no object's number can be reused.
        let sources = lock(&self.0);
        std::iter::from_fn(|| queue.pop()).find_map(|event| {
            let Some(subject) = event.subject() else { return Some(read(event, PORT)) };
            let source = sources.get(&subject)?;
            *lock(&source.unacked.events) += 1;
            Some(read(event, source.object))
        })
    }
}
