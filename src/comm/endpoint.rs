//! Sending and receiving messages.

use super::engine::Engine;
use super::progress::Watched;
use super::transport::{Channel, Context, PIECES_AT_ONCE, Piece, Pool};
use super::{Counter, Error, Failure, Job, Kinds, Message, Result, SendBuffer, State};
use crate::api::Loan;
use crate::hw::MAX_MESSAGE;
use std::fmt;
use std::slice::Chunks;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A large message that has been announced. Its number means nothing on a later stream.
#[derive(Clone, Copy)]
struct Announced {
    rank: usize,
    stream: u64,
    id: u32,
}

impl Engine {
    /// Acts on the channel of a large message, unless its stream has ended.
    fn resume<R>(
        &mut self,
        Announced { rank, stream, .. }: Announced,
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

    /// Whether a message to a rank can be begun.
    #[inline(always)]
    fn has_room(&mut self, rank: usize, context: Context) -> Result<bool> {
        Ok(self.network.open(rank)?.has_room(context))
    }
}

impl Job {
    /// The way to a rank. It fails if that rank is unreachable, and connects nothing.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        self.peer(rank)?;
        let pool = self.core().lock().network.channel(rank)?.pool.clone();
        Ok(Endpoint { job: self.clone(), rank, pool })
    }

    /// Sends `bytes`, waiting while the queue to that rank is full. A message of over eight
    /// maximum-size fragments is not copied: the call waits until it has been written to that
    /// rank. As for any other, only [`Endpoint::flush`] confirms its delivery.
    ///
    /// The first message of a burst leaves at once. In a quick stream the others are coalesced:
    /// they leave when a fragment is full, at the next call that waits or polls, or within two
    /// milliseconds.
    #[inline]
    pub fn send(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        self.send_in(Context::PROGRAM, rank, bytes, None)
    }

    /// As [`Self::send`], but it never waits. A full queue gives [`Error::Full`].
    #[inline]
    pub fn try_send(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        self.send_in(Context::PROGRAM, rank, bytes, Some(Duration::ZERO))
    }

    #[inline(always)]
    pub(super) fn send_in(
        &self,
        context: Context,
        rank: usize,
        bytes: &[u8],
        patience: Option<Duration>,
    ) -> Result<()> {
        let joined = self.core().at_once(
            #[inline(always)]
            |engine| engine.network.existing(rank)?.join_draft(context, bytes, engine.turns),
        );
        joined.map_or_else(|| self.send_alone(context, rank, bytes, patience), Ok)
    }

    #[inline(never)]
    fn send_alone(
        &self,
        context: Context,
        rank: usize,
        bytes: &[u8],
        patience: Option<Duration>,
    ) -> Result<()> {
        if bytes.len() > self.limits().largest_unannounced_message() {
            return self.send_large(context, rank, bytes, patience);
        }
        let core = self.core();
        let sent = core.wait_for(
            patience,
            #[inline(always)]
            |engine| {
                let turn = engine.turns;
                let channel = match engine.network.open(rank) {
                    Ok(channel) => Some(channel).filter(|channel| channel.has_room(context))?,
                    Err(error) => return Some(Err(error)),
                };
                let fragments = channel.stream.outgoing.fragments;
                let sent = channel.send_message(context, bytes, turn);
                let is_due = channel.stream.outgoing.fragments != fragments && channel.is_laden();
                let sent = engine.network.settle(rank, sent);
                if is_due {
                    core.reap(engine);
                }
                Some(sent)
            },
        );
        if let Some(sent) = sent { sent } else { Err(Error::Full { rank }) }
    }

    /// Waits for room, and gives a large message its place and its number.
    fn announce(
        &self,
        context: Context,
        rank: usize,
        length: usize,
        patience: Option<Duration>,
    ) -> Result<Announced> {
        let announced = self.core().wait_for(patience, |engine| {
            let room = engine.has_room(rank, context).map(|room| room.then_some(())).transpose()?;
            let announce = |to: &mut Channel| {
                Ok(Announced { rank, stream: to.ends, id: to.announce(context, length)? })
            };
            Some(room.and_then(|()| engine.network.with(rank, announce)))
        });
        announced.unwrap_or(Err(Error::Full { rank }))
    }

    #[inline(never)]
    fn send_large(
        &self,
        context: Context,
        rank: usize,
        bytes: &[u8],
        patience: Option<Duration>,
    ) -> Result<()> {
        let message = self.announce(context, rank, bytes.len(), patience)?;
        let (limits, may_wait) = (self.limits(), patience.is_none());
        // One so long waits for its receiver in any case.
        if may_wait && bytes.len() > PIECES_AT_ONCE * limits.max_bytes {
            let pool = self.core().lock().network.channel(rank)?.pool.clone();
            if let Ok(sent) = pool.pd.lend(bytes, |loan| self.send_lent(message, bytes, loan)) {
                return sent;
            }
        }
        let copy = |pool: &Pool, part: &[u8]| pool.copy(part).map(Piece::Owned);
        self.supply(message, bytes.chunks(limits.max_bytes), may_wait, copy)
    }

    /// Writes a large message from where it is, and waits until the device has done so.
    fn send_lent(&self, message: Announced, bytes: &[u8], loan: &Loan) -> Result<()> {
        // Each part's completion shows the waiting thread that something is happening.
        let parts = bytes.chunks(self.limits().largest_unannounced_message());
        self.supply(message, parts, true, |_, part| Ok(Piece::Lent(loan.excerpt(part))))?;
        self.core().wait(|engine| {
            let channel = engine.network.existing(message.rank)?;
            let is_written = !channel.stream.outgoing.transfers.has_lent(message.id);
            channel.outcome_of(message.stream).or(is_written.then_some(Ok(())))
        })
    }

    /// Hands over a large message, with a piece for each of its parts.
    fn supply(
        &self,
        message: Announced,
        parts: Chunks<'_, u8>,
        may_wait: bool,
        piece: impl Fn(&Pool, &[u8]) -> crate::Result<Piece>,
    ) -> Result<()> {
        let mut parts = parts.peekable();
        self.core().wait(|engine| {
            let supplied = engine.resume(message, |to| {
                while let Some(part) = parts.next_if(|_| !may_wait || to.wants_piece()) {
                    to.supply(message.id, piece(&to.pool, part)?)?;
                }
                Ok(parts.peek().is_none().then_some(()))
            });
            supplied.transpose()
        })
    }

    /// Waits for a message from any rank.
    ///
    /// The death of a connected rank is reported once, after its messages. Once every other rank
    /// has gone, it fails with [`Error::Alone`].
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.receive(None)
    }

    /// As [`Self::recv`], but after `timeout` it gives `None`. Zero only polls.
    #[inline]
    pub fn recv_within(&self, timeout: Duration) -> Result<Option<Message>> {
        self.receive_within(None, timeout)
    }

    /// Waits for a message from one rank. If that has gone, it fails once all that came from it
    /// has been received.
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
            match self.core().watch_rings() {
                Watched::Moved => continue,
                Watched::Written(rank) if from.is_none_or(|from| from == rank) => {
                    if let Some(message) = self.core().take_written(rank) {
                        return Ok(message);
                    }
                }
                _ => {}
            }
            self.await_message(from, None)?;
        }
    }

    #[inline(always)]
    fn receive_within(&self, from: Option<usize>, timeout: Duration) -> Result<Option<Message>> {
        let mut start = None;
        loop {
            if let Some(message) = self.take(from) {
                return Ok(Some(message));
            }
            // Another thread may take the message that ends a wait.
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
        self.core().at_once(
            #[inline(always)]
            |Engine { network, .. }| {
                let rank = from.or_else(|| network.next_ready())?;
                network.take(rank)
            },
        )
    }

    /// Says whether a message may have come in time.
    #[inline(never)]
    fn await_message(&self, from: Option<usize>, timeout: Option<Duration>) -> Result<bool> {
        let core = self.core();
        Ok(core.wait_for(timeout, |engine| engine.network.expect(from)).transpose()?.is_some())
    }
}

/// The way to one rank. Messages arrive once and in order.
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

    /// How far it has got with connecting.
    pub fn state(&self) -> State {
        let network = &mut self.job.core().lock().network;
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
        let can_lend = is_worth_it.contains(&length) && Arc::ptr_eq(&message.pool, &self.pool);
        let Some(buffer) = message.buffer.take_if(|_| can_lend) else { return self.send(&message) };
        let announced = job.announce(Context::PROGRAM, self.rank, length, None)?;
        let engine = &mut *job.core().lock();
        let supplied = engine.resume(announced, |to| to.supply(announced.id, Piece::Owned(buffer)));
        job.core().drive(engine);
        supplied
    }

    /// Waits until the peer's NIC has accepted all that has been sent.
    pub fn flush(&self) -> Result<()> {
        self.job.core().wait(|engine| engine.network.flush(self.rank))
    }

    /// Has a counter count these kinds for this rank, from now on.
    pub fn bind(&self, counter: &Counter, kinds: Kinds) -> Result<()> {
        let count = counter.count_for(&self.job)?;
        self.job.core().lock().network.channel(self.rank)?.counters.bind(count, kinds);
        Ok(())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint(to rank {}, {:?})", self.rank, self.state())
    }
}
