//! The receiver's side of eager RDMA: opening, polling and closing a peer's ring.

use super::receiving::IN_PLACE_BYTES;
use super::ring::{RingReader, RingState};
use super::{Channel, Context, Control, Kind, Network, SendPath, Trailer, WORD, WireRecord};
use crate::comm::{Body, Failure, Kinds, Message, Result};

/// A peer gets a ring after this many SENDs with no sleep in between.
const RING_THRESHOLD: u32 = 32;
/// The limit on open rings, since every progress pass polls them all.
const MAX_RINGS: usize = 8;
/// Polls in one spin. They are few, since a WRITE on the device's slow path is carried out only
/// when the CQ is polled.
const RING_POLLS: usize = 400;

impl Network {
    /// Polls only the rings, for about one round trip. Returns a rank whose ring has a new
    /// fragment.
    pub fn spin_on_rings(&self) -> Option<usize> {
        let channel = |&rank: &usize| self.get(rank);
        if !self.ring_ranks.iter().filter_map(channel).any(|it| it.stream.incoming.last_was_ring) {
            return None;
        }
        for _ in 0..RING_POLLS / self.ring_ranks.len() {
            for rank in &self.ring_ranks {
                if channel(rank).is_some_and(Channel::ring_has_fragment) {
                    return Some(*rank);
                }
            }
        }
        None
    }

    /// The fast path for a reply. Returns what a progress pass and [`Self::take`] would, or `None`
    /// if it does not apply.
    #[inline(always)]
    pub fn take_from_ring(&mut self, rank: usize) -> Option<Message> {
        let channel = self.existing(rank)?;
        let (trailer, body) = channel.peek_single()?;
        if let Err(cause) = channel.accept_single(trailer, body.length) {
            self.fail(rank, cause);
            return None;
        }
        if channel.consume(body.length) {
            self.report_consumed(rank);
        }
        Some(Message { source: rank, body })
    }

    /// Follows the delivery of a rank's fragments: opens a ring if the rank is busy, posts the
    /// backlog, returns credits and continues a disconnection.
    #[inline]
    pub fn resume(&mut self, rank: usize) -> Result<(), Failure> {
        let Some(Some(channel)) = self.channels.get_mut(rank) else { return Ok(()) };
        if channel.needs_ring() {
            std::hint::cold_path();
            let others = self.ring_ranks.iter().filter(|&&ring_ranks| ring_ranks != rank).count();
            if channel.open_ring(others < MAX_RINGS)? && others == self.ring_ranks.len() {
                self.ring_ranks.push(rank);
            }
            self.needs_progress = true;
        }
        channel.resume()?;
        if channel.stream.release.is_received { self.step_disconnect(rank) } else { Ok(()) }
    }

    /// Before a sleep: asks every peer to stop writing to its ring.
    pub fn close_rings(&mut self) {
        let channels = &self.channels;
        self.ring_ranks.retain(|&rank| channels[rank].as_ref().is_some_and(|it| it.polls_ring()));
        for rank in self.ring_ranks.clone() {
            _ = self.with(rank, Channel::close_ring);
        }
    }

    /// Whether a `RingClose` may be waiting for credits. They could arrive in the ring, which
    /// raises no event.
    pub fn may_miss_rings(&self) -> bool {
        self.ring_ranks.iter().filter_map(|&rank| self.get(rank)).any(Channel::has_backlog)
    }
}

impl Channel {
    #[inline]
    pub fn ring_has_fragment(&self) -> bool {
        self.stream.incoming.ring.as_ref().is_some_and(|ring| ring.peek().is_some())
    }

    /// The program's next message, if it is small, is the only record of the ring's next fragment,
    /// and taking it requires nothing to be sent.
    #[inline(always)]
    pub(super) fn peek_single(&self) -> Option<(Trailer, Body)> {
        let incoming = &self.stream.incoming;
        let (ring, wanted) = (incoming.ring.as_ref()?, Trailer::sequence_of(incoming.taken));
        let trailer = ring.peek().filter(|trailer| trailer.sequence() == wanted)?;
        let size = ring.length(trailer).ok().filter(|&size| size < IN_PLACE_BYTES)?;
        let (kind, context, length) = WireRecord::head(ring.word(size));
        if (kind, context, WireRecord::size(length)) != (Kind::MESSAGE, Context::PROGRAM, size)
            || self.inbox.len() != 0
            || !self.holds_no_fragment()
            || self.stream.is_closing
            || self.stream.release.is_received
            || self.has_backlog()
            || self.is_due(SendPath::Ring, 1)
        {
            return None;
        }
        let word = |at| ring.word(size - WORD - at);
        Some((trailer, Body::read(length, word, |into| ring.read(size - WORD, into))))
    }

    /// Consumes the fragment that [`Self::peek_single`] found, whose message has `length` bytes.
    #[inline]
    pub(super) fn accept_single(&mut self, trailer: Trailer, length: usize) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        incoming.ring.iter_mut().for_each(RingReader::advance);
        (incoming.taken, incoming.has_traffic, incoming.last_was_ring) =
            (incoming.taken + 1, true, true);
        self.stream.outgoing.owed[SendPath::Ring as usize] += 1;
        self.take_credits(trailer)?;
        self.admit(Context::PROGRAM, length)?;
        self.counters.count(Kinds::RECEIVE, 1);
        Ok(())
    }

    /// Whether the peer is busy enough for a ring, and has none open.
    pub(super) fn needs_ring(&self) -> bool {
        let incoming = &self.stream.incoming;
        incoming.sent_fragments >= RING_THRESHOLD
            && self.limits.ring_credits != 0
            && !self.stream.is_closing
            && incoming.ring.as_ref().is_none_or(|ring| ring.state == RingState::Closed)
    }

    /// Opens the ring if `allowed`, and says whether it did. Without a ring the peer keeps to
    /// SENDs.
    #[cold]
    pub(super) fn open_ring(&mut self, allowed: bool) -> Result<bool, Failure> {
        // A trailer proves that its fragment has arrived only if the device stores it last.
        let allowed = allowed && self.pool.pd.device().features().ordered_writes;
        let incoming = &mut self.stream.incoming;
        incoming.sent_fragments = 0;
        if allowed && incoming.ring.is_none() {
            incoming.ring = RingReader::new(&self.pool.pd, &self.limits).ok();
        }
        let Some(ring) = incoming.ring.as_mut().filter(|_| allowed) else { return Ok(false) };
        ring.state = RingState::Open;
        let address = ring.region.remote();
        self.send_control(Context::PROGRAM, Control::RingOpen(address)).map(|()| true)
    }

    /// Before this end sleeps: asks the peer to go back to SENDs.
    pub(super) fn close_ring(&mut self) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        match incoming.ring.as_mut().filter(|ring| ring.state == RingState::Open) {
            Some(ring) => ring.state = RingState::Closing,
            None => return Ok(()),
        }
        incoming.sent_fragments = 0;
        if self.stream.is_closing {
            return Ok(());
        }
        self.send_control(Context::PROGRAM, Control::RingClose)
    }

    pub(super) fn polls_ring(&self) -> bool {
        self.stream.incoming.ring.as_ref().is_some_and(|ring| ring.state != RingState::Closed)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Request;
    use crate::comm::pool::{FreeList, Pool};
    use crate::comm::transport::receiving::Fragment;
    use crate::comm::transport::ring::RingWriter;
    use crate::comm::{Limits, Message, Route};
    use std::time::Duration;

    fn channel() -> Channel {
        let (pd, limits) =
            (crate::Device::private().unwrap().alloc_pd().unwrap(), Limits::default());
        let remote = crate::comm::Record::of(pd.device(), Default::default(), 0);
        let (pool, room) = (Pool::new(pd, &limits).into(), FreeList::for_large().into());
        let mut channel = Channel::new(1, Route { local: 0, remote }, limits, pool, room);
        channel.stream.incoming.ring = Some(RingReader::new(&channel.pool.pd, &limits).unwrap());
        channel
    }

    #[test]
    fn only_a_single_message_that_is_next_takes_the_fast_path() {
        let mut channel = channel();
        let (pd, limits) = (channel.pool.pd.clone(), channel.limits);
        let ring = channel.stream.incoming.ring.as_ref().unwrap();
        let (at, (mut qp, _peer)) = (ring.region.remote(), pd.connected_pair().unwrap());
        let mut write = |sequence, records: &[(Context, &[u8])]| {
            let mut fragment = Vec::new();
            for (context, body) in records {
                let start = fragment.len();
                fragment.resize(start + WireRecord::size(body.len()), 0);
                WireRecord::write(&mut fragment[start..], Kind::MESSAGE, *context, body, &[]);
            }
            let mut trailer = Trailer::new().with_sequence(sequence);
            let place = RingWriter::new(&limits).claim(at, fragment.len() + WORD, &mut trailer);
            fragment.extend(trailer.into_bits().to_le_bytes());
            qp.post_send(Request::write(pd.buffer_from(&fragment).unwrap(), place)).unwrap();
            assert!(qp.send_cq().wait(Duration::from_secs(60)).unwrap().ok().is_ok());
        };
        let single = |channel: &Channel| {
            channel.peek_single().map(|(_, body)| Message { source: 1, body }.into_vec())
        };
        let (bytes, own) = (Vec::from_iter(1..=100), Context::PROGRAM);
        for length in 0..=bytes.len() {
            write(0, &[(own, &bytes[..length])]);
            assert_eq!(single(&channel).unwrap(), bytes[..length]);
        }
        for (sequence, contexts) in [(1, &[own][..]), (0, &[own, own]), (0, &[Context::JOB])] {
            write(sequence, &Vec::from_iter(contexts.iter().map(|&it| (it, &bytes[..8]))));
            assert_eq!(single(&channel), None);
        }
        write(0, &[(own, b"late")]);
        channel.inbox.await_large(own, 0);
        assert_eq!(single(&channel), None);
    }

    #[test]
    fn a_peer_may_spend_its_credits_and_no_more() {
        let (mut channel, limits) = (channel(), Limits::default());
        let mut take = || channel.recycle(Fragment::Written { records: Vec::new(), length: 8 });
        (0..limits.ring_credits).for_each(|_| take().unwrap());
        assert!(take().unwrap_err().to_string().ends_with("a fragment that had no credit"));
    }
}
