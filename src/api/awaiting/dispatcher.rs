//! Shares one CQ, and its one descriptor, among any number of waiting tasks.

use super::mailbox::Mailbox;
use super::reactor;
use crate::{Completion, CompletionQueue};
use bnxt_re_backend::{OsContext, QpNum, Result};
use bnxt_re_os::{Barrier, BiasedLock};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, futures::Notified};
use tokio::task::coop;

/// The completions of QPs that have no mailbox.
type Unclaimed = VecDeque<Completion>;

pub struct Dispatcher {
    pub cq: CompletionQueue,
    descriptor: AsyncFd<OwnedFd>,
    /// Held from a poll until its completion is delivered, which keeps the completions in order.
    state: BiasedLock<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    mailboxes: BTreeMap<QpNum, Arc<BiasedLock<Mailbox>>>,
    unclaimed: Unclaimed,
    /// How many tasks have had to wait.
    waiters: usize,
    /// A task sleeps only while this is set. Whoever sets it arms the CQ and then polls it. Whoever
    /// may have used up that arming clears it, and wakes the rest.
    is_armed: bool,
}

/// What a task that has found nothing does before it looks again.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Yield,
    Arm,
    Sleep,
}

/// One wait by one task.
struct Wait<'a> {
    dispatcher: &'a Dispatcher,
    /// Whether it is among [`State::waiters`].
    is_counted: bool,
    step: Step,
}

impl Dispatcher {
    pub fn new(cq: &CompletionQueue) -> Result<Self> {
        let descriptor =
            reactor::register(cq.descriptor()?).in_order_to("register a CQ with tokio")?;
        let state = BiasedLock::new(State::default(), Barrier::new());
        Ok(Self { cq: cq.clone(), descriptor, state, changed: Notify::new() })
    }

    pub fn add(&self, qp: QpNum, mailbox: &Arc<BiasedLock<Mailbox>>) {
        let State { mailboxes, unclaimed, .. } = &mut *self.state.lock();
        mailboxes.insert(qp, mailbox.clone());
        // Another task may have polled its first completions already.
        let (its, rest) = unclaimed.drain(..).partition::<Unclaimed, _>(|it| it.qp() == qp);
        its.into_iter().for_each(|completion| mailbox.lock().deliver(completion));
        *unclaimed = rest;
    }

    /// Forgets the mailbox of a destroyed QP, unless a new QP has its number by now.
    pub fn remove(&self, qp: QpNum, mailbox: &Arc<BiasedLock<Mailbox>>) {
        let mailboxes = &mut self.state.lock().mailboxes;
        if mailboxes.get(&qp).is_some_and(|known| Arc::ptr_eq(known, mailbox)) {
            mailboxes.remove(&qp);
        }
    }

    /// Has every waiting task look again, and one of them arm the CQ.
    pub fn wake_all(&self) {
        self.state.lock().is_armed = false;
        self.changed.notify_waiters();
    }

    /// Delivers completions until `take` finds what it wants, or the CQ is empty.
    pub fn try_take<T>(
        &self,
        mut take: impl FnMut(&mut Unclaimed) -> Option<T>,
    ) -> Result<Option<T>> {
        let (found, has_news) = self.state.lock().drain(&self.cq, &mut take);
        if has_news {
            self.changed.notify_waiters();
        }
        found
    }

    /// As [`Self::try_take`], but waits until `take` finds something.
    pub async fn wait_for<T>(
        &self,
        mut take: impl FnMut(&mut Unclaimed) -> Option<T>,
    ) -> Result<T> {
        let mut wait = Wait { dispatcher: self, is_counted: false, step: Step::Sleep };
        if !coop::has_budget_remaining() {
            // The next task then sees that it has company, and yields before it spins.
            wait.join(&mut self.state.lock());
        }
        coop::consume_budget().await;
        loop {
            let changed = self.changed.notified();
            if let Some(found) = wait.look(&mut take)? {
                return Ok(found);
            }
            match wait.step {
                Step::Yield => yield_once().await,
                Step::Arm => self.cq.arm().inspect_err(|_| self.wake_all())?,
                Step::Sleep => self.sleep(changed).await?,
            }
        }
    }

    async fn sleep(&self, changed: Notified<'_>) -> Result<()> {
        let (mut changed, mut readable) = (pin!(changed), pin!(self.descriptor.readable()));
        let woken = poll_fn(|cx| match readable.as_mut().poll(cx) {
            Poll::Ready(readiness) => Poll::Ready(Some(readiness)),
            Poll::Pending => changed.as_mut().poll(cx).map(|()| None),
        });
        if let Some(readiness) = woken.await {
            readiness.in_order_to("await a CQ")?.clear_ready();
            self.wake_all();
        }
        Ok(())
    }
}

impl Wait<'_> {
    #[inline]
    fn join(&mut self, state: &mut State) {
        if !std::mem::replace(&mut self.is_counted, true) {
            state.waiters += 1;
            // Arming spins briefly, which a new wait should do even if an older one is asleep.
            state.is_armed = false;
        }
    }

    /// As [`Dispatcher::try_take`]. If it finds nothing, it chooses the next step.
    #[inline]
    fn look<T>(&mut self, take: &mut impl FnMut(&mut Unclaimed) -> Option<T>) -> Result<Option<T>> {
        let mut state = self.dispatcher.state.lock();
        let has_company = state.waiters > usize::from(self.is_counted);
        let (found, has_news) = state.drain(&self.dispatcher.cq, take);
        if matches!(found, Ok(None)) {
            self.join(&mut state);
            self.step = match self.step {
                _ if state.is_armed => Step::Sleep,
                // The other tasks go before the spin, so that their requests overlap.
                last if has_company && last != Step::Yield => Step::Yield,
                _ => Step::Arm,
            };
            state.is_armed |= self.step == Step::Arm;
        } else {
            state.waiters -= usize::from(std::mem::take(&mut self.is_counted));
        }
        drop(state);
        if has_company && has_news {
            self.dispatcher.changed.notify_waiters();
        }
        found
    }
}

impl State {
    /// Delivers completions until `take` finds what it wants, or the CQ is empty. Also says whether
    /// the other tasks must look again.
    #[inline]
    fn drain<T>(
        &mut self,
        cq: &CompletionQueue,
        take: &mut impl FnMut(&mut Unclaimed) -> Option<T>,
    ) -> (Result<Option<T>>, bool) {
        let mut has_delivered = false;
        let found = loop {
            if let Some(found) = take(&mut self.unclaimed) {
                break Ok(Some(found));
            }
            match cq.poll() {
                Ok(Some(completion)) => match self.mailboxes.get(&completion.qp()) {
                    Some(mailbox) => mailbox.lock().deliver(completion),
                    None => self.unclaimed.push_back(completion),
                },
                Ok(None) if !has_delivered => return (Ok(None), false),
                Ok(None) => break Ok(None),
                Err(error) => break Err(error),
            }
            has_delivered = true;
        };
        self.is_armed = false;
        (found, true)
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted {
            self.dispatcher.state.lock().waiters -= 1;
        }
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
