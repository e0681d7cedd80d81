//! The task that waits on a CQ's descriptor, for all the tasks that await the CQ.

use super::dispatcher::Dispatcher;
use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::Handle;
use tokio::task::{coop, yield_now};

struct Watcher {
    dispatcher: Weak<Dispatcher>,
    descriptor: AsyncFd<OwnedFd>,
}

/// Starts it on the current runtime. It ends with the dispatcher.
pub fn spawn(dispatcher: &Arc<Dispatcher>, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let runtime = Handle::try_current().map_err(io::Error::other)?;
    let descriptor = descriptor.try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    #[allow(unsafe_code)]
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
    let watcher = Watcher { dispatcher: Arc::downgrade(dispatcher), descriptor };
    runtime.spawn(async move { while watcher.step().await.is_some() {} });
    Ok(())
}

enum Work {
    Event,
    Arm,
}

impl Watcher {
    /// Gives `None` once the dispatcher has gone, or the CQ or the runtime has failed.
    async fn step(&self) -> Option<()> {
        match poll_fn(|cx| self.poll_work(cx)).await? {
            Work::Arm => {
                self.dispatcher.upgrade()?.arm().ok()?;
                coop::consume_budget().await;
            }
            // Arming may spin, so the tasks that the event has woken go first.
            Work::Event if self.dispatcher.upgrade()?.handle_event().ok()? => yield_now().await,
            Work::Event => {}
        }
        Some(())
    }

    fn poll_work(&self, cx: &mut Context<'_>) -> Poll<Option<Work>> {
        match self.dispatcher.upgrade().map(|dispatcher| dispatcher.wants_arming(cx.waker())) {
            None => Poll::Ready(None),
            Some(true) => Poll::Ready(Some(Work::Arm)),
            Some(false) => self.descriptor.poll_read_ready(cx).map(|readiness| {
                readiness.ok()?.clear_ready();
                Some(Work::Event)
            }),
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.dispatcher.upgrade().inspect(|dispatcher| dispatcher.close());
    }
}
