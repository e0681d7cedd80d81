//! Receiving messages.

use crate::comm::progress::{Engine, RingPoll};
use crate::comm::{Job, Message, Result};
use std::time::{Duration, Instant};

impl Job {
    /// Waits for a message from any rank.
    ///
    /// The death of a connected rank is reported once, after its messages. Once every other rank
    /// has gone, it fails with [`Error::Alone`](crate::comm::Error::Alone).
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.receive(None)
    }

    /// As [`Self::recv`], but after `timeout` it gives `None`. Zero only polls.
    #[inline]
    pub fn recv_within(&self, timeout: Duration) -> Result<Option<Message>> {
        self.receive_within(None, timeout)
    }

    /// Waits for a message from one rank. If that rank has gone, it fails once all of its messages
    /// have been received.
    #[inline]
    pub fn recv_from(&self, rank: usize) -> Result<Message> {
        self.receive(Some(rank))
    }

    #[inline(always)]
    fn receive(&self, from: Option<usize>) -> Result<Message> {
        loop {
            if let Some(message) = self.take(from) {
                return Ok(message);
            }
            match self.shared().spin_on_rings() {
                RingPoll::Progressed => continue,
                RingPoll::Written(rank) if from.is_none_or(|from| from == rank) => {
                    if let Some(message) = self.shared().take_from_ring(rank) {
                        return Ok(message);
                    }
                }
                _ => {}
            }
            self.await_message(from, None)?;
        }
    }

    #[inline(always)]
    pub(super) fn receive_within(
        &self,
        from: Option<usize>,
        timeout: Duration,
    ) -> Result<Option<Message>> {
        let mut start = None;
        loop {
            if let Some(message) = self.take(from) {
                return Ok(Some(message));
            }
            // Wait only for the time that is left, since another thread may have taken the last
            // message.
            let left = match timeout {
                Duration::ZERO => timeout,
                _ => timeout.saturating_sub(start.get_or_insert_with(Instant::now).elapsed()),
            };
            if !self.await_message(from, Some(left))? {
                return Ok(None);
            }
        }
    }

    #[inline(always)]
    fn take(&self, from: Option<usize>) -> Option<Message> {
        self.shared().without_progress(
            #[inline(always)]
            |Engine { network, .. }| {
                let rank = from.or_else(|| network.next_ready())?;
                network.take(rank)
            },
        )
    }

    /// Waits for a message, and returns `false` on a timeout. Another thread may take the message
    /// first.
    #[inline(never)]
    fn await_message(&self, from: Option<usize>, timeout: Option<Duration>) -> Result<bool> {
        let shared = self.shared();
        Ok(shared.wait_for(timeout, |engine| engine.network.expect(from)).transpose()?.is_some())
    }
}
