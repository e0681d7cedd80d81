//! A QP on which each task awaits its own requests.

use super::AsyncCompletionQueue;
use super::mailbox::Mailbox;
use super::routing::Topic;
use crate::{
    Buffers, Completion, CompletionQueue, Connection, Destination, ProtectionDomain, QueuePair,
    Refused, Request, Source,
};
use bnxt_re_backend::{Error, QpNum, Result};
use bnxt_re_driver::SendFlags;
use bnxt_re_os::{Barrier, BiasedLock};
use std::fmt;
use std::sync::Arc;

/// A QP that tasks share, on which each send is a future of its own completion. Clones are handles
/// to the same QP, which is destroyed with the last handle or future.
///
/// Its CQs may be shared with other QPs, but must then be awaited and not polled.
///
/// ```
/// # use bnxt_re::{AsyncQueuePair, Device, Request};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> bnxt_re::Result<()> {
/// let pd = Device::private()?.alloc_pd()?;
/// let (a, b) = pd.connected_pair()?;
/// let (a, b) = (AsyncQueuePair::new(a)?, AsyncQueuePair::new(b)?);
///
/// b.post_recv(0, pd.buffer(64)?)?;
/// assert_eq!(a.post_send(Request::send(b"hello"))?.await?.ok()?.byte_len(), 5);
/// assert_eq!(b.recv().await?.ok()?.data(), b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct AsyncQueuePair(Arc<Shared>);

struct Shared {
    // This field comes first, so that the QP has no completions left when its mailboxes go.
    qp: BiasedLock<Option<QueuePair>>,
    sends: Subscription,
    /// It is `None` if the QP has one CQ.
    receives: Option<Subscription>,
    pd: ProtectionDomain,
    connection: Option<Connection>,
    depth: u32,
    /// Queues the tasks that wait for room, so that only the first of them watches the CQ.
    reserving: tokio::sync::Mutex<()>,
}

/// A QP's mailbox at one of its CQs.
struct Subscription {
    cq: AsyncCompletionQueue,
    number: QpNum,
    key: usize,
}

impl Subscription {
    fn new(cq: &CompletionQueue, qp: &QueuePair) -> Result<Self> {
        let (cq, number) = (AsyncCompletionQueue::new(cq)?, qp.number());
        let key = cq.0.with_routing(|routing| routing.add(number, qp.capabilities().max_send_wr));
        Ok(Self { cq, number, key })
    }

    #[inline]
    fn with_mailbox<R>(&self, act: impl FnOnce(&mut Mailbox) -> R) -> R {
        self.cq.0.with_routing(|routing| act(&mut routing.mailboxes[self.key]))
    }

    fn wait_for<T>(
        &self,
        topic: Topic,
        take: impl Fn(&mut Mailbox) -> Option<T>,
    ) -> impl Future<Output = Result<T>> {
        self.cq.0.wait_for(topic, move |routing| take(&mut routing.mailboxes[self.key]))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.cq.0.with_routing(|routing| routing.remove(self.number, self.key));
    }
}

impl Shared {
    #[inline]
    fn with_qp<R>(&self, act: impl FnOnce(&mut QueuePair) -> R) -> R {
        act(self.qp.lock().as_mut().expect("only the last handle destroys the QP"))
    }
}

impl AsyncQueuePair {
    /// Takes over a QP that is ready to send, with any receives that it has. Its CQs are registered
    /// as by [`AsyncCompletionQueue::new`].
    pub fn new(qp: QueuePair) -> Result<Self> {
        let sends = Subscription::new(qp.send_cq(), &qp)?;
        let recv_cq = Some(qp.recv_cq()).filter(|cq| !Arc::ptr_eq(&cq.1, &qp.send_cq().1));
        let receives = recv_cq.map(|cq| Subscription::new(cq, &qp)).transpose()?;
        let (pd, connection, depth) =
            (qp.pd().clone(), qp.connection().cloned(), qp.capabilities().max_send_wr);
        let (qp, reserving) = (BiasedLock::new(Some(qp), Barrier::new()), Default::default());
        Ok(Self(Arc::new(Shared { qp, sends, receives, pd, connection, depth, reserving })))
    }

    /// If this is the last handle and no send's future is left, destroys the QP and returns the buffers
    /// that no task has taken. Dropping it would free them, so an SRQ's would never be posted again.
    pub fn destroy(self) -> Option<Buffers> {
        let Shared { qp, sends, receives, .. } = &Arc::into_inner(self.0)?;
        let outstanding = qp.lock().take()?.destroy();
        let mailboxes = std::iter::once(sends).chain(receives).map(|subscription| {
            subscription.with_mailbox(|mailbox| std::mem::replace(mailbox, Mailbox::new(0)))
        });
        let completed =
            mailboxes.flat_map(Mailbox::into_completions).flat_map(Completion::into_all_buffers);
        Some(completed.chain(outstanding).collect())
    }

    /// Its number.
    pub fn number(&self) -> QpNum {
        self.0.sends.number
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Its connection, if that was made by address.
    pub fn connection(&self) -> Option<&Connection> {
        self.0.connection.as_ref()
    }

    /// Posts a request at once, and returns a future of its completion. The request is always
    /// signalled. If the send queue is full it is refused: [`Self::reserve`] waits for room.
    ///
    /// Dropping the future does not stop the request. Its completion, with its buffers, is then
    /// kept for [`Self::take_abandoned`].
    pub fn post_send<D: Source>(
        &self,
        request: Request<D>,
    ) -> Result<impl Future<Output = Result<Completion>> + Send + use<D>, Refused<D::Returned>>
    {
        // Abandoned requests give up their places only when some task polls the CQ.
        let Subscription { cq, key, .. } = &self.0.sends;
        let reserved = cq.0.try_take(|routing| routing.mailboxes[*key].reserve());
        let full =
            || Error::SendQueueFull { qp: self.number(), outstanding: self.0.depth as usize };
        match reserved.and_then(|reserved| reserved.ok_or_else(full)) {
            Ok(()) => SendPermit(self).post_send(request),
            Err(error) => Err(Refused { error, data: request.data.returned() }),
        }
    }

    /// Waits for room in the send queue, in the order of the calls. Dropping the future loses
    /// only its turn.
    pub async fn reserve(&self) -> Result<SendPermit<'_>> {
        let _turn = self.0.reserving.lock().await;
        self.0.sends.wait_for(Topic::Room(self.0.sends.key), Mailbox::reserve).await?;
        Ok(SendPermit(self))
    }

    /// Takes the completions that have come for sends whose futures were dropped. They are kept
    /// until then, so a program that drops such futures should call this now and then.
    pub fn take_abandoned(&self) -> Result<Vec<Completion>> {
        self.0.sends.cq.0.try_take(|_| None::<()>)?;
        Ok(self.0.sends.with_mailbox(|mailbox| std::mem::take(&mut mailbox.abandoned)))
    }

    /// Posts a receive, whose completion [`Self::recv`] gives.
    pub fn post_recv<D: Destination>(&self, id: u64, into: D) -> Result<(), Refused<D>> {
        self.0.with_qp(|qp| qp.post_recv(id, into))
    }

    /// The completion of this QP's next receive, also if that was posted to an SRQ. Dropping the
    /// future loses none.
    pub async fn recv(&self) -> Result<Completion> {
        let receives = self.0.receives.as_ref().unwrap_or(&self.0.sends);
        receives
            .wait_for(Topic::Receive(receives.key), |mailbox| mailbox.received.pop_front())
            .await
    }
}

impl fmt::Debug for AsyncQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncQueuePair({})", self.number())
    }
}

/// Room for one request in a send queue. Dropping it gives the room back.
#[derive(Debug)]
#[must_use = "call `post_send`"]
pub struct SendPermit<'a>(&'a AsyncQueuePair);

impl SendPermit<'_> {
    /// As [`AsyncQueuePair::post_send`], in the room that was reserved.
    pub fn post_send<D: Source>(
        self,
        mut request: Request<D>,
    ) -> Result<impl Future<Output = Result<Completion>> + Send + use<D>, Refused<D::Returned>>
    {
        let shared = &self.0.0;
        let tag = shared.sends.with_mailbox(|mailbox| mailbox.expect(request.raw.id));
        request.raw.flags.insert(SendFlags::SIGNALLED);
        let posted = shared.with_qp(|qp| qp.post_send(request.id(tag)));
        posted.inspect_err(|_| shared.sends.with_mailbox(|mailbox| mailbox.cancel(tag)))?;
        // The request has the room now, and its completion gives it back.
        std::mem::forget(self);
        Ok(Posted { shared: shared.clone(), tag, is_taken: false }.completion())
    }
}

impl Drop for SendPermit<'_> {
    fn drop(&mut self) {
        let Subscription { cq, key, .. } = &self.0.0.sends;
        cq.0.with_routing(|routing| {
            routing.mailboxes[*key].room += 1;
            routing.wake(Topic::Room(*key));
        });
    }
}

/// A send whose completion has not been taken.
struct Posted {
    shared: Arc<Shared>,
    tag: u64,
    is_taken: bool,
}

impl Posted {
    async fn completion(mut self) -> Result<Completion> {
        let (sends, tag) = (&self.shared.sends, self.tag);
        let completion =
            sends.wait_for(Topic::Send(sends.key, tag), |mailbox| mailbox.take(tag)).await?;
        self.is_taken = true;
        Ok(completion)
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if !self.is_taken {
            self.shared.sends.with_mailbox(|mailbox| mailbox.abandon(self.tag));
        }
    }
}
