//! The retry rules, for both transports: what a requester does after a NAK or a timeout.

use super::Stall;
use crate::links::{Links, SendCursor};
use crate::qp::{Context, Qp};
use crate::timers::Timer;
use bnxt_re_backend::{Cause, NakKind, QpState, Refusal, Transport, WqeFault};
use bnxt_re_hw::RequesterStatus;
use std::time::Duration;

/// The tries that have failed since the last success.
#[derive(Clone, Copy, Default)]
pub struct Retries {
    /// With no response, which `retry_cnt` limits.
    pub timeouts: u8,
    /// With an RNR NAK, which `rnr_retry` limits.
    pub rnr: u8,
}

const RNR_FOR_EVER: u8 = 7;

fn status_of(cause: &Cause) -> RequesterStatus {
    match cause {
        Cause::LocalKey(_) => RequesterStatus::LOCAL_PROTECTION,
        Cause::TooLong { .. } | Cause::Malformed { fault: WqeFault::ShortData { .. }, .. } => {
            RequesterStatus::LOCAL_LENGTH
        }
        Cause::Injected { status, .. } => *status,
        Cause::Window(_) => RequesterStatus::MEMORY_MANAGEMENT,
        Cause::RetriesExceeded { .. } => RequesterStatus::RETRIES_EXCEEDED,
        Cause::RnrRetriesExceeded { .. } => RequesterStatus::RNR_RETRIES_EXCEEDED,
        Cause::RefusedByPeer { refusal, .. } => match refusal.into() {
            NakKind::Fatal(status) => status,
            _ => RequesterStatus::BAD_RESPONSE,
        },
        _ => RequesterStatus::LOCAL_QP_OPERATION,
    }
}

/// InfiniBand's RNR timer: 10, 20, 30, 40, 60, 80, 120... µs, with 0 the longest.
fn rnr_delay(timer: u8) -> Duration {
    let code = if timer.is_multiple_of(32) { 32 } else { timer % 32 };
    Duration::from_micros(match code {
        1 => 10,
        _ if code % 2 == 0 => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

/// The RNR timer is a minimum, and each try costs both ends CPU time that a card's would not. So
/// the wait doubles every eight tries, from 10 µs to 10 ms, and adds about an eighth to a stall.
fn rnr_backoff(tries: u8) -> Duration {
    Duration::from_micros(10 << (tries / 8).min(10))
}

impl Qp {
    /// Completes the WQE at `at` with an error, and stops.
    #[cold]
    pub(in crate::qp) fn fail_send(&mut self, at: SendCursor, cause: Cause, cx: &mut Context) {
        let status = status_of(&cause);
        self.explain_send(at, status.into(), &cause, &cx.common);
        let cause = self.record_failure(cause, cx);
        if self.transport == Transport::Ud {
            (self.state, self.failure) = (QpState::Sqe, Some(cause));
            self.sq.halt(cx);
            self.sq.skip_flushed();
        } else {
            self.stop(cause, cx);
        }
        self.sq.finished = None;
        let index =
            if self.sq.variable { at.wqe.slot() } else { self.sq.index_after(at.wqe.index()) };
        cx.complete(self.send_cq, self.requester_cqe(index, status), true);
    }

    /// The local ACK timeout. An attribute of 0 means that there is none.
    pub(in crate::qp) fn ack_timeout(&self) -> Option<Duration> {
        let timeout = self.attributes.timeout.filter(|&timeout| timeout != 0)?;
        Some(Duration::from_nanos(4096 << timeout))
    }

    /// After a timeout has been counted: says whether the request at `at` may be sent again, and
    /// fails it if not. `excused` timeouts do not count against `retry_cnt`.
    pub(in crate::qp) fn may_retry(
        &mut self,
        at: SendCursor,
        last: Refusal,
        excused: usize,
        cx: &mut Context,
    ) -> bool {
        let (tries, limit) = (self.sq.retries.timeouts, self.attributes.retry_count.unwrap_or(0));
        if usize::from(tries) > usize::from(limit) + excused || tries == u8::MAX {
            self.fail_send(at, Cause::RetriesExceeded { peer: self.peer(), tries, last }, cx);
            return false;
        }
        cx.counters.retries += 1;
        true
    }

    /// Takes a NAK of the fragment at `at`. The responder discards the fragments behind it.
    ///
    /// Where a card would stay silent, a responder on a link says why. The requester then waits out
    /// its timeout as if it had heard nothing.
    #[cold]
    pub fn on_nak(&mut self, at: SendCursor, refusal: Refusal, cx: &mut Context) {
        let peer = self.peer();
        let delay = match NakKind::from(&refusal) {
            NakKind::Fatal(_) => {
                return self.fail_send(at, Cause::RefusedByPeer { peer, refusal }, cx);
            }
            NakKind::Rnr { timer } => {
                cx.counters.rnr_naks_received += 1;
                let limit = self.attributes.rnr_retry.unwrap_or(0);
                let tries = self.sq.retries.rnr.saturating_add(1);
                if limit != RNR_FOR_EVER && tries > limit {
                    return self.fail_send(at, Cause::RnrRetriesExceeded { peer, tries }, cx);
                }
                self.sq.retries = Retries { timeouts: 0, rnr: tries };
                Some(rnr_delay(timer).max(rnr_backoff(tries)))
            }
            NakKind::None => {
                self.sq.unanswered = Some(refusal);
                self.sq.retain_mappings(|_| false);
                self.sq.retries.timeouts = self.sq.retries.timeouts.saturating_add(1);
                let timeout = self.ack_timeout();
                if timeout.is_some() {
                    // By the next try, the peer's number may have passed to another process.
                    self.sq.link = None;
                } else if refusal.is_link_failure() {
                    // A card would wait for ever. But a dead peer must fail its connections, and so
                    // must a link that nothing would try to set up again.
                    let cause = Cause::RetriesExceeded { peer, tries: 1, last: refusal };
                    return self.fail_send(at, cause, cx);
                }
                timeout
            }
        };
        self.explain_wait(at, refusal, delay, &cx.common);
        self.sq.discard_outstanding(cx);
        (self.sq.next, self.sq.paused) = (at, true);
        if let Some(delay) = delay {
            cx.timers.start(delay, Timer::Retry(self.sq.id));
        }
    }

    /// Sends again, now that the wait after a NAK is over.
    pub(in crate::qp) fn retry(&mut self, links: &mut Links, cx: &mut Context) {
        self.sq.paused = false;
        if self.sq.unanswered.take().is_none_or(|last| self.may_retry(self.sq.next, last, 0, cx)) {
            self.sq.configure(&self.attributes, self.state);
            self.transmit(links, cx);
        }
    }

    /// Forgets its link, whose responder has gone.
    pub fn forget_link(&mut self) {
        (self.sq.link, self.sq.waiting) = (None, false);
        self.sq.retain_mappings(|_| false);
    }

    /// Goes on after [`Self::forget_link`].
    pub fn on_link_lost(&mut self, refusal: Refusal, links: &mut Links, cx: &mut Context) {
        // With no timeout, it would otherwise wait for ever after an earlier unanswered request.
        if self.sq.paused && self.sq.unanswered.is_some() {
            self.on_nak(self.sq.next, refusal, cx);
        }
        self.transmit(links, cx);
    }

    /// Finds the link to the peer, or starts to send packets. Having no link counts as a timeout.
    #[cold]
    pub(in crate::qp) fn connect(
        &mut self,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        let link = match self.destination {
            Some(to) if to.is_remote || to.is_local && cx.common.wants_packets() => {
                self.use_packets(&to, links, cx);
                return Ok(());
            }
            Some(destination) if !destination.is_local => {
                Err(Refusal::NoRoute(destination.path.gid))
            }
            _ => links.look_up(self.peer(), &cx.common),
        };
        match link {
            Ok(link) => {
                // A mapping is valid only on the link that brought it.
                self.sq.retain_mappings(|_| false);
                self.sq.link = Some(link);
                Ok(())
            }
            Err(refusal) => {
                self.on_nak(self.sq.next, refusal, cx);
                Err(Stall::Handled)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_specification() {
        let micros =
            [0, 1, 2, 3, 4, 5, 12, 14, 28, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 1_280, 163_840, 491_520]);
    }
}
