//! Graceful disconnect.
//!
//! A rank that leaves the job delivers what it has sent, sends `Disconnect` and accepts nothing
//! more. A rank that releases a peer may reconnect later, so the peer's messages must not be lost
//! either: it keeps receiving after its `Disconnect`, until the peer has delivered everything and
//! replied with its own.

use super::{Channel, Context, Control, Network, State};
use crate::comm::{Failure, Result};
use std::time::Duration;

/// How long a rank that leaves keeps trying to make a connection that has no data to deliver. The
/// peer may have exited, which a real device cannot tell.
const CONNECT_GRACE: Duration = Duration::from_secs(2);

/// The state of a release.
#[derive(Default)]
pub struct Release {
    /// If this side disconnected first, the number of fragments up to and including its
    /// `Disconnect`.
    pub sent_at: Option<u64>,
    /// Whether the peer's `Disconnect` has arrived, and so all of its earlier records.
    pub is_received: bool,
}

impl Channel {
    /// Sends `Disconnect` once everything else is delivered. Says whether the stream can end.
    fn step_disconnect(&mut self, has_left: bool) -> Result<bool, Failure> {
        if has_left
            && self.state == State::ConnectingEager
            && !self.stream.outgoing.has_unconfirmed_data()
            && self.stream.handshake.has_lasted(CONNECT_GRACE)
        {
            return Ok(true);
        }
        let is_drained = self.drain()?;
        let (stream, release) = (&self.stream, &self.stream.release);
        if !is_drained || stream.is_closing || release.sent_at.is_some() {
            return Ok(is_drained && stream.is_closing);
        }
        // Only a rank that begins a release keeps receiving after its `Disconnect`.
        self.stream.is_closing = has_left || release.is_received;
        // Use a SEND, which wakes the peer, and arrives before any error from our QPs' destruction.
        self.stream.outgoing.ring.at = None;
        let disconnect =
            Control::Disconnect { taken: self.stream.incoming.taken, is_final: has_left };
        self.send_control_now(Context::PROGRAM, disconnect)?;
        if !self.stream.is_closing {
            self.stream.release.sent_at = Some(self.stream.outgoing.fragments);
        }
        Ok(false)
    }

    /// Whether both sides have sent `Disconnect`, so that the peer's QPs may vanish at any moment.
    pub(super) fn is_released(&self) -> bool {
        self.stream.is_closing && self.stream.release.is_received
    }
}

impl Network {
    /// Ends a stream of which the peer has accepted `taken` fragments.
    fn close(&mut self, rank: usize, taken: u64, is_final: bool) {
        let Some(channel) = self.existing(rank) else { return };
        let outgoing = &channel.stream.outgoing;
        let delivered = taken >= outgoing.needed && outgoing.rendezvous.is_empty();
        let failure =
            if is_final { Some(Failure::Left) } else { (!delivered).then_some(Failure::Released) };
        channel.end(failure, delivered);
        self.ended(rank);
    }

    /// Ends a stream once the peer has this side's `Disconnect`.
    pub(super) fn finish(&mut self, rank: usize) {
        let sent_at = self.existing(rank).and_then(|channel| channel.stream.release.sent_at);
        self.close(rank, sent_at.unwrap_or(u64::MAX), false);
    }

    /// Handles the peer's `Disconnect`. The peer has accepted `taken` fragments.
    #[cold]
    pub fn on_disconnect(&mut self, rank: usize, taken: u64, is_final: bool) {
        let Some(Channel { stream, .. }) = self.existing(rank) else { return };
        if is_final || stream.release.sent_at.is_some_and(|sent_at| taken >= sent_at) {
            return self.close(rank, taken, is_final);
        }
        stream.release.is_received = true;
        // If both sides disconnected at once, each `Disconnect` serves as the reply to the other.
        stream.is_closing |= stream.release.sent_at.is_some();
    }

    /// Advances the disconnection of a live stream.
    #[cold]
    pub(super) fn step_disconnect(&mut self, rank: usize) -> Result<(), Failure> {
        let has_left = self.has_left;
        if self.existing(rank).map_or(Ok(false), |channel| channel.step_disconnect(has_left))? {
            self.finish(rank);
        }
        Ok(())
    }

    /// Before the process exits: blocks other threads' sends, so that the streams can drain.
    /// Returns the ranks whose delivery is not yet confirmed.
    pub fn stop_sends(&mut self) -> Vec<usize> {
        self.each().for_each(|channel| channel.max_backlog = 0);
        let owed = self.each().filter(|channel| channel.stream.outgoing.has_unconfirmed_data());
        owed.map(|channel| channel.rank).collect()
    }

    /// Whether some peer has released this rank, and their stream has yet to end.
    pub fn is_being_released(&mut self) -> bool {
        self.each().any(|channel| channel.stream.release.is_received)
    }

    /// Advances a disconnection, and returns its outcome once the stream has ended. Unless this
    /// rank has left the job, the channel can then reconnect.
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
