//! The calls that post work requests. They are `unsafe` because the device trusts the addresses
//! in a request's scatter entries, within the regions that their keys name.
#![allow(unsafe_code)]

use super::{Payload, Qp, ReceiveQueue, Refused, SendQueue, SendRequest, SrqChain, Token};
use bnxt_re_backend::Error;

impl<T: Token> SendQueue<T> {
    /// Posts one request and rings the doorbell, as `ibv_post_send` does. A refusal returns
    /// `data`, and leaves the queue unchanged.
    ///
    /// # Safety
    /// The device uses the memory that `data`'s scatter entries name until the request's token
    /// comes back: in a completion, or from resetting or destroying the QP. Until then, no Rust
    /// reference may cover bytes that the request writes, and no mutable one bytes that it
    /// reads. The same holds for the bytes that a bind opens to peers, while the window is bound.
    #[inline(always)]
    pub unsafe fn post_send<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        self.enqueue(request, data)?;
        self.ring_doorbell();
        Ok(())
    }

    /// The fast path of [`Self::post_send`] alone, which calls nothing but the doorbell. Any
    /// request that it does not handle is returned, with the queue unchanged.
    ///
    /// # Safety
    /// As for [`Self::post_send`].
    #[inline(always)]
    pub unsafe fn post_send_fast<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        self.enqueue_fast(request, data)?;
        self.ring_doorbell();
        Ok(())
    }

    /// Starts a chain of requests that share one doorbell.
    pub fn chain(&mut self) -> SendChain<'_, T> {
        SendChain { queue: self, accepted: 0 }
    }
}

/// Send requests that share one doorbell, which rings when the chain is dropped.
pub struct SendChain<'a, T: Token> {
    queue: &'a mut SendQueue<T>,
    accepted: usize,
}

impl<T: Token> SendChain<'_, T> {
    /// Adds a request. A refusal does not undo the requests before it.
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn push<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        self.queue.enqueue(request, data)?;
        self.accepted += 1;
        Ok(())
    }

    /// How many requests have been accepted, which is also the index of one just refused.
    pub fn accepted(&self) -> usize {
        self.accepted
    }
}

impl<T: Token> Drop for SendChain<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.accepted != 0 {
            self.queue.ring_doorbell();
        }
    }
}

impl<T: Token> ReceiveQueue<T> {
    /// Posts one receive and rings the doorbell, as `ibv_post_recv` does. A refusal returns
    /// `data`, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        // SAFETY: the caller's promise.
        unsafe { self.push(id, data) }?;
        self.ring_doorbell();
        Ok(())
    }

    /// The fast path of [`Self::post_recv`] alone, which makes no call. It handles a valid
    /// receive of one scatter entry, and returns any other. After `Ok(true)`, the caller must
    /// still call [`Self::ring_doorbell`].
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`].
    #[inline]
    pub unsafe fn post_recv_fast<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<bool, P> {
        self.enqueue_fast(id, data).map(|tail| self.latch(tail))
    }

    /// Adds a receive, which the device does not see before [`Self::ring_doorbell`].
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn push<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        let Err(data) = self.enqueue_fast(id, data) else { return Ok(()) };
        std::hint::cold_path();
        self.enqueue_slow(id, data)
    }
}

impl<T: Token> Qp<T> {
    /// As [`ReceiveQueue::post_recv`], but a QP that is on an SRQ refuses it.
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        match &mut self.receive {
            // SAFETY: the caller's promise.
            Some(queue) => unsafe { queue.post_recv(id, data) },
            None => Err(Refused {
                error: self.send.refuse_for_qp("post_recv", Error::RECEIVES_FROM_SRQ),
                data,
            }),
        }
    }
}

impl<T: Token> SrqChain<'_, T> {
    /// Adds a receive, as `ibv_post_srq_recv` does. A refusal does not undo those before it.
    ///
    /// # Safety
    /// As for [`SendQueue::post_send`]. Dropping the SRQ also ends the device's use of the memory.
    #[inline]
    pub unsafe fn push<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        self.enqueue(id, data)
    }
}
