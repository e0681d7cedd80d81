//! Coalescing records into fragments.

use super::burst::BurstDetector;
use super::inbox::charge;
use super::rendezvous::RendezvousSends;
use super::ring::RingWriter;
use super::{
    CONTROL_BYTES, Channel, Context, Control, Kind, SendPath, Trailer, WORD, WireRecord, Work,
};
use crate::Buffer;
use crate::comm::{Failure, Limits, OpCounts};
use std::time::Instant;

/// The outstanding requests at which a sender polls its CQ, so that it reuses a few cached buffers.
const POLL_LOAD: usize = 3;
#[derive(Default)]
pub struct Outgoing {
    /// The open fragment, which is the eager one that is being filled, and the bytes in it.
    pub open_fragment: Option<Buffer>,
    pub open_bytes: usize,
    /// Buffers for later fragments, kept while the peer has a ring. Taking the pool's lock would
    /// stall until the last fragment's stores had reached the peer's core.
    pub spare: Vec<Buffer>,
    pub open_counts: OpCounts,
    /// Whether the open fragment holds a message that is being coalesced with later ones.
    pub is_batching: bool,
    /// Fragments that have been given a sequence number.
    pub fragments: u64,
    /// How many fragments the peer must accept for no message or operation to be lost, and how many
    /// its NIC is known to have.
    pub needed: u64,
    pub confirmed: u64,
    /// For each path, the fragments that the peer has room for.
    pub credits: [u8; 3],
    /// For each path, the credits to return to the peer.
    pub owed: [u8; 3],
    /// The charge for the messages that the peer's program has not received.
    pub unreceived: usize,
    pub ring: RingWriter,
    pub rendezvous: RendezvousSends,
    burst: BurstDetector,
    has_aborted: bool,
}

impl Outgoing {
    pub fn new(limits: &Limits) -> Self {
        let credits = SendPath::ALL.map(|path| path.credits(limits));
        Self { credits, ring: RingWriter::new(limits), ..Self::default() }
    }

    pub fn has_unconfirmed_data(&self) -> bool {
        self.needed > self.confirmed || !self.rendezvous.is_empty()
    }

    pub fn next_sequence(&mut self) -> u32 {
        self.fragments += 1;
        Trailer::sequence_of(self.fragments - 1)
    }
}

impl Channel {
    /// Whether both backlogs are below their limit.
    pub fn has_backlog_room(&self) -> bool {
        let [eager, max] = &self.stream.connections;
        eager.backlog.len().max(max.backlog.len()) < self.max_backlog
    }

    /// Whether a message of any size can be begun.
    #[inline]
    pub fn has_room(&self, context: Context) -> bool {
        let outgoing = &self.stream.outgoing;
        // A collective call must not wait behind messages that the program has yet to receive.
        (outgoing.unreceived < self.limits.unreceived_bytes || context != Context::PROGRAM)
            && self.has_backlog_room()
            && outgoing.rendezvous.has_room()
            && !self.is_ending()
    }

    /// Whether this side has sent `Disconnect`, so that a message must wait for the next stream.
    fn is_ending(&self) -> bool {
        self.stream.is_closing || self.stream.release.sent_at.is_some()
    }

    pub fn has_open_fragment(&self) -> bool {
        self.stream.outgoing.open_bytes != 0
    }

    /// Whether a new fragment would only join a backlog, so that the open one may as well grow.
    pub fn is_backed_up(&self) -> bool {
        let eager = &self.stream.connections[SendPath::Eager as usize];
        !eager.is_open || !eager.backlog.is_empty()
    }

    /// Whether a fragment is waiting for a credit or a token.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.stream.connections.iter().any(|connection| !connection.backlog.is_empty())
    }

    /// Whether polling the CQ would probably recover credits, tokens or buffers that are needed.
    pub fn should_poll(&self) -> bool {
        self.has_backlog() || self.stream.connections[SendPath::Eager as usize].load() >= POLL_LOAD
    }

    /// Charges a message, and returns what the completion of its last fragment should count.
    #[inline]
    pub(super) fn begin_message(&mut self, context: Context, length: usize) -> OpCounts {
        if context != Context::PROGRAM {
            return OpCounts::NONE;
        }
        self.stream.outgoing.unreceived += charge(length);
        self.counters.wanted(OpCounts::SEND)
    }

    /// The fast path of a send: adds a message to the open fragment, if it fits and is part of a
    /// stream.
    #[inline(always)]
    pub fn try_coalesce(&mut self, context: Context, bytes: &[u8], pass: u32) -> Option<()> {
        let outgoing = &mut self.stream.outgoing;
        let (at, size) = (outgoing.open_bytes, WireRecord::size(bytes.len()));
        // A fragment that is batching has passed the other checks for room, and is listed to be
        // sent.
        if !outgoing.is_batching
            || !outgoing.burst.is_steady(pass)
            || context != Context::PROGRAM
            || outgoing.unreceived >= self.limits.unreceived_bytes
        {
            return None;
        }
        let room = &mut outgoing.open_fragment.as_mut()?.get_mut(at..at + size + WORD)?[..size];
        WireRecord::write(room, Kind::MESSAGE, context, bytes, &[]);
        outgoing.open_bytes += size;
        let counts = self.begin_message(context, bytes.len());
        self.stream.outgoing.open_counts += counts;
        Some(())
    }

    /// Sends a message that needs no rendezvous. `pass` is the engine's count of progress passes.
    #[inline]
    pub fn send_message(
        &mut self,
        context: Context,
        bytes: &[u8],
        pass: u32,
    ) -> Result<(), Failure> {
        let counts = self.begin_message(context, bytes.len());
        if bytes.len() > self.limits.largest_eager_message() {
            let fits = bytes.len() <= self.limits.largest_fragment_message();
            return match self.stream.outgoing.ring.at {
                None if fits => self.send_on_max(Kind::MESSAGE, context, [bytes, &[]], counts),
                _ => self.send_in_parts(context, bytes, counts),
            };
        }
        self.append_data(Kind::MESSAGE, context, [bytes, &[]], counts)?;
        if self.stream.outgoing.burst.should_coalesce(pass, bytes.len()) || self.is_backed_up() {
            self.stream.outgoing.is_batching = true;
            return Ok(());
        }
        if self.stream.outgoing.burst.wants_post_time() {
            return self.close_fragment_timed();
        }
        self.close_fragment()
    }

    #[cold]
    fn close_fragment_timed(&mut self) -> Result<(), Failure> {
        let (start, outcome) = (Instant::now(), self.close_fragment());
        self.stream.outgoing.burst.note_post_time(start.elapsed());
        outcome
    }

    /// Sends the message that aborts collective calls, at most once in a stream. Returns `None` if
    /// the stream is ending. The message ignores flow control, and losing it is not a loss of data.
    pub fn send_abort(&mut self, bytes: &[u8]) -> Result<Option<()>, Failure> {
        if self.is_ending() {
            return Ok(None);
        }
        if !std::mem::replace(&mut self.stream.outgoing.has_aborted, true) {
            let needed = self.stream.outgoing.needed;
            let sent =
                self.send_message(Context::ABORT, bytes, 0).and_then(|()| self.close_fragment());
            self.stream.outgoing.needed = needed;
            sent?;
        }
        Ok(Some(()))
    }

    #[inline(always)]
    fn append(&mut self, kind: Kind, context: Context, parts: [&[u8]; 2]) -> Result<(), Failure> {
        let size = WireRecord::size(parts[0].len() + parts[1].len());
        if self.stream.outgoing.open_bytes + size + WORD > self.limits.eager_bytes {
            self.close_fragment()?;
        }
        let outgoing = &mut self.stream.outgoing;
        let open_fragment = match &mut outgoing.open_fragment {
            Some(open_fragment) => open_fragment,
            none => none.insert(match outgoing.spare.pop() {
                Some(spare) => spare,
                None => self.pool.take(self.limits.eager_bytes)?,
            }),
        };
        let room = &mut open_fragment[outgoing.open_bytes..][..size];
        WireRecord::write(room, kind, context, parts[0], parts[1]);
        outgoing.open_bytes += size;
        Ok(())
    }

    /// Adds to the open fragment a record whose loss counts as a loss of data.
    #[inline(always)]
    pub fn append_data(
        &mut self,
        kind: Kind,
        context: Context,
        parts: [&[u8]; 2],
        counts: OpCounts,
    ) -> Result<(), Failure> {
        let appended = self.append(kind, context, parts);
        let outgoing = &mut self.stream.outgoing;
        outgoing.open_counts += counts;
        outgoing.needed = outgoing.fragments + 1;
        appended
    }

    /// Adds a control record to the open fragment.
    pub fn send_control(&mut self, context: Context, control: Control) -> Result<(), Failure> {
        self.append(Kind::CONTROL, context, [control.encode(&mut [0; CONTROL_BYTES]), &[]])
    }

    /// Adds a control record to the open fragment, and sends the fragment.
    pub fn send_control_now(&mut self, context: Context, control: Control) -> Result<(), Failure> {
        self.send_control(context, control).and_then(|()| self.close_fragment())
    }

    /// Sends a control record on the connection that carries the RDMA. When it arrives, the earlier
    /// WRITEs are in memory.
    pub fn send_after_rdma(
        &mut self,
        context: Context,
        control: Control,
        counts: OpCounts,
    ) -> Result<(), Failure> {
        let needed = self.stream.outgoing.needed;
        let room = &mut [0; CONTROL_BYTES];
        let sent = self.send_on_max(Kind::CONTROL, context, [control.encode(room), &[]], counts);
        if !matches!(control, Control::RendezvousDone { .. }) {
            self.stream.outgoing.needed = needed;
        }
        sent
    }

    #[inline(never)]
    pub(super) fn send_on_max(
        &mut self,
        kind: Kind,
        context: Context,
        parts: [&[u8]; 2],
        counts: OpCounts,
    ) -> Result<(), Failure> {
        let size = WireRecord::size(parts[0].len() + parts[1].len());
        let buffer = self.close_fragment().and_then(|()| Ok(self.pool.take(size + WORD)?));
        let outgoing = &mut self.stream.outgoing;
        outgoing.needed = outgoing.fragments + 1;
        let mut buffer = buffer.inspect_err(|_| outgoing.open_counts += counts)?;
        WireRecord::write(&mut buffer[..size], kind, context, parts[0], parts[1]);
        let sequence = outgoing.next_sequence();
        self.queue_on_max(Work::Fragment { buffer, sequence, counts })
    }
}
