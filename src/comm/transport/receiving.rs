//! From arrivals on three paths to one stream of records.

use super::Channel;
use super::connection::Path;
use super::inbox::weight;
use super::parts::Assembly;
use super::ring::{RingReader, RingState};
use super::transfer::Landing;
use super::wire::{Context, Control, Kind, Record, Trailer, WORD};
use crate::comm::Failure;
use crate::comm::message::Body;
use crate::comm::tally::Kinds;
use crate::{Buffer, Completion};
use std::collections::VecDeque;

/// Fragments that make a peer busy, if no sleep comes between them.
const BUSY: u32 = 32;
/// From this size, a second copy of a fragment costs more than a look at its first record.
const BULKY: usize = 512;

/// A fragment in the buffer that it came in.
pub struct Arrival {
    path: Path,
    sequence: u32,
    buffer: Buffer,
    length: usize,
}

/// The next fragment of a stream.
pub enum Fragment {
    Sent(Arrival),
    Written { records: Vec<u8>, length: usize },
}

impl Fragment {
    #[inline(always)]
    pub fn records(&self) -> &[u8] {
        match self {
            Self::Sent(arrival) => &arrival.buffer[..arrival.length],
            Self::Written { records, length } => &records[..*length],
        }
    }
}

#[derive(Default)]
pub struct Incoming {
    /// Fragments that have been taken in order.
    pub taken: u64,
    /// Those of each connection that wait their turn.
    held: [VecDeque<Arrival>; 2],
    pub ring: Option<RingReader>,
    sent_fragments: u32,
    /// Whether the last fragment came through the ring, so that the next probably will.
    pub was_written: bool,
    pub assembly: Option<Assembly>,
    pub landings: Vec<Landing>,
    /// The weight of the messages in the inbox, and of those received since the peer was told.
    unreceived: usize,
    consumed: usize,
    /// Whether anything has come since the last probe.
    pub is_heard: bool,
}

impl Channel {
    /// Takes a completion of a receive queue.
    #[inline(always)]
    pub(super) fn on_arrival(&mut self, path: Path, completion: Completion) -> Result<(), Failure> {
        let Some((records, trailer)) = completion.data().split_last_chunk::<WORD>() else {
            return Err(Failure::Protocol("a fragment with no trailer"));
        };
        let (length, trailer) = (records.len(), Trailer::from_bits(u64::from_le_bytes(*trailer)));
        let buffer = completion.into_buffer().expect("every receive has a buffer");
        self.stream.incoming.is_heard = true;
        if length == 0 {
            self.stream.connections[path as usize].post_receive(buffer)?;
        } else {
            let arrival = Arrival { path, sequence: trailer.sequence(), buffer, length };
            self.stream.incoming.held[path as usize].push_back(arrival);
        }
        self.take_credits(trailer)
    }

    #[inline(always)]
    pub(super) fn has_ring_news(&self) -> bool {
        self.stream.incoming.ring.as_ref().is_some_and(|ring| ring.peek().is_some())
    }

    /// Whether whatever else has come is in the ring, where a later turn will find it.
    #[inline(always)]
    pub fn holds_no_fragment(&self) -> bool {
        self.stream.incoming.held.iter().all(VecDeque::is_empty)
    }

    /// The fragment whose turn it is, if it has come.
    #[inline(always)]
    pub fn next_fragment(&mut self) -> Result<Option<Fragment>, Failure> {
        let incoming = &mut self.stream.incoming;
        let wanted = Trailer::sequence_of(incoming.taken);
        for held in &mut incoming.held {
            if let Some(arrival) = held.pop_front_if(|arrival| arrival.sequence == wanted) {
                incoming.taken += 1;
                return Ok(Some(Fragment::Sent(arrival)));
            }
        }
        let Some(ring) = &mut incoming.ring else { return Ok(None) };
        let Some(trailer) = ring.peek().filter(|trailer| trailer.sequence() == wanted) else {
            return Ok(None);
        };
        let mut length = ring.length(trailer)?;
        (incoming.taken, incoming.is_heard) = (incoming.taken + 1, true);
        self.take_credits(trailer)?;
        if length >= BULKY && self.take_in_place(length)? {
            length = 0;
        }
        let records = self.stream.incoming.ring.as_mut().expect("as above").take(length);
        Ok(Some(Fragment::Written { records, length }))
    }

    /// If the `size` bytes of records in the ring are one message or one part, copies that straight
    /// to where its program will find it.
    #[inline(never)]
    fn take_in_place(&mut self, size: usize) -> Result<bool, Failure> {
        let ring = self.stream.incoming.ring.as_ref().expect("it has a fragment");
        // One that is nearly full is probably part of a stream, which nobody waits for.
        if size <= self.limits.eager_bytes / 4 * 3 {
            ring.fetch_from(size);
        }
        let (kind, context, length) = Record::head(ring.word(size));
        let (whole, lead) = match kind {
            _ if Record::size(length) != size || self.stream.is_parting => return Ok(false),
            Kind::MESSAGE => (length, 0),
            Kind::PART => (ring.word(size - WORD) as usize, WORD),
            _ => return Ok(false),
        };
        let mut assembly = self.assembly(context, whole)?;
        let ring = self.stream.incoming.ring.as_ref().expect("as above");
        ring.read(size - WORD - lead, assembly.room(length - lead)?);
        self.put_by(assembly);
        Ok(true)
    }

    /// The program's next message, if it is small, is alone in the ring's next fragment, and leaves
    /// nothing to be sent.
    #[inline(always)]
    pub(super) fn lone_message(&self) -> Option<(Trailer, Body)> {
        let incoming = &self.stream.incoming;
        let (ring, wanted) = (incoming.ring.as_ref()?, Trailer::sequence_of(incoming.taken));
        let trailer = ring.peek().filter(|trailer| trailer.sequence() == wanted)?;
        let size = ring.length(trailer).ok().filter(|&size| size < BULKY)?;
        let (kind, context, length) = Record::head(ring.word(size));
        if (kind, context, Record::size(length)) != (Kind::MESSAGE, Context::PROGRAM, size)
            || self.inbox.len() != 0
            || !self.holds_no_fragment()
            || self.stream.is_parting
            || self.stream.release.is_heard
            || self.is_stuck()
            || self.is_due(Path::Ring, 1)
        {
            return None;
        }
        Some((
            trailer,
            Body::read(
                length,
                |at| ring.word(size - WORD - at),
                |into| ring.read(size - WORD, into),
            ),
        ))
    }

    /// Accounts for that fragment, and for its message of `length` bytes.
    #[inline(always)]
    pub(super) fn pass_lone(&mut self, trailer: Trailer, length: usize) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        incoming.ring.iter_mut().for_each(RingReader::advance);
        (incoming.taken, incoming.is_heard, incoming.was_written) =
            (incoming.taken + 1, true, true);
        self.stream.outgoing.owed[Path::Ring as usize] += 1;
        self.take_credits(trailer)?;
        self.admit(Context::PROGRAM, length)?;
        self.counters.count(Kinds::RECEIVE, 1);
        Ok(())
    }

    /// Makes room for another in a fragment's place, and owes the peer a credit for it.
    #[inline(always)]
    pub fn recycle(&mut self, fragment: Fragment) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        incoming.was_written = matches!(fragment, Fragment::Written { .. });
        let path = match fragment {
            Fragment::Written { records, .. } => {
                incoming.ring.as_mut().expect("it has lent the room").room = records;
                Path::Ring
            }
            Fragment::Sent(Arrival { path, buffer, .. }) => {
                incoming.sent_fragments = incoming.sent_fragments.saturating_add(1);
                self.stream.connections[path as usize].post_receive(buffer)?;
                path
            }
        };
        let owed = &mut self.stream.outgoing.owed[path as usize];
        if *owed >= path.credits(&self.limits) {
            return Err(Failure::Protocol("a fragment that had no credit"));
        }
        *owed += 1;
        Ok(())
    }

    /// Accounts for a message that the peer has begun.
    #[inline(always)]
    pub(super) fn admit(&mut self, context: Context, length: usize) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        if context == Context::PROGRAM {
            if incoming.unreceived >= self.limits.unreceived_bytes {
                return Err(Failure::Protocol("more messages than there is room for"));
            }
            incoming.unreceived = incoming.unreceived.saturating_add(weight(length));
        } else if self.inbox.is_flooded() {
            return Err(Failure::Protocol("more collective calls than can be under way"));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_message(&mut self, record: Record<'_>) -> Result<(), Failure> {
        self.admit(record.context, record.length)?;
        self.inbox.push(record.context, Body::copy(record.rest, record.length));
        self.counters.count(Kinds::RECEIVE, (record.context == Context::PROGRAM).into());
        Ok(())
    }

    /// Accounts for a message that the program has received, and says whether it is time to call
    /// [`Self::report_consumed`].
    #[inline(always)]
    pub(super) fn consume(&mut self, length: usize) -> bool {
        let incoming = &mut self.stream.incoming;
        if self.weightless == 0 {
            incoming.unreceived -= weight(length);
            incoming.consumed += weight(length);
        } else {
            self.weightless -= 1;
        }
        incoming.consumed > self.limits.unreceived_bytes / 4 && !self.stream.is_parting
    }

    /// For the channel to this rank itself: whether something sent has yet to arrive.
    pub(super) fn is_on_its_way_back(&self) -> bool {
        self.is_busy() || self.stream.incoming.taken != self.stream.outgoing.fragments
    }

    #[cold]
    pub(super) fn report_consumed(&mut self) -> Result<(), Failure> {
        let consumed = std::mem::take(&mut self.stream.incoming.consumed);
        self.tell(Context::PROGRAM, Control::Consumed(consumed as u64))?;
        self.ship()
    }

    /// Whether the peer is busy enough for a ring, and has none open.
    #[inline(always)]
    pub(super) fn deserves_ring(&self) -> bool {
        let incoming = &self.stream.incoming;
        incoming.sent_fragments >= BUSY
            && self.limits.ring_credits != 0
            && !self.stream.is_parting
            && incoming.ring.as_ref().is_none_or(|ring| ring.state == RingState::Closed)
    }

    /// Opens the ring if `allowed`, and says whether it has. Without one, SENDs do as well.
    #[cold]
    pub(super) fn open_ring(&mut self, allowed: bool) -> Result<bool, Failure> {
        let incoming = &mut self.stream.incoming;
        incoming.sent_fragments = 0;
        if allowed && incoming.ring.is_none() {
            incoming.ring = RingReader::new(&self.pool.pd, &self.limits).ok();
        }
        let Some(ring) = incoming.ring.as_mut().filter(|_| allowed) else { return Ok(false) };
        ring.state = RingState::Open;
        let address = ring.address();
        self.tell(Context::PROGRAM, Control::RingOpen(address)).map(|()| true)
    }

    /// Before this end sleeps: asks the peer to go back to SENDs.
    pub(super) fn close_ring(&mut self) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        match incoming.ring.as_mut().filter(|ring| ring.state == RingState::Open) {
            Some(ring) => ring.state = RingState::Closing,
            None => return Ok(()),
        }
        incoming.sent_fragments = 0;
        if self.stream.is_parting {
            return Ok(());
        }
        self.tell(Context::PROGRAM, Control::RingClose)
    }

    pub(super) fn polls_ring(&self) -> bool {
        self.stream.incoming.ring.as_ref().is_some_and(|ring| ring.state != RingState::Closed)
    }

    /// Acts on a control record that is about neither a window nor the stream's end.
    pub fn on_control(&mut self, context: Context, control: Control) -> Result<(), Failure> {
        let (outgoing, incoming) = (&mut self.stream.outgoing, &mut self.stream.incoming);
        match control {
            Control::Announce { id, length } => return self.on_announce(context, id, length),
            Control::Accept { id, at } => return self.on_accept(id, at),
            Control::Landed { id } => return self.on_landed(id),
            Control::Consumed(weight) => {
                outgoing.unreceived = outgoing.unreceived.saturating_sub(weight as usize);
            }
            Control::RingOpen(at) => outgoing.ring.at = Some(at),
            Control::RingClose => {
                outgoing.ring.at = None;
                outgoing.spare.drain(..).for_each(|buffer| self.pool.give(buffer));
                return self.tell(context, Control::RingClosed);
            }
            Control::RingClosed => {
                incoming.ring.iter_mut().for_each(|ring| ring.state = RingState::Closed);
            }
            Control::Goodbye { .. } | Control::Window(_) => {}
        }
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::pool::{Pool, Shelf};
    use super::super::ring::RingWriter;
    use super::*;
    use crate::Request;
    use crate::comm::{Limits, Message, Route};
    use std::time::Duration;

    fn channel() -> Channel {
        let (pd, limits) =
            (crate::Device::private().unwrap().alloc_pd().unwrap(), Limits::default());
        let (host, device, qp, qkey) = Default::default();
        let remote = crate::comm::Record { host, device, gid: pd.device().gid(), qp, qkey };
        let (pool, room) = (Pool::new(pd, &limits).into(), Shelf::for_large().into());
        let mut channel = Channel::new(1, Route { local: 0, remote }, limits, pool, room);
        channel.stream.incoming.ring = Some(RingReader::new(&channel.pool.pd, &limits).unwrap());
        channel
    }

    #[test]
    fn only_a_lone_message_that_is_next_takes_the_short_way() {
        let mut channel = channel();
        let (pd, limits) = (channel.pool.pd.clone(), channel.limits);
        let ring = channel.stream.incoming.ring.as_ref().unwrap();
        let (at, (mut qp, _peer)) = (ring.address(), pd.connected_pair().unwrap());
        let mut write = |sequence, records: &[(Context, &[u8])]| {
            let mut fragment = Vec::new();
            for (context, body) in records {
                let start = fragment.len();
                fragment.resize(start + Record::size(body.len()), 0);
                Record::write(&mut fragment[start..], Kind::MESSAGE, *context, body, &[]);
            }
            let trailer = Trailer::new().with_sequence(sequence);
            let (place, trailer) =
                RingWriter::new(&limits).claim(at, fragment.len() + WORD, trailer);
            fragment.extend(trailer.into_bits().to_le_bytes());
            qp.post_send(Request::write(pd.buffer_from(&fragment).unwrap(), place)).unwrap();
            assert!(qp.send_cq().wait(Duration::from_secs(60)).unwrap().ok().is_ok());
        };
        let lone = |channel: &Channel| {
            channel.lone_message().map(|(_, body)| Message { source: 1, body }.into_vec())
        };
        let (bytes, own) = (Vec::from_iter(1..=100), Context::PROGRAM);
        for length in 0..=bytes.len() {
            write(0, &[(own, &bytes[..length])]);
            assert_eq!(lone(&channel).unwrap(), bytes[..length]);
        }
        for (sequence, contexts) in [(1, &[own][..]), (0, &[own, own]), (0, &[Context::JOB])] {
            write(sequence, &Vec::from_iter(contexts.iter().map(|&it| (it, &bytes[..8]))));
            assert_eq!(lone(&channel), None);
        }
        write(0, &[(own, b"late")]);
        channel.inbox.await_large(own, 0);
        assert_eq!(lone(&channel), None);
    }

    #[test]
    fn a_peer_may_spend_its_credits_and_no_more() {
        let (mut channel, limits) = (channel(), Limits::default());
        let mut take = || channel.recycle(Fragment::Written { records: Vec::new(), length: 8 });
        (0..limits.ring_credits).for_each(|_| take().unwrap());
        assert!(take().unwrap_err().to_string().ends_with("a fragment that had no credit"));
    }
}
