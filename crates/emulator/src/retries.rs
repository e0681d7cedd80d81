//! What a requester does when it is refused: wait and resend, or fail.

use crate::context::Context;
use crate::links::Links;
use crate::qp::Qp;
use crate::requester::{Cursor, Stop};
use bnxt_re_backend::{Cause, QpState, Refusal, Reply, Transport, WqeFault};
use bnxt_re_hw::RequesterStatus;
use std::time::Duration;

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
            Reply::Fatal(status) => status,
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
    pub fn fail_send(&mut self, at: Cursor, cause: Cause, cx: &mut Context) {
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

    /// Takes a refusal of the fragment at `at`. The responder discards those behind it.
    #[cold]
    pub fn on_refusal(&mut self, at: Cursor, refusal: Refusal, cx: &mut Context) {
        let peer = self.peer();
        let delay = match Reply::from(&refusal) {
            Reply::Fatal(_) => {
                return self.fail_send(at, Cause::RefusedByPeer { peer, refusal }, cx);
            }
            Reply::NotReady { timer } => {
                cx.counters.rnr_naks_received += 1;
                let (limit, tries) =
                    (self.attributes.rnr_retry.unwrap_or(0), self.sq.retries[1].saturating_add(1));
                if limit != RNR_FOR_EVER && tries > limit {
                    return self.fail_send(at, Cause::RnrRetriesExceeded { peer, tries }, cx);
                }
                self.sq.retries = [0, tries];
                Some(rnr_delay(timer).max(rnr_backoff(tries)))
            }
            Reply::Silence => {
                self.sq.silence = Some(refusal);
                self.sq.retain_mappings(|_| false);
                self.sq.retries[0] += 1;
                match self.attributes.timeout.unwrap_or(0) {
                    // A card would wait for ever, but a dead peer must fail its connections, and so
                    // must a link that nothing would try to make again.
                    0 if refusal.leaves_no_link() => {
                        return self.fail_send(
                            at,
                            Cause::RetriesExceeded { peer, tries: 1, last: refusal },
                            cx,
                        );
                    }
                    0 => None,
                    timeout => {
                        // By the next try, the peer's number may have passed to another process.
                        self.sq.link = None;
                        Some(Duration::from_nanos(4096 << timeout))
                    }
                }
            }
        };
        self.explain_wait(at, refusal, delay, &cx.common);
        self.sq.disown(cx);
        (self.sq.next, self.sq.paused) = (at, true);
        if let Some(delay) = delay {
            cx.timers.start(delay, self.sq.sender);
        }
    }

    /// The wait after a refusal is over.
    pub fn on_alarm(&mut self, links: &mut Links, cx: &mut Context) {
        if self.transport == Transport::Ud {
            return self.on_datagram_alarm(links, cx);
        }
        self.sq.paused = false;
        if let Some(last) = self.sq.silence.take() {
            let tries = self.sq.retries[0];
            if tries > self.attributes.retry_count.unwrap_or(0) {
                return self.fail_send(
                    self.sq.next,
                    Cause::RetriesExceeded { peer: self.peer(), tries, last },
                    cx,
                );
            }
            cx.counters.retries += 1;
        }
        self.sq.configure(&self.attributes, self.state);
        self.transmit(links, cx);
    }

    /// Finds the lane to the peer. Having none is the same as getting no answer.
    #[cold]
    pub fn connect(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stop> {
        let link = match self.destination {
            Some(to) if to.is_remote || to.is_local && cx.common.wants_packets() => {
                self.take_off(&to, links, cx);
                return Ok(());
            }
            Some(destination) if !destination.is_local => {
                Err(Refusal::NoRoute(destination.path.gid))
            }
            _ => links.look_up(self.peer(), &cx.common),
        };
        match link {
            Ok(link) => {
                // Tickets mean something only on the lane that they came by.
                self.sq.retain_mappings(|_| false);
                self.sq.link = Some(link);
                Ok(())
            }
            Err(refusal) => {
                self.on_refusal(self.sq.next, refusal, cx);
                Err(Stop::Handled)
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
