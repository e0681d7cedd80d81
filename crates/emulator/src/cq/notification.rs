//! Deferred notification: a thread that raises CQ events wakes their sleepers only once it holds no
//! lock.
//!
//! A sleeper on the same core would run at once, and then block on the engine's lock. An event that
//! the raising thread takes itself meanwhile needs no wake-up at all.

use bnxt_re_backend::{CqId, EventQueue};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

type Channel = Arc<EventQueue<CqId>>;

thread_local! {
    /// The channels still to notify, or `None` outside [`deferring`]. It has no destructor, since
    /// registering one would take the loader's lock.
    static OWED: ManuallyDrop<RefCell<Option<Vec<Channel>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Raises an event, which can be taken from now on.
pub fn raise(channel: &Channel, cq: CqId) {
    channel.add(cq);
    OWED.with(|owed| match &mut *owed.borrow_mut() {
        Some(owed) => owed.push(channel.clone()),
        None => channel.notify(),
    });
}

/// Runs `work`, and then wakes the sleepers for the events that it raised.
pub fn deferring<R>(work: impl FnOnce() -> R) -> R {
    let outer = OWED.with(|owed| owed.replace(Some(Vec::new())));
    let outcome = work();
    notify_now();
    OWED.with(|owed| owed.replace(outer));
    outcome
}

/// Wakes the sleepers now, since this thread is about to yield its core. Says whether any event was
/// waiting for that.
pub fn notify_now() -> bool {
    let owed = OWED.with(|owed| owed.borrow_mut().as_mut().map(std::mem::take)).unwrap_or_default();
    owed.iter().for_each(|channel| channel.notify());
    !owed.is_empty()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use std::os::fd::AsFd;
    use std::sync::mpsc;
    use std::time::{Duration, Instant};

    fn is_readable(channel: &Channel) -> bool {
        poll(&mut [PollFd::new(channel.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    #[test]
    fn the_channel_is_notified_after_the_work_and_only_for_an_event_that_is_left() {
        let channel = Channel::new(EventQueue::new().unwrap());
        for raised in [1, 2] {
            deferring(|| {
                (0..raised).for_each(|cq| raise(&channel, CqId(cq)));
                assert!(!is_readable(&channel));
                assert_eq!(channel.pop(), Some(CqId(0)));
            });
            assert_eq!(is_readable(&channel), raised == 2);
        }
        assert_eq!(channel.pop(), Some(CqId(1)));
        assert!(!is_readable(&channel));
        raise(&channel, CqId(2));
        assert!(is_readable(&channel));
    }

    #[test]
    fn a_notification_never_outlasts_an_event_that_another_thread_takes() {
        let channel = &Channel::new(EventQueue::new().unwrap());
        let ((begin, begun), (end, ended)) = (mpsc::channel(), mpsc::channel());
        std::thread::scope(move |scope| {
            scope.spawn(move || {
                for () in begun {
                    raise(channel, CqId(0));
                    end.send(()).unwrap();
                }
            });
            let start = Instant::now();
            for _ in (0..5000).take_while(|_| start.elapsed() < Duration::from_secs(1)) {
                begin.send(()).unwrap();
                while channel.pop().is_none() {
                    std::thread::yield_now();
                }
                ended.recv().unwrap();
                assert!(!is_readable(channel));
            }
        });
    }
}
