//! A QP on which each task awaits its own requests.

use super::AsyncCompletionQueue;
use super::mailbox::Mailbox;
use crate::{
    Completion, Connection, Destination, ProtectionDomain, QueuePair, Refused, Request, Source,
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
    // This field comes first, so that the QP has no completions left when its mailbox goes.
    qp: BiasedLock<QueuePair>,
    routing: Routing,
    pd: ProtectionDomain,
    connection: Option<Connection>,
    depth: u32,
    /// Queues the tasks that wait for room, so that only the first of them watches the CQ.
    reserving: tokio::sync::Mutex<()>,
}

/// A QP's mailbox, and the CQs that deliver to it.
struct Routing {
    number: QpNum,
    mailbox: Arc<BiasedLock<Mailbox>>,
    send_cq: AsyncCompletionQueue,
    recv_cq: AsyncCompletionQueue,
}

impl Drop for Routing {
    fn drop(&mut self) {
        for cq in [&self.send_cq, &self.recv_cq] {
            cq.0.remove(self.number, &self.mailbox);
        }
    }
}

impl AsyncQueuePair {
    /// Takes over a QP that is ready to send, with any receives that it has. Its CQs are registered
    /// as by [`AsyncCompletionQueue::new`].
    pub fn new(qp: QueuePair) -> Result<Self> {
        let (number, depth) = (qp.number(), qp.capabilities().max_send_wr);
        let barrier = Barrier::new();
        let routing = Routing {
            number,
            mailbox: Arc::new(BiasedLock::new(Mailbox::new(depth), barrier)),
            send_cq: AsyncCompletionQueue::new(qp.send_cq())?,
            recv_cq: AsyncCompletionQueue::new(qp.recv_cq())?,
        };
        for cq in [&routing.send_cq, &routing.recv_cq] {
            cq.0.add(number, &routing.mailbox);
        }
        let (pd, connection) = (qp.pd().clone(), qp.connection().cloned());
        let (qp, reserving) = (BiasedLock::new(qp, barrier), Default::default());
        Ok(Self(Arc::new(Shared { qp, routing, pd, connection, depth, reserving })))
    }

    /// Its number.
    pub fn number(&self) -> QpNum {
        self.0.routing.number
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
        let polled = || self.0.routing.send_cq.0.try_take(|_| self.try_reserve()).transpose();
        let full =
            || Error::SendQueueFull { qp: self.number(), outstanding: self.0.depth as usize };
        match self.try_reserve().map(Ok).or_else(polled).unwrap_or_else(|| Err(full())) {
            Ok(permit) => permit.post_send(request),
            Err(error) => Err(Refused { error, data: request.data.returned() }),
        }
    }

    /// Waits for room in the send queue, in the order of the calls. Dropping the future loses
    /// only its turn.
    pub async fn reserve(&self) -> Result<SendPermit<'_>> {
        let _turn = self.0.reserving.lock().await;
        self.0.routing.send_cq.0.wait_for(|_| self.try_reserve()).await
    }

    fn try_reserve(&self) -> Option<SendPermit<'_>> {
        let mut mailbox = self.0.routing.mailbox.lock();
        mailbox.room = mailbox.room.checked_sub(1)?;
        Some(SendPermit(self))
    }

    /// Takes the completions that have come for sends whose futures were dropped. They are kept
    /// until then, so a program that drops such futures should call this now and then.
    pub fn take_abandoned(&self) -> Result<Vec<Completion>> {
        let Routing { mailbox, send_cq, .. } = &self.0.routing;
        send_cq.0.try_take(|_| None::<()>)?;
        Ok(std::mem::take(&mut mailbox.lock().abandoned))
    }

    /// Posts a receive, whose completion [`Self::recv`] gives.
    pub fn post_recv<D: Destination>(&self, id: u64, into: D) -> Result<(), Refused<D>> {
        self.0.qp.lock().post_recv(id, into)
    }

    /// The completion of this QP's next receive, also if that was posted to an SRQ. Dropping the
    /// future loses none.
    pub async fn recv(&self) -> Result<Completion> {
        let Routing { mailbox, recv_cq, .. } = &self.0.routing;
        recv_cq.0.wait_for(|_| mailbox.lock().received.pop_front()).await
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
        let tag = shared.routing.mailbox.lock().expect(request.raw.id);
        request.raw.flags.insert(SendFlags::SIGNALLED);
        let posted = shared.qp.lock().post_send(request.id(tag));
        posted.inspect_err(|_| shared.routing.mailbox.lock().cancel(tag))?;
        // The request has the room now, and its completion gives it back.
        std::mem::forget(self);
        Ok(Posted { shared: shared.clone(), tag, is_taken: false }.completion())
    }
}

impl Drop for SendPermit<'_> {
    fn drop(&mut self) {
        let Routing { mailbox, send_cq, .. } = &self.0.0.routing;
        mailbox.lock().room += 1;
        send_cq.0.wake_all();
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
        let Routing { mailbox, send_cq, .. } = &self.shared.routing;
        let completion = send_cq.0.wait_for(|_| mailbox.lock().take(self.tag)).await?;
        self.is_taken = true;
        Ok(completion)
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if !self.is_taken {
            self.shared.routing.mailbox.lock().abandon(self.tag);
        }
    }
}
