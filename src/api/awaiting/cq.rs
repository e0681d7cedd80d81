//! A CQ that any number of tasks wait on.

use super::mailbox::Mailbox;
use super::reactor;
use crate::{Completion, CompletionQueue};
use bnxt_re_backend::{OsContext, QpNum, Result};
use bnxt_re_os::lock;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

/// A CQ whose completions are awaited. Clones are handles to the same queue, and any number of
/// tasks may wait on it.
///
/// Do not poll, arm or wait on the [`CompletionQueue`] itself meanwhile.
#[derive(Clone)]
pub struct AsyncCompletionQueue(pub(super) Arc<Dispatcher>);

/// How a CQ finds its one dispatcher, while it has any.
pub type Registration = Arc<Mutex<Weak<Dispatcher>>>;

pub struct Dispatcher {
    cq: CompletionQueue,
    descriptor: AsyncFd<OwnedFd>,
    /// Held from a poll until its completion is delivered, which keeps the completions in order.
    routes: Mutex<Routes>,
    /// A task sleeps only while this is set. Whoever sets it arms the CQ and then polls it, and
    /// whoever may have used up that arming clears it and wakes the rest.
    is_armed: AtomicBool,
    changed: Notify,
    /// How many tasks are past their first poll.
    waiters: AtomicUsize,
}

#[derive(Default)]
pub struct Routes {
    mailboxes: BTreeMap<QpNum, Arc<Mutex<Mailbox>>>,
    /// The completions of QPs that have no mailbox.
    others: VecDeque<Completion>,
}

impl AsyncCompletionQueue {
    /// Registers a CQ with the current runtime, which must have I/O enabled. If the CQ is
    /// registered already, this gives another handle to that.
    pub fn new(cq: &CompletionQueue) -> Result<Self> {
        let descriptor = cq.descriptor()?;
        let mut known = lock(&cq.1);
        if let Some(dispatcher) = known.upgrade() {
            return Ok(Self(dispatcher));
        }
        let descriptor = reactor::register(descriptor).in_order_to("register a CQ with tokio")?;
        let (routes, is_armed, changed, waiters) = Default::default();
        let dispatcher =
            Arc::new(Dispatcher { cq: cq.clone(), descriptor, routes, is_armed, changed, waiters });
        *known = Arc::downgrade(&dispatcher);
        Ok(Self(dispatcher))
    }

    /// The next completion, apart from those of an [`AsyncQueuePair`](super::AsyncQueuePair).
    /// Dropping the future loses none.
    pub async fn next(&self) -> Result<Completion> {
        self.0.wait_for(|routes| routes.others.pop_front()).await
    }
}

impl Dispatcher {
    pub(super) fn add(&self, qp: QpNum, mailbox: &Arc<Mutex<Mailbox>>) {
        let Routes { mailboxes, others } = &mut *lock(&self.routes);
        mailboxes.insert(qp, mailbox.clone());
        // Another task may have polled its first completions already.
        let (its, rest) = others.drain(..).partition::<VecDeque<_>, _>(|it| it.qp() == qp);
        its.into_iter().for_each(|completion| lock(mailbox).deliver(completion));
        *others = rest;
    }

    /// Forgets the mailbox of a destroyed QP, unless a new QP has its number by now.
    pub(super) fn remove(&self, qp: QpNum, mailbox: &Arc<Mutex<Mailbox>>) {
        let mailboxes = &mut lock(&self.routes).mailboxes;
        if mailboxes.get(&qp).is_some_and(|known| Arc::ptr_eq(known, mailbox)) {
            mailboxes.remove(&qp);
        }
    }

    /// Has every waiting task look again, and one of them arm the CQ.
    pub(super) fn wake_all(&self) {
        if self.waiters.load(SeqCst) != 0 {
            self.is_armed.store(false, SeqCst);
            self.changed.notify_waiters();
        }
    }

    /// Delivers completions until `take` finds what it wants, or the CQ is empty.
    pub(super) fn look<T>(
        &self,
        take: &mut impl FnMut(&mut Routes) -> Option<T>,
    ) -> Result<Option<T>> {
        let (mut routes, mut has_delivered) = (lock(&self.routes), false);
        let found = loop {
            if let Some(found) = take(&mut routes) {
                break Ok(Some(found));
            }
            match self.cq.poll() {
                Ok(Some(completion)) => match routes.mailboxes.get(&completion.qp()) {
                    Some(mailbox) => lock(mailbox).deliver(completion),
                    None => routes.others.push_back(completion),
                },
                Ok(None) => break Ok(None),
                Err(error) => break Err(error),
            }
            has_delivered = true;
        };
        drop(routes);
        if has_delivered || !matches!(found, Ok(None)) {
            self.wake_all();
        }
        found
    }

    pub(super) async fn wait_for<T>(
        &self,
        mut take: impl FnMut(&mut Routes) -> Option<T>,
    ) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        if let Some(found) = self.look(&mut take)? {
            return Ok(found);
        }
        let _waiter = Waiter::new(&self.waiters);
        // Arming spins briefly, which a new wait should do even if an older one is asleep.
        self.is_armed.store(false, SeqCst);
        loop {
            // The tasks that can run go before that spin.
            yield_once().await;
            let changed = self.changed.notified();
            if let Some(found) = self.look(&mut take)? {
                return Ok(found);
            }
            if !self.is_armed.swap(true, SeqCst) {
                self.cq.arm().inspect_err(|_| self.wake_all())?;
                if let Some(found) = self.look(&mut take)? {
                    return Ok(found);
                }
            }
            let (mut changed, mut readable) = (pin!(changed), pin!(self.descriptor.readable()));
            let woken = poll_fn(|cx| match changed.as_mut().poll(cx) {
                Poll::Ready(()) => Poll::Ready(None),
                Poll::Pending => readable.as_mut().poll(cx).map(Some),
            });
            if let Some(readiness) = woken.await {
                readiness.in_order_to("await a CQ")?.clear_ready();
                self.wake_all();
            }
        }
    }
}

struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Goes to the back of the run queue. tokio's own `yield_now` also makes a system call.
async fn yield_once() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl fmt::Debug for AsyncCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncCompletionQueue({})", self.0.cq.id())
    }
}
