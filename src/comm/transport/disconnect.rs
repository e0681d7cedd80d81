//! Ending a stream in good order.
//!
//! A rank that leaves delivers what it has sent, says goodbye and takes nothing more. One that
//! releases a peer may meet it again, so the peer's messages matter too: it goes on taking them
//! after its goodbye, until the peer has delivered them all and answered with its own.

use super::wire::{Context, Control};
use super::{Channel, Network, State};
use crate::comm::{Failure, Result};

/// How far a release has got.
#[derive(Default)]
pub struct Release {
    /// The fragments of the stream up to this side's goodbye, if it spoke first.
    pub sent_at: Option<u64>,
    /// Whether the peer's goodbye has come, and with it all that the peer has sent.
    pub is_received: bool,
}

impl Channel {
    /// Says goodbye once all else has been delivered, and says whether the stream can end.
    fn step_disconnect(&mut self, has_left: bool) -> Result<bool, Failure> {
        let is_drained = self.drain()?;
        let (stream, release) = (&self.stream, &self.stream.release);
        if !is_drained || stream.is_closing || release.sent_at.is_some() {
            return Ok(is_drained && stream.is_closing);
        }
        if has_left || release.is_received {
            return self.send_disconnect(has_left).map(|()| false);
        }
        // As a SEND, it is ahead of any failure that the end of this side's QPs causes.
        self.stream.outgoing.ring.at = None;
        let taken = self.stream.incoming.taken;
        self.send_control(Context::PROGRAM, Control::Disconnect { taken, is_final: false })?;
        self.close_fragment()?;
        self.stream.release.sent_at = Some(self.stream.outgoing.fragments);
        Ok(false)
    }

    /// Ends the stream for the peer. The draft and the connections must be empty.
    fn send_disconnect(&mut self, is_final: bool) -> Result<(), Failure> {
        // It goes as a SEND, which wakes the peer.
        (self.stream.is_closing, self.stream.outgoing.ring.at) = (true, None);
        let taken = self.stream.incoming.taken;
        self.send_control(Context::PROGRAM, Control::Disconnect { taken, is_final })?;
        self.close_fragment()
    }

    /// Whether both sides have said goodbye, so that the peer's QPs may go at any moment.
    pub(super) fn is_released(&self) -> bool {
        self.stream.is_closing && self.stream.release.is_received
    }
}

impl Network {
    /// Ends a stream whose peer takes just this many of its fragments.
    fn close(&mut self, rank: usize, taken: u64, is_final: bool) {
        let Some(channel) = self.existing(rank) else { return };
        let outgoing = &channel.stream.outgoing;
        let delivered = taken >= outgoing.needed && outgoing.rendezvous.is_empty();
        let failure =
            if is_final { Some(Failure::Left) } else { (!delivered).then_some(Failure::Released) };
        channel.end(failure, delivered);
        self.ended(rank);
    }

    /// Ends a stream on which this side's goodbye has arrived.
    pub(super) fn finish(&mut self, rank: usize) {
        let sent_at = self.existing(rank).and_then(|channel| channel.stream.release.sent_at);
        self.close(rank, sent_at.unwrap_or(u64::MAX), false);
    }

    /// The peer has said goodbye, having taken this many fragments.
    #[cold]
    pub fn on_disconnect(&mut self, rank: usize, taken: u64, is_final: bool) {
        let Some(Channel { stream, .. }) = self.existing(rank) else { return };
        if is_final || stream.release.sent_at.is_some_and(|sent_at| taken >= sent_at) {
            return self.close(rank, taken, is_final);
        }
        stream.release.is_received = true;
        // If the two goodbyes have crossed, each answers the other.
        stream.is_closing |= stream.release.sent_at.is_some();
    }

    /// Takes a step towards the end of a stream that is live.
    #[cold]
    pub(super) fn step_disconnect(&mut self, rank: usize) -> Result<(), Failure> {
        let has_left = self.has_left;
        if self.existing(rank).map_or(Ok(false), |channel| channel.step_disconnect(has_left))? {
            self.finish(rank);
        }
        Ok(())
    }

    /// Before the process exits: makes its other threads' sends wait, so that the streams can
    /// drain. It gives the ranks that may not have all that they were sent.
    pub fn stop_sends(&mut self) -> Vec<usize> {
        self.each().for_each(|channel| channel.max_backlog = 0);
        let owed = self.each().filter(|channel| channel.stream.outgoing.has_unconfirmed_data());
        owed.map(|channel| channel.rank).collect()
    }

    /// Whether some peer has released this rank, and their stream has yet to end.
    pub fn is_being_released(&mut self) -> bool {
        self.each().any(|channel| channel.stream.release.is_received)
    }

    /// Takes a step towards ending a stream, and gives the outcome once it has. Unless this rank
    /// has left, the channel is then as new.
    pub fn disconnect(&mut self, rank: usize) -> Option<Result<()>> {
        let Some(channel) = self.existing(rank) else { return Some(Ok(())) };
        if channel.is_live() {
            let outcome = self.step_disconnect(rank);
            _ = self.track(rank, outcome);
        }
        let outcome = self.existing(rank).filter(|channel| !channel.is_live())?.check_delivered();
        if !self.has_left && !self.is_broken() {
            let channel = self.existing(rank)?;
            (channel.state, channel.failure, channel.lost_data) = (State::Closed, None, false);
            self.unreported.retain(|&failed| failed != rank);
        }
        Some(outcome)
    }
}
