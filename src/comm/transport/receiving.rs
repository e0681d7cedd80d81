//! Merges the fragments of the three paths into one ordered stream.

use super::parts::Assembly;
use super::rendezvous::RendezvousRecv;
use super::ring::{RingReader, RingState};
use super::{Channel, Context, Control, Kind, SendPath, Trailer, WORD, WireRecord};
use crate::comm::Failure;
use crate::{Buffer, Completion};
use std::collections::VecDeque;

/// From this size it pays to copy a fragment's only message straight from the ring to its
/// destination.
pub const IN_PLACE_BYTES: usize = 512;

/// A fragment in its receive buffer.
pub struct Arrival {
    path: SendPath,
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
    /// For each connection, the fragments that have arrived and are not yet taken.
    held: [VecDeque<Arrival>; 2],
    pub ring: Option<RingReader>,
    pub sent_fragments: u32,
    /// Whether the last fragment came through the ring, so that the next probably will.
    pub last_was_ring: bool,
    pub assembly: Option<Assembly>,
    pub rendezvous: Vec<RendezvousRecv>,
    /// The charge for the messages in the inbox, and for those that the program has received since
    /// the last `Consumed`.
    pub unreceived: usize,
    pub consumed: usize,
    /// Whether anything has arrived since the last probe.
    pub has_traffic: bool,
}

impl Channel {
    /// Handles a receive completion.
    #[inline]
    pub(super) fn on_arrival(
        &mut self,
        path: SendPath,
        completion: Completion,
    ) -> Result<(), Failure> {
        let Some((records, trailer)) = completion.data().split_last_chunk::<WORD>() else {
            return Err(Failure::Protocol("a fragment with no trailer"));
        };
        let (length, trailer) = (records.len(), Trailer::from_bits(u64::from_le_bytes(*trailer)));
        let buffer = completion.into_buffer().expect("every receive has a buffer");
        self.stream.incoming.has_traffic = true;
        if length == 0 {
            self.stream.connections[path as usize].post_receive(buffer)?;
        } else {
            let arrival = Arrival { path, sequence: trailer.sequence(), buffer, length };
            self.stream.incoming.held[path as usize].push_back(arrival);
        }
        self.take_credits(trailer)
    }

    /// Whether no received SEND is waiting. A later progress pass will find whatever is in the
    /// ring.
    #[inline]
    pub fn holds_no_fragment(&self) -> bool {
        self.stream.incoming.held.iter().all(VecDeque::is_empty)
    }

    /// The next fragment in sequence, if it has arrived.
    #[inline]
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
        (incoming.taken, incoming.has_traffic) = (incoming.taken + 1, true);
        self.take_credits(trailer)?;
        if length >= IN_PLACE_BYTES && self.take_in_place(length)? {
            length = 0;
        }
        let records = self.stream.incoming.ring.as_mut().expect("as above").take(length);
        Ok(Some(Fragment::Written { records, length }))
    }

    /// If the `size` bytes of records in the ring are a single message or part, copies it straight
    /// to the message's final storage. Says whether it did.
    #[inline(never)]
    fn take_in_place(&mut self, size: usize) -> Result<bool, Failure> {
        let ring = self.stream.incoming.ring.as_ref().expect("it has a fragment");
        // A nearly full fragment is probably part of a stream, where latency does not matter.
        if size <= self.limits.eager_bytes / 4 * 3 {
            ring.prefetch(size);
        }
        let (kind, context, length) = WireRecord::head(ring.word(size));
        let (whole, lead) = match kind {
            _ if WireRecord::size(length) != size || self.stream.is_closing => return Ok(false),
            Kind::MESSAGE => (length, 0),
            Kind::PART => (ring.word(size - WORD) as usize, WORD),
            _ => return Ok(false),
        };
        let mut assembly = self.assembly(context, whole)?;
        let ring = self.stream.incoming.ring.as_ref().expect("as above");
        ring.read(size - WORD - lead, assembly.room(length - lead)?);
        self.store_or_deliver(assembly);
        Ok(true)
    }

    /// Reposts a fragment's receive or frees its ring slot, and owes the peer a credit.
    #[inline]
    pub fn recycle(&mut self, fragment: Fragment) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        incoming.last_was_ring = matches!(fragment, Fragment::Written { .. });
        let path = match fragment {
            Fragment::Written { records, .. } => {
                incoming.ring.as_mut().expect("it has lent the room").room = records;
                SendPath::Ring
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

    /// For a rank's channel to itself: whether anything sent has yet to arrive.
    pub(super) fn has_loopback_pending(&self) -> bool {
        self.is_busy() || self.stream.incoming.taken != self.stream.outgoing.fragments
    }

    /// Handles a control record, other than `Window` and `Disconnect`.
    pub fn on_control(&mut self, context: Context, control: Control) -> Result<(), Failure> {
        let (outgoing, incoming) = (&mut self.stream.outgoing, &mut self.stream.incoming);
        match control {
            Control::RendezvousRequest { id, length } => {
                return self.on_rendezvous_request(context, id, length);
            }
            Control::RendezvousReply { id, at } => return self.on_rendezvous_reply(id, at),
            Control::RendezvousUnregistered { id } => return self.on_rendezvous_unregistered(id),
            Control::RendezvousDone { id } => return self.on_rendezvous_done(id),
            Control::Consumed(charge) => {
                outgoing.unreceived = outgoing.unreceived.saturating_sub(charge as usize);
            }
            Control::RingOpen(at) => outgoing.ring.at = Some(at),
            Control::RingClose => {
                outgoing.ring.at = None;
                outgoing.spare.drain(..).for_each(|buffer| self.pool.give(buffer));
                return self.send_control(context, Control::RingClosed);
            }
            Control::RingClosed => {
                incoming.ring.iter_mut().for_each(|ring| ring.state = RingState::Closed);
            }
            Control::Disconnect { .. } | Control::Window(_) => {}
        }
        Ok(())
    }
}
