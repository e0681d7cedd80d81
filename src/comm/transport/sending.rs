//! From records to posted fragments: coalescing, credits and the choice of path.

use super::Channel;
use super::connection::{Errand, Path, Posted, Purpose, Work};
use super::inbox::weight;
use super::pace::Pace;
use super::ring::RingWriter;
use super::transfer::Transfers;
use super::wire::{CONTROL_BYTES, Context, Control, Kind, Record, Trailer, WORD};
use crate::comm::tally::Tally;
use crate::comm::{Failure, Limits};
use crate::{Buffer, Completion, RemoteAddress, Request};

/// What every chip takes inline.
pub const INLINE_BYTES: usize = 96;
/// The load at which a sender looks for completions, so that few buffers go round in its cache.
const LADEN: usize = 3;
const MOST_SPARE: usize = 16;

pub struct Outgoing {
    /// The eager fragment that is being filled, and how far.
    draft: Option<Buffer>,
    drafted: usize,
    /// Drafts to come, while the peer has a ring. The pool's lock would wait for the last one's
    /// stores to reach that peer's core.
    pub spare: Vec<Buffer>,
    pub draft_tally: Tally,
    /// Whether it holds a message that waits for others.
    takes_more: bool,
    /// Fragments that have been given a place in the stream.
    pub fragments: u64,
    /// How many of them the peer must take for no message or operation to be lost, and how many
    /// its NIC is known to have.
    pub needed: u64,
    confirmed: u64,
    /// For each path, the fragments that the peer has room for.
    credits: [u8; 3],
    /// For each path, the credits to give back.
    pub owed: [u8; 3],
    /// The weight of the messages that the peer's program has not received.
    pub unreceived: usize,
    pub ring: RingWriter,
    pub transfers: Transfers,
    pace: Pace,
    has_aborted: bool,
}

impl Outgoing {
    pub fn new(limits: &Limits) -> Self {
        Self {
            draft: None,
            drafted: 0,
            spare: Vec::new(),
            draft_tally: Tally::NONE,
            takes_more: false,
            fragments: 0,
            needed: 0,
            confirmed: 0,
            credits: Path::ALL.map(|path| path.credits(limits)),
            owed: [0; 3],
            unreceived: 0,
            ring: RingWriter::new(limits),
            transfers: Transfers::default(),
            pace: Pace::default(),
            has_aborted: false,
        }
    }

    pub fn unfinished(&self) -> Tally {
        let mut total = self.transfers.unfinished();
        total += self.draft_tally;
        total
    }

    pub fn has_unconfirmed_data(&self) -> bool {
        self.needed > self.confirmed || !self.transfers.is_empty()
    }

    #[inline(always)]
    fn next_sequence(&mut self) -> u32 {
        self.fragments += 1;
        Trailer::sequence_of(self.fragments - 1)
    }

    /// Gives back all that is owed, in a fragment of `length` bytes that may be for a `ring`.
    #[inline(always)]
    fn seal(&mut self, sequence: u32, length: usize, ring: Option<RemoteAddress>) -> Sealed {
        let [eager, max, slots] = std::mem::take(&mut self.owed);
        let trailer =
            Trailer::new().with_sequence(sequence).with_eager(eager).with_max(max).with_ring(slots);
        match ring.map(|ring| self.ring.claim(ring, length, trailer)) {
            Some((place, trailer)) => Sealed { trailer, place: Some(place) },
            None => Sealed { trailer, place: None },
        }
    }
}

/// A fragment's trailer, and its place in a ring unless it is to be sent.
struct Sealed {
    trailer: Trailer,
    place: Option<RemoteAddress>,
}

impl Sealed {
    #[inline(always)]
    fn end<'a>(&self, fragment: &'a mut [u8]) -> &'a [u8] {
        let at = fragment.len() - WORD;
        fragment[at..].copy_from_slice(&self.trailer.into_bits().to_le_bytes());
        fragment
    }
}

impl Channel {
    /// Whether the connections' queues take more.
    #[inline(always)]
    pub fn has_backlog_room(&self) -> bool {
        let [eager, max] = &self.stream.connections;
        eager.backlog.len().max(max.backlog.len()) < self.most_backlog
    }

    /// Whether a message of any size can be begun.
    #[inline(always)]
    pub fn has_room(&self, context: Context) -> bool {
        let outgoing = &self.stream.outgoing;
        // A collective call must not wait behind messages that the program has yet to receive.
        (outgoing.unreceived < self.limits.unreceived_bytes || context != Context::PROGRAM)
            && self.has_backlog_room()
            && outgoing.transfers.has_room()
            && !self.is_ending()
    }

    /// Whether this side has said goodbye, so that a message must wait for the next stream.
    #[inline(always)]
    fn is_ending(&self) -> bool {
        self.stream.is_parting || self.stream.release.said.is_some()
    }

    #[inline(always)]
    pub fn has_draft(&self) -> bool {
        self.stream.outgoing.drafted != 0
    }

    /// Whether a fragment would have to wait behind others, so that the draft may as well grow.
    #[inline(always)]
    pub fn is_backed_up(&self) -> bool {
        let eager = &self.stream.connections[Path::Eager as usize];
        !eager.is_open || !eager.backlog.is_empty()
    }

    /// Whether a fragment is waiting for a credit or a token.
    #[inline(always)]
    pub fn is_stuck(&self) -> bool {
        self.stream.connections.iter().any(|connection| !connection.backlog.is_empty())
    }

    /// Whether credits, tokens or buffers have probably come back, and are wanted.
    #[inline(always)]
    pub fn is_laden(&self) -> bool {
        self.is_stuck() || self.stream.connections[Path::Eager as usize].load() >= LADEN
    }

    /// Accounts for a message, and gives what its last fragment is to count.
    #[inline(always)]
    pub(super) fn begin_message(&mut self, context: Context, length: usize) -> Tally {
        if context != Context::PROGRAM {
            return Tally::NONE;
        }
        self.stream.outgoing.unreceived += weight(length);
        self.counters.wanted(Tally::SEND)
    }

    /// Adds a message to the draft, if it fits there and is part of a stream.
    #[inline(always)]
    pub fn join_draft(&mut self, context: Context, bytes: &[u8], turn: u32) -> Option<()> {
        let outgoing = &mut self.stream.outgoing;
        let (at, size) = (outgoing.drafted, Record::size(bytes.len()));
        // One that holds a message has passed the other checks for room, and will be shipped.
        if !outgoing.takes_more
            || !outgoing.pace.is_steady(turn)
            || context != Context::PROGRAM
            || outgoing.unreceived >= self.limits.unreceived_bytes
        {
            return None;
        }
        let room = &mut outgoing.draft.as_mut()?.get_mut(at..at + size + WORD)?[..size];
        Record::write(room, Kind::MESSAGE, context, bytes, &[]);
        outgoing.drafted += size;
        let tally = self.begin_message(context, bytes.len());
        self.stream.outgoing.draft_tally += tally;
        Some(())
    }

    /// Sends a message that is not large. `turn` is the engine's count of turns.
    #[inline(always)]
    pub fn send_message(
        &mut self,
        context: Context,
        bytes: &[u8],
        turn: u32,
    ) -> Result<(), Failure> {
        let tally = self.begin_message(context, bytes.len());
        if bytes.len() > self.limits.largest_eager_message() {
            let fits = bytes.len() <= self.limits.largest_fragment_message();
            return match self.stream.outgoing.ring.at {
                None if fits => self.send_on_max(Kind::MESSAGE, context, bytes, tally),
                _ => self.send_in_parts(context, bytes, tally),
            };
        }
        self.append_data(Kind::MESSAGE, context, [bytes, &[]], tally)?;
        if self.stream.outgoing.pace.holds_back(turn, bytes.len()) || self.is_backed_up() {
            self.stream.outgoing.takes_more = true;
            return Ok(());
        }
        self.ship()
    }

    /// Sends the message that ends the collective calls, once in a stream, unless that is ending.
    /// It needs no room, and its loss is not a loss of data.
    pub fn send_abort(&mut self, bytes: &[u8]) -> Result<Option<()>, Failure> {
        if self.is_ending() {
            return Ok(None);
        }
        if !std::mem::replace(&mut self.stream.outgoing.has_aborted, true) {
            let needed = self.stream.outgoing.needed;
            let sent = self.send_message(Context::ABORT, bytes, 0).and_then(|()| self.ship());
            self.stream.outgoing.needed = needed;
            sent?;
        }
        Ok(Some(()))
    }

    #[inline(always)]
    fn append(&mut self, kind: Kind, context: Context, parts: [&[u8]; 2]) -> Result<(), Failure> {
        let size = Record::size(parts[0].len() + parts[1].len());
        if self.stream.outgoing.drafted + size + WORD > self.limits.eager_bytes {
            self.ship()?;
        }
        let outgoing = &mut self.stream.outgoing;
        let draft = match &mut outgoing.draft {
            Some(draft) => draft,
            none => none.insert(match outgoing.spare.pop() {
                Some(spare) => spare,
                None => self.pool.take(self.limits.eager_bytes)?,
            }),
        };
        Record::write(&mut draft[outgoing.drafted..][..size], kind, context, parts[0], parts[1]);
        outgoing.drafted += size;
        Ok(())
    }

    /// Adds to the draft a record whose loss would matter.
    #[inline(always)]
    pub fn append_data(
        &mut self,
        kind: Kind,
        context: Context,
        parts: [&[u8]; 2],
        tally: Tally,
    ) -> Result<(), Failure> {
        let appended = self.append(kind, context, parts);
        let outgoing = &mut self.stream.outgoing;
        outgoing.draft_tally += tally;
        outgoing.needed = outgoing.fragments + 1;
        appended
    }

    /// Adds a control record to the draft.
    pub fn tell(&mut self, context: Context, control: Control) -> Result<(), Failure> {
        self.append(Kind::CONTROL, context, [control.encode(&mut [0; CONTROL_BYTES]), &[]])
    }

    /// Sends a control record that arrives only after the RDMA that has been queued.
    pub fn tell_after_rdma(
        &mut self,
        context: Context,
        control: Control,
        tally: Tally,
    ) -> Result<(), Failure> {
        let needed = self.stream.outgoing.needed;
        let told = self.send_on_max(
            Kind::CONTROL,
            context,
            control.encode(&mut [0; CONTROL_BYTES]),
            tally,
        );
        if !matches!(control, Control::Landed { .. }) {
            self.stream.outgoing.needed = needed;
        }
        told
    }

    #[inline(never)]
    fn send_on_max(
        &mut self,
        kind: Kind,
        context: Context,
        body: &[u8],
        tally: Tally,
    ) -> Result<(), Failure> {
        let size = Record::size(body.len());
        let buffer = self.ship().and_then(|()| Ok(self.pool.take(size + WORD)?));
        let outgoing = &mut self.stream.outgoing;
        outgoing.needed = outgoing.fragments + 1;
        let mut buffer = buffer.inspect_err(|_| outgoing.draft_tally += tally)?;
        Record::write(&mut buffer[..size], kind, context, body, &[]);
        let sequence = outgoing.next_sequence();
        self.queue_on_max(Work::Fragment { buffer, sequence, tally })
    }

    pub fn queue_on_max(&mut self, work: Work) -> Result<(), Failure> {
        self.stream.connections[Path::Max as usize].backlog.push_back(work);
        self.pump(Path::Max)
    }

    /// The ring, if a connection's next fragment is to go there, and the path whose credit it takes.
    #[inline(always)]
    fn way(&self, connection: Path) -> (Option<RemoteAddress>, usize) {
        // A ring's credits are read only in their turn, so they must not follow one that waits.
        let is_clear = self.stream.connections[Path::Max as usize].backlog.is_empty();
        let ring = self.stream.outgoing.ring.at.filter(|_| connection == Path::Eager && is_clear);
        (ring, if ring.is_some() { Path::Ring } else { connection } as usize)
    }

    /// Makes a fragment of the draft.
    #[inline(never)]
    pub fn ship(&mut self) -> Result<(), Failure> {
        let (ring, path) = self.way(Path::Eager);
        let (outgoing, [eager, _]) = (&mut self.stream.outgoing, &mut self.stream.connections);
        let length = std::mem::take(&mut outgoing.drafted) + WORD;
        outgoing.takes_more = false;
        if length == WORD {
            return Ok(());
        }
        let (sequence, tally) =
            (outgoing.next_sequence(), std::mem::take(&mut outgoing.draft_tally));
        if length > INLINE_BYTES
            || outgoing.credits[path] == 0
            || !eager.has_token()
            || !eager.backlog.is_empty()
        {
            let mut buffer = outgoing.draft.take().expect("records have been written to it");
            buffer.set_len(length);
            eager.backlog.push_back(Work::Fragment { buffer, sequence, tally });
            return self.pump(Path::Eager);
        }
        outgoing.credits[path] -= 1;
        let sealed = outgoing.seal(sequence, length, ring);
        let fragment = sealed.end(&mut outgoing.draft.as_mut().expect("as above")[..length]);
        let posted = (tally != Tally::NONE || self.stream.is_parting)
            .then_some(Posted { tally, ..Posted::default() });
        match sealed.place {
            Some(place) => eager.post(Request::write(fragment, place), posted),
            None => eager.post(Request::send(fragment), posted),
        }
    }

    /// Posts what waits on a connection, as far as tokens and credits go.
    pub(super) fn pump(&mut self, on: Path) -> Result<(), Failure> {
        let (ring, path) = self.way(on);
        let (outgoing, connection) =
            (&mut self.stream.outgoing, &mut self.stream.connections[on as usize]);
        while connection.has_token() {
            let has_credit = outgoing.credits[path] != 0;
            let can_go = |work: &mut Work| has_credit || !matches!(work, Work::Fragment { .. });
            let Some(work) = connection.backlog.pop_front_if(can_go) else { break };
            let (mut posted, mut is_signalled) = (Posted::default(), true);
            let request = match work {
                Work::Fragment { mut buffer, sequence, tally } => {
                    outgoing.credits[path] -= 1;
                    let sealed = outgoing.seal(sequence, buffer.len(), ring);
                    sealed.end(&mut buffer);
                    posted.tally = tally;
                    is_signalled = connection.lend(buffer.len())
                        || ring.is_none()
                        || tally != Tally::NONE
                        || self.stream.is_parting;
                    match sealed.place {
                        Some(place) => Request::write(buffer, place),
                        None => Request::send(buffer),
                    }
                }
                Work::Write { buffer, to } => Request::write(buffer, to),
                Work::WriteLent { excerpt, to, id } => {
                    posted.lent = Some(id);
                    connection.post(Request::write(excerpt, to), Some(posted))?;
                    continue;
                }
                Work::Access { buffer, at, errand, tally } => {
                    (posted.tally, posted.errand) = (tally, Some(errand));
                    match errand.purpose {
                        Purpose::Get { .. } => Request::read(buffer, at),
                        Purpose::Put { .. } => Request::write(buffer, at),
                    }
                }
            };
            connection.post(request, is_signalled.then_some(posted))?;
        }
        Ok(())
    }

    /// Takes the credits that a trailer gives back.
    #[inline(always)]
    pub(super) fn take_credits(&mut self, trailer: Trailer) -> Result<(), Failure> {
        let given = [trailer.eager(), trailer.max(), trailer.ring()];
        for (path, credits) in Path::ALL.into_iter().zip(&mut self.stream.outgoing.credits) {
            *credits += given[path as usize];
            if *credits > path.credits(&self.limits) {
                return Err(Failure::Protocol("more credits than were spent"));
            }
        }
        Ok(())
    }

    /// Posts all that can go, after credits or tokens have come or credits have become owed.
    #[inline(always)]
    pub fn resume(&mut self) -> Result<(), Failure> {
        // What still waits on the first decides which way the other's fragments go.
        for path in [Path::Max, Path::Eager] {
            if !self.stream.connections[path as usize].backlog.is_empty() {
                self.pump(path)?;
            }
        }
        let is_due = Path::ALL.into_iter().any(|path| self.is_due(path, 0));
        if is_due { self.send_credits() } else { Ok(()) }
    }

    /// Whether a path's credits must go back alone, once `more` of them are owed.
    #[inline(always)]
    pub(super) fn is_due(&self, path: Path, more: u8) -> bool {
        let owed = self.stream.outgoing.owed[path as usize] + more;
        owed >= path.credits(&self.limits).div_ceil(2).max(1)
    }

    /// This takes no credit itself, so two sides that have none cannot deadlock.
    #[inline(never)]
    fn send_credits(&mut self) -> Result<(), Failure> {
        let (outgoing, [eager, _]) = (&mut self.stream.outgoing, &mut self.stream.connections);
        if !eager.has_token() || self.stream.is_parting {
            return Ok(());
        }
        // WRITEs to a ring take the long way until the device has seen this answered.
        let posted = outgoing.ring.at.map(|_| Posted::default());
        eager.post(Request::send(outgoing.seal(0, WORD, None).end(&mut [0; WORD])), posted)
    }

    /// Takes a completion of a send queue, and gives the buffer of one that was a window's.
    pub(super) fn on_sent(
        &mut self,
        path: Path,
        mut completion: Completion,
    ) -> Option<(Errand, Buffer)> {
        let posted = self.stream.connections[path as usize].complete();
        self.counters.succeed(posted.tally);
        posted.lent.into_iter().for_each(|id| self.stream.outgoing.transfers.give_back(id));
        completion.take_unsignalled().for_each(|buffer| self.take_back(path, buffer));
        let buffer = completion.into_buffer()?;
        match posted.errand {
            Some(errand) => return Some((errand, buffer)),
            None => self.take_back(path, buffer),
        }
        None
    }

    #[inline(always)]
    fn take_back(&mut self, path: Path, mut buffer: Buffer) {
        let outgoing = &mut self.stream.outgoing;
        if path == Path::Eager && outgoing.ring.at.is_some() && outgoing.spare.len() < MOST_SPARE {
            buffer.set_len(self.limits.eager_bytes);
            return outgoing.spare.push(buffer);
        }
        self.pool.give(buffer);
    }

    /// Posts an empty WRITE, which needs no credit. Its completion covers the unsignalled
    /// requests before it, and it fails if the peer is dead.
    pub(super) fn probe(&mut self) -> Result<(), Failure> {
        let eager = &mut self.stream.connections[Path::Eager as usize];
        if !eager.has_token() {
            return Ok(());
        }
        eager.post(Request::write((), RemoteAddress::default()), Some(Posted::default()))
    }

    /// Ends the stream for the peer. The draft and the connections must be empty.
    pub(super) fn say_goodbye(&mut self, for_good: bool) -> Result<(), Failure> {
        // It goes as a SEND, which wakes the peer.
        (self.stream.is_parting, self.stream.outgoing.ring.at) = (true, None);
        let taken = self.stream.incoming.taken;
        self.tell(Context::PROGRAM, Control::Goodbye { taken, for_good })?;
        self.ship()
    }

    /// Whether anything waits to be posted or completed.
    pub fn is_busy(&self) -> bool {
        self.has_draft()
            || !self.stream.outgoing.transfers.is_empty()
            || self.stream.connections.iter().any(|connection| connection.load() != 0)
    }

    /// Pushes on what has been sent, and says whether the peer's NIC has all of it.
    pub fn drain(&mut self) -> Result<bool, Failure> {
        self.ship()?;
        if !self.is_busy() && self.stream.connections[Path::Eager as usize].has_unsignalled() {
            self.probe()?;
        }
        if !self.is_busy() {
            self.stream.outgoing.confirmed = self.stream.outgoing.fragments;
        }
        Ok(!self.is_busy())
    }
}
