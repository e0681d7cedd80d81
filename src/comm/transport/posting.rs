//! Posting fragments and RDMA requests, as far as send tokens and credits allow.

use super::sending::Outgoing;
use super::{Channel, Chunk, Posted, RmaChunk, SendPath, Trailer, WORD, Work};
use crate::comm::{Failure, OpCounts, Result};
use crate::{RemoteAddress, Request};

/// An address in the peer's ring, or `None` for a fragment that goes by SEND.
type RingAddress = Option<RemoteAddress>;

impl Outgoing {
    /// Makes the trailer for a fragment of `length` bytes, which returns all owed credits. If the
    /// fragment goes to a `ring`, this also claims a slot and returns its address.
    #[inline]
    fn seal(
        &mut self,
        sequence: u32,
        length: usize,
        ring: RingAddress,
    ) -> ([u8; WORD], RingAddress) {
        let [eager, max, slots] = std::mem::take(&mut self.owed);
        let mut trailer =
            Trailer::new().with_sequence(sequence).with_eager(eager).with_max(max).with_ring(slots);
        let slot = ring.map(|ring| self.ring.claim(ring, length, &mut trailer));
        (trailer.into_bits().to_le_bytes(), slot)
    }
}

impl Channel {
    pub fn queue_on_max(&mut self, work: Work) -> Result<(), Failure> {
        self.stream.connections[SendPath::Max as usize].backlog.push_back(work);
        self.post_backlog(SendPath::Max)
    }

    /// The ring, if a connection's next fragment should go there, and the path whose credit it
    /// uses.
    fn choose_path(&self, connection: SendPath) -> (RingAddress, usize) {
        // Credits in a ring are read only in sequence order, so they must not follow a fragment
        // that is itself waiting for credits.
        let is_clear = self.stream.connections[SendPath::Max as usize].backlog.is_empty();
        let ring =
            self.stream.outgoing.ring.at.filter(|_| connection == SendPath::Eager && is_clear);
        (ring, if ring.is_some() { SendPath::Ring } else { connection } as usize)
    }

    /// Closes the open fragment, if there is one, and posts it or adds it to the backlog.
    #[inline(never)]
    pub fn close_fragment(&mut self) -> Result<(), Failure> {
        let (ring, path) = self.choose_path(SendPath::Eager);
        let (outgoing, [eager, _]) = (&mut self.stream.outgoing, &mut self.stream.connections);
        let length = std::mem::take(&mut outgoing.open_bytes) + WORD;
        outgoing.is_batching = false;
        if length == WORD {
            return Ok(());
        }
        let (sequence, counts) =
            (outgoing.next_sequence(), std::mem::take(&mut outgoing.open_counts));
        if length > eager.inline_bytes
            || outgoing.credits[path] == 0
            || !eager.has_token()
            || !eager.backlog.is_empty()
        {
            let mut buffer =
                outgoing.open_fragment.take().expect("records have been written to it");
            buffer.set_len(length);
            eager.backlog.push_back(Work::Fragment { buffer, sequence, counts });
            return self.post_backlog(SendPath::Eager);
        }
        outgoing.credits[path] -= 1;
        let (trailer, slot) = outgoing.seal(sequence, length, ring);
        let fragment = &mut outgoing.open_fragment.as_mut().expect("as above")[..length];
        fragment[length - WORD..].copy_from_slice(&trailer);
        let posted = (counts != OpCounts::NONE || self.stream.is_closing)
            .then_some(Posted { counts, ..Posted::default() });
        match slot {
            Some(place) => eager.post(Request::write(&*fragment, place), posted),
            None => eager.post(Request::send(&*fragment), posted),
        }
    }

    /// Posts a connection's backlog, as far as tokens and credits allow.
    pub(super) fn post_backlog(&mut self, on: SendPath) -> Result<(), Failure> {
        let (ring, path) = self.choose_path(on);
        let (outgoing, connection) =
            (&mut self.stream.outgoing, &mut self.stream.connections[on as usize]);
        while connection.has_token() {
            let Some(work) = connection.next_work(outgoing.credits[path] != 0) else { break };
            let (mut posted, mut is_signalled) = (Posted::default(), true);
            let request = match work {
                Work::Fragment { mut buffer, sequence, counts } => {
                    outgoing.credits[path] -= 1;
                    let (trailer, slot) = outgoing.seal(sequence, buffer.len(), ring);
                    *buffer.last_chunk_mut().expect("it has room for a trailer") = trailer;
                    posted.counts = counts;
                    is_signalled = connection.count_unsignalled(buffer.len())
                        || ring.is_none()
                        || counts != OpCounts::NONE
                        || self.stream.is_closing;
                    match slot {
                        Some(place) => Request::write(buffer, place),
                        None => Request::send(buffer),
                    }
                }
                Work::Write { chunk: Chunk::Owned(buffer), to, .. } => Request::write(buffer, to),
                Work::Write { chunk: Chunk::Borrowed(slice, _), to, id } => {
                    posted.borrowed = Some(id);
                    connection.post(Request::write(slice, to), Some(posted))?;
                    continue;
                }
                Work::Access { buffer, at, rma, counts } => {
                    (posted.counts, posted.rma) = (counts, Some(rma));
                    match rma.chunk {
                        RmaChunk::Get { .. } => Request::read(buffer, at),
                        RmaChunk::Put { .. } => Request::write(buffer, at),
                    }
                }
                Work::Fence => continue,
            };
            connection.post(request, is_signalled.then_some(posted))?;
        }
        Ok(())
    }

    /// Adds the credits that a trailer returns.
    #[inline]
    pub(super) fn take_credits(&mut self, trailer: Trailer) -> Result<(), Failure> {
        let given = [trailer.eager(), trailer.max(), trailer.ring()];
        for (path, credits) in SendPath::ALL.into_iter().zip(&mut self.stream.outgoing.credits) {
            *credits += given[path as usize];
            if *credits > path.credits(&self.limits) {
                return Err(Failure::Protocol("more credits than were spent"));
            }
        }
        Ok(())
    }

    /// Posts the backlogs, and a credit update if one is due.
    #[inline]
    pub fn resume(&mut self) -> Result<(), Failure> {
        // The maximum-size backlog goes first, since eager fragments use the ring only if it is
        // empty.
        for path in [SendPath::Max, SendPath::Eager] {
            if !self.stream.connections[path as usize].backlog.is_empty() {
                self.post_backlog(path)?;
            }
        }
        if !self.stream.outgoing.rendezvous.is_empty() {
            self.send_unregistered()?;
        }
        let is_due = SendPath::ALL.into_iter().any(|path| self.is_due(path, 0));
        if is_due { self.send_credits() } else { Ok(()) }
    }

    /// Whether a path needs an explicit credit update, once `more` further credits are owed.
    #[inline]
    pub(super) fn is_due(&self, path: SendPath, more: u8) -> bool {
        let owed = self.stream.outgoing.owed[path as usize] + more;
        owed >= path.credits(&self.limits).div_ceil(2).max(1)
    }

    /// Sends a credit update. It uses no credit itself, so two sides that have none cannot
    /// deadlock.
    #[inline(never)]
    fn send_credits(&mut self) -> Result<(), Failure> {
        let (outgoing, [eager, _]) = (&mut self.stream.outgoing, &mut self.stream.connections);
        if !eager.has_token() || self.stream.is_closing {
            return Ok(());
        }
        // Signal it: WRITEs to the ring take the device's slow path until this SEND has been
        // acknowledged.
        let posted = outgoing.ring.at.map(|_| Posted::default());
        let (trailer, _) = outgoing.seal(0, WORD, None);
        if eager.inline_bytes < WORD {
            return eager.post(Request::send(self.pool.copy(&trailer)?), Some(Posted::default()));
        }
        eager.post(Request::send(&trailer), posted)
    }

    /// Posts an empty WRITE, which needs no credit. Its completion covers the unsignalled
    /// requests before it, and it fails if the peer is dead.
    pub(super) fn probe(&mut self) -> Result<(), Failure> {
        let eager = &mut self.stream.connections[SendPath::Eager as usize];
        if !eager.has_token() {
            return Ok(());
        }
        eager.post(Request::write((), RemoteAddress::default()), Some(Posted::default()))
    }

    /// Whether anything waits to be posted or completed.
    pub fn is_busy(&self) -> bool {
        self.has_open_fragment()
            || !self.stream.outgoing.rendezvous.is_empty()
            || self.stream.connections.iter().any(|connection| connection.load() != 0)
    }

    /// Sends the open fragment, and says whether the peer's NIC has accepted everything.
    pub fn drain(&mut self) -> Result<bool, Failure> {
        self.close_fragment()?;
        if !self.is_busy() && self.stream.connections[SendPath::Eager as usize].has_unsignalled() {
            self.probe()?;
        }
        if !self.is_busy() {
            self.stream.outgoing.confirmed = self.stream.outgoing.fragments;
        }
        Ok(!self.is_busy())
    }
}
