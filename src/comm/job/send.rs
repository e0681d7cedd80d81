//! Sending messages.

use crate::comm::transport::Context;
use crate::comm::{Error, Job, Result};
use std::time::Duration;

/// Where a message goes, and how long its sender may wait for room.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub context: Context,
    pub rank: usize,
    pub timeout: Option<Duration>,
}

impl Job {
    /// Sends `bytes`, waiting while the queue to that rank is full. A message of over eight
    /// maximum-size fragments is not copied: the call waits until it has been written to that
    /// rank. As for any other, only [`flush`](super::Endpoint::flush) confirms its delivery.
    ///
    /// The first message of a burst leaves at once. In a quick stream the others are coalesced:
    /// they leave when a fragment is full, at the next call that waits or polls, or within two
    /// milliseconds.
    #[inline]
    pub fn send(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        self.send_to(Envelope { context: Context::PROGRAM, rank, timeout: None }, bytes)
    }

    /// As [`Self::send`], but it never waits. A full queue gives [`Error::Full`].
    #[inline]
    pub fn try_send(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        let timeout = Some(Duration::ZERO);
        self.send_to(Envelope { context: Context::PROGRAM, rank, timeout }, bytes)
    }

    #[inline(always)]
    pub(super) fn send_to(&self, to: Envelope, bytes: &[u8]) -> Result<()> {
        let joined = self.shared().without_progress(
            #[inline(always)]
            |engine| {
                engine.network.existing(to.rank)?.try_coalesce(to.context, bytes, engine.passes)
            },
        );
        joined.map_or_else(|| self.send_slow(to, bytes), Ok)
    }

    #[inline(never)]
    fn send_slow(&self, to: Envelope, bytes: &[u8]) -> Result<()> {
        if bytes.len() > self.limits().rendezvous_threshold() {
            return self.send_large(to, bytes);
        }
        let (shared, Envelope { context, rank, timeout }) = (self.shared(), to);
        let sent = shared.wait_for(
            timeout,
            #[inline(always)]
            |engine| {
                let pass = engine.passes;
                let channel = match engine.network.open(rank) {
                    Ok(channel) => Some(channel).filter(|channel| channel.has_room(context))?,
                    Err(error) => return Some(Err(error)),
                };
                let fragments = channel.stream.outgoing.fragments;
                let sent = channel.send_message(context, bytes, pass);
                let is_due =
                    channel.stream.outgoing.fragments != fragments && channel.should_poll();
                let sent = engine.network.track(rank, sent);
                if is_due && engine.poll_completions() {
                    shared.waiters.notify();
                }
                Some(sent)
            },
        );
        if let Some(sent) = sent { sent } else { Err(Error::Full { rank }) }
    }
}
