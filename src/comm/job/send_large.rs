//! The calling thread's side of a rendezvous send: starting it, and supplying its bytes.

use super::send::Envelope;
use crate::BorrowedRegion;
use crate::comm::progress::Engine;
use crate::comm::transport::{Channel, Chunk, MAX_CHUNKS};
use crate::comm::{Error, Failure, Job, Pool, Result, ranges};
use std::ops::Range;

/// Identifies a large message. `id` is valid only on the stream with this number.
#[derive(Clone, Copy)]
pub struct RendezvousId {
    rank: usize,
    stream: u64,
    pub id: u32,
}

impl Engine {
    /// Runs `act` on the channel of a large message, unless its stream has ended.
    pub(super) fn resume<R>(
        &mut self,
        RendezvousId { rank, stream, .. }: RendezvousId,
        act: impl FnOnce(&mut Channel) -> Result<R, Failure>,
    ) -> Result<R> {
        let channel = self.network.channel(rank)?;
        match channel.outcome_of(stream) {
            None => self.network.with(rank, act),
            Some(outcome) => outcome
                .and(channel.check())
                .and(Err(Error::Peer { rank, cause: Failure::Released })),
        }
    }
}

impl Job {
    /// Waits for room, and sends the request for a large message.
    pub(super) fn begin_rendezvous(&self, to: Envelope, length: usize) -> Result<RendezvousId> {
        let Envelope { context, rank, timeout } = to;
        let begun = self.shared().wait_for(timeout, |engine| {
            let begin = |to: &mut Channel| {
                let id = to.has_room(context).then(|| to.begin_rendezvous(context, length));
                Ok(id.transpose()?.map(|id| RendezvousId { rank, stream: to.ends, id }))
            };
            engine.network.with(rank, begin).transpose()
        });
        begun.unwrap_or(Err(Error::Full { rank }))
    }

    #[inline(never)]
    pub(super) fn send_large(&self, to: Envelope, bytes: &[u8]) -> Result<()> {
        let message = self.begin_rendezvous(to, bytes.len())?;
        let (limits, may_wait) = (self.limits(), to.timeout.is_none());
        // A message this long waits for its receiver anyway, so a copy would gain nothing.
        if may_wait && bytes.len() > MAX_CHUNKS * limits.max_bytes {
            let pool = self.shared().lock().network.channel(to.rank)?.pool.clone();
            let send = |region: &BorrowedRegion| self.send_borrowed(message, bytes.len(), region);
            if let Ok(is_sent) = pool.register_optional(|pd| pd.with_registered(bytes, send))
                && is_sent?
            {
                return Ok(());
            }
        }
        let copy = |pool: &Pool, range: Range<usize>| pool.copy(&bytes[range]).map(Chunk::Owned);
        self.supply(message, ranges(bytes.len(), limits.max_bytes), may_wait, copy)
    }

    /// WRITEs a large message from the caller's memory, and waits until the WRITEs have completed.
    /// Returns `false` if the receiver has no registered destination, so that nothing was sent.
    fn send_borrowed(
        &self,
        message: RendezvousId,
        length: usize,
        region: &BorrowedRegion,
    ) -> Result<bool> {
        // Use several chunks, so that their completions keep the waiting thread from sleeping.
        let parts = ranges(length, self.limits().rendezvous_threshold());
        self.supply(message, parts, true, |_, part| {
            Ok(Chunk::Borrowed(region.slice(part.clone()), part.len()))
        })?;
        self.shared().wait(|engine| {
            let channel = engine.network.existing(message.rank)?;
            if let Some(outcome) = channel.outcome_of(message.stream) {
                return Some(outcome.map(|()| true));
            }
            let rendezvous = &channel.stream.outgoing.rendezvous;
            (!rendezvous.has_borrowed(message.id)).then(|| Ok(!rendezvous.is_open(message.id)))
        })
    }

    /// Supplies a large message to its channel, as one chunk for each range in `parts`.
    fn supply(
        &self,
        message: RendezvousId,
        parts: impl Iterator<Item = Range<usize>>,
        may_wait: bool,
        chunk: impl Fn(&Pool, Range<usize>) -> crate::Result<Chunk>,
    ) -> Result<()> {
        let mut parts = parts.peekable();
        self.shared().wait(|engine| {
            let supplied = engine.resume(message, |to| {
                while let Some(part) = parts.next_if(|_| !may_wait || to.wants_chunk()) {
                    to.supply(message.id, chunk(&to.pool, part)?)?;
                }
                Ok(parts.peek().is_none().then_some(()))
            });
            supplied.transpose()
        })
    }
}
