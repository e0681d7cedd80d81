//! An ACK that waits for a reply, so that one pass through the kernel's stack carries both.
//!
//! In a UDP GSO datagram only the last segment may be shorter, so the ACK follows the reply. Any
//! other packet sends the ACK ahead of itself.

use crate::backoff::AdaptiveBackoff;
use crate::transport::roce::{Batch, Header, IpUdpFields, Operation};
use bnxt_re_os::sync::tuning::ACK_DELAY;
use std::time::Instant;

/// An engine delays at most one ACK.
#[derive(Default)]
pub struct DelayedAck {
    waiting: Option<(IpUdpFields, Header, Instant)>,
    backoff: AdaptiveBackoff,
}

impl DelayedAck {
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.waiting.as_ref().is_some_and(|(.., since)| since.elapsed() >= ACK_DELAY)
    }

    /// Keeps an ACK, unless recent ones have waited in vain. Says whether it has.
    pub fn keep(&mut self, envelope: IpUdpFields, ack: Header) -> bool {
        let keeps = self.waiting.is_none() && self.backoff.should_wait();
        if keeps {
            self.waiting = Some((envelope, ack, Instant::now()));
        }
        keeps
    }

    /// Precedes the adding of a packet with `length` bytes of payload to `batch`.
    #[inline]
    pub fn before_packet(&mut self, batch: &mut Batch, header: &Header, length: usize) {
        let Some((_, ack, _)) = &self.waiting else { return };
        let is_reply = header.to == ack.to && matches!(header.operation, Operation::Request(_));
        if !(is_reply && header.last && length != 0 && batch.entries.is_empty()) {
            self.release(batch);
        }
    }

    /// Adds the ACK to `batch`. The wait has paid if a reply is there.
    pub fn release(&mut self, batch: &mut Batch) {
        if let Some((envelope, ack, _)) = self.waiting.take() {
            self.backoff.note(!batch.entries.is_empty());
            _ = batch.push(envelope, &ack, 0, |_| Ok::<(), ()>(()));
        }
    }
}
