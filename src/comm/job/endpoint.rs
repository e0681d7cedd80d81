//! The handle for messages to and from one rank.

use super::send::Envelope;
use crate::comm::transport::{Chunk, Context};
use crate::comm::{Counter, Job, Kinds, Message, Pool, Result, SendBuffer, State};
use crate::hw::MAX_MESSAGE;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

impl Job {
    /// The endpoint to a rank. It fails if that rank is unreachable, and does not connect.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        self.peer(rank)?;
        let pool = self.shared().lock().network.channel(rank)?.pool.clone();
        Ok(Endpoint { job: self.clone(), rank, pool })
    }
}

/// A handle for messages to and from one rank. Messages arrive once and in order.
#[derive(Clone)]
pub struct Endpoint {
    job: Job,
    rank: usize,
    pool: Arc<Pool>,
}

impl Endpoint {
    /// The rank at the other end.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its connection state.
    pub fn state(&self) -> State {
        let network = &mut self.job.shared().lock().network;
        network.existing(self.rank).map_or(State::Closed, |channel| channel.state)
    }

    /// [`Job::send`] to this rank.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<()> {
        self.job.send(self.rank, bytes)
    }

    /// [`Job::try_send`] to this rank.
    #[inline]
    pub fn try_send(&self, bytes: &[u8]) -> Result<()> {
        self.job.try_send(self.rank, bytes)
    }

    /// [`Job::recv_from`] this rank.
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.job.recv_from(self.rank)
    }

    /// As [`Self::recv`], but after `timeout` it gives `None`. Zero only polls.
    #[inline]
    pub fn recv_within(&self, timeout: Duration) -> Result<Option<Message>> {
        self.job.receive_within(Some(self.rank), timeout)
    }

    /// Memory for [`Self::send_buffer`], of under 4 GiB. It may hold an earlier message's bytes.
    pub fn buffer(&self, length: usize) -> Result<SendBuffer> {
        Ok(SendBuffer { buffer: Some(self.pool.take(length)?), pool: self.pool.clone() })
    }

    /// Sends a message from where it was built. One that is larger than a fragment, up to 1 GiB,
    /// is not copied: the NIC moves it straight to the memory that its receiver will get.
    pub fn send_buffer(&self, mut message: SendBuffer) -> Result<()> {
        let (job, length) = (&self.job, message.len());
        let is_worth_it = job.limits().largest_fragment_message() + 1..=MAX_MESSAGE as usize;
        let is_zero_copy = is_worth_it.contains(&length) && Arc::ptr_eq(&message.pool, &self.pool);
        let Some(buffer) = message.buffer.take_if(|_| is_zero_copy) else {
            return self.send(&message);
        };
        let to = Envelope { context: Context::PROGRAM, rank: self.rank, timeout: None };
        let begun = job.begin_rendezvous(to, length)?;
        let engine = &mut *job.shared().lock();
        let supplied = engine.resume(begun, |to| to.supply(begun.id, Chunk::Owned(buffer)));
        job.shared().drive(engine);
        supplied
    }

    /// Waits until the peer's NIC has accepted all that has been sent.
    pub fn flush(&self) -> Result<()> {
        self.job.shared().wait(|engine| engine.network.flush(self.rank))
    }

    /// Has a counter count these kinds for this rank, from now on.
    pub fn bind(&self, counter: &Counter, kinds: Kinds) -> Result<()> {
        let count = counter.count_for(&self.job)?;
        self.job.shared().lock().network.channel(self.rank)?.counters.bind(count, kinds);
        Ok(())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint(to rank {}, {:?})", self.rank, self.state())
    }
}
