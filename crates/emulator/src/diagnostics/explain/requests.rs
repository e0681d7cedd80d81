//! The sentences for requests that fail or wait, QPs that stop and datagrams that are dropped.

use super::pages::Relevance;
use crate::common::Common;
use crate::port::Destination;
use crate::qp::Qp;
use crate::requester::Cursor;
use bnxt_re_backend::{Attempt, Cause, CqId, Identity, KeyFault, QpNum, Refusal, SendIds, Status};
use bnxt_re_hw::WqeType;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

/// Shorter waits are ordinary, or end in a failure that is explained.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// What a QP keeps for its explanations.
#[derive(Default)]
pub struct Story {
    /// Our own driver gives these, and also reports the receives that fail and what it flushes.
    pub ids: Option<Arc<dyn SendIds>>,
    /// The send that last failed, and how.
    failed_send: Option<(Attempt, Status, Cause)>,
}

fn name(kind: WqeType) -> &'static str {
    match kind {
        _ if kind.is_send() => "SEND",
        _ if kind.is_write() => "WRITE",
        WqeType::RDMA_READ => "READ",
        WqeType::CMP_AND_SWP => "CAS",
        WqeType::FETCH_AND_ADD => "FAA",
        WqeType::BIND => "BIND",
        WqeType::LOCAL_INV => "LOCAL_INV",
        _ => "A request",
    }
}

/// What makes two causes the same mistake, whatever their addresses and lengths.
fn topic(cause: &Cause) -> impl std::hash::Hash + use<> {
    let (peer, refusal) = match *cause {
        Cause::Dropped { from, to, refusal } => (Some([from, to]), Some(discriminant(&refusal))),
        _ => (None, None),
    };
    (discriminant(cause), peer, refusal)
}

fn process(Identity { process, rank, .. }: Identity) -> String {
    format!("process {process}{}", rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default())
}

impl Common {
    /// "QP 0x12 of process 311". The process may have died since.
    fn introduce(&self, qp: QpNum, way: Option<Destination>) -> String {
        if let Some(way) = way.filter(|way| way.is_remote) {
            return format!("QP {qp} at {}", way.path.gid.to_canonical());
        }
        // A datagram's number may be another host's.
        match self.member.owner(qp).filter(|_| way.is_some() || self.host.is_none()) {
            Some(owner) => format!("QP {qp} of {}", process(owner)),
            None => format!("QP {qp}"),
        }
    }

    /// A cause at `own`, with the process at the other end and the likely fix.
    fn tell(&self, own: QpNum, way: Option<Destination>, cause: &Cause) -> String {
        let peer = match *cause {
            Cause::RefusedByPeer { peer, refusal: Refusal::Key(refusal) }
                if let KeyFault::Bounds { start, length } = refusal.fault
                    && let Some(owner) = self.member.owner(peer).map(process) =>
            {
                return format!(
                    "{} the {length}-byte region that {owner} registered at {start:#x} (rkey {}), \
                     so QP {peer} refused it{}",
                    refusal.overreach(start, length),
                    refusal.key,
                    cause.advice()
                );
            }
            Cause::RefusedByPeer { peer, .. }
            | Cause::RetriesExceeded { peer, .. }
            | Cause::RnrRetriesExceeded { peer, .. }
            | Cause::RefusedRequest { peer, .. } => peer,
            Cause::Dropped { from, to, .. } if to == own => from,
            Cause::Dropped { to, .. } => to,
            _ => return format!("{cause}{}", cause.advice()),
        };
        // A cause knows only its peer's number, so the process goes in where that is first said.
        let (mut text, short) = (cause.to_string(), format!("QP {peer}"));
        let is_whole = |&at: &usize| text[at + short.len()..].starts_with([' ', ':']);
        if let Some(at) = text.match_indices(&short).map(|(at, _)| at).find(is_whole) {
            text.replace_range(at..at + short.len(), &self.introduce(peer, way));
        }
        format!("{text}{}", cause.advice())
    }

    /// Explains the incidents that stop no request and no QP of their own.
    pub fn explain_incident(&self, qp: QpNum, cause: &Cause) {
        match cause {
            Cause::Dropped { refusal, .. } => {
                // UD's users expect these losses, and recover from them.
                let relevance = match refusal {
                    Refusal::NotReady { .. } | Refusal::Congested | Refusal::PeerGone => {
                        Relevance::Routine
                    }
                    _ => Relevance::Failure,
                };
                self.journal.record_as(relevance, topic(cause), || {
                    let mut sentence = self.tell(qp, None, cause);
                    sentence[..1].make_ascii_uppercase();
                    sentence
                })
            }
            Cause::DeviceFailed(_) => self
                .journal
                .record(topic(cause), || format!("The event DEVICE_FATAL was raised: {cause}")),
            _ => {}
        }
    }

    pub fn explain_overrun(&self, cq: CqId, cause: &Cause) {
        self.journal.record((cq, topic(cause)), || {
            format!("The event CQ_ERR was raised, and the CQ takes no more completions: {cause}")
        });
    }
}

impl Qp {
    fn request_at(&self, at: Cursor) -> Attempt {
        let kind = self.sq.wqe_at(at.wqe.slot()).map_or(WqeType::RECEIVE, |wqe| wqe.kind);
        let id = self.story.ids.as_ref().and_then(|ids| ids.id(at.wqe.index()));
        Attempt { id, ..Attempt::of(name(kind)).on(self.number) }
    }

    /// Explains the send at `at`, whose error CQE is still to be written.
    pub fn explain_send(&mut self, at: Cursor, status: Status, cause: &Cause, common: &Common) {
        let request = self.request_at(at);
        self.story.failed_send = Some((request, status, cause.clone()));
        let told = common.tell(self.number, self.destination, cause);
        common.journal.record((self.number, request.name, &told), || {
            format!("{request} failed with {status}: {told}")
        });
    }

    /// Explains a send that has been refused `tries` times, if the program may seem to hang.
    /// With no `delay` it is never tried again.
    pub fn explain_wait(
        &self,
        at: Cursor,
        refusal: Refusal,
        delay: Option<Duration>,
        common: &Common,
    ) {
        let tries = self.sq.retries[0].max(self.sq.retries[1]);
        if tries < u8::MAX && delay.is_some_and(|delay| delay * tries.into() < LONG_WAIT) {
            return;
        }
        common.journal.record_as(Relevance::Wait, (self.number, discriminant(&refusal)), || {
            let (request, peer) =
                (self.request_at(at), common.introduce(self.peer(), self.destination));
            let until = match (refusal, delay, self.attributes.rnr_retry) {
                (_, None, _) => " for ever, as its timeout is 0",
                (Refusal::NotReady { .. }, _, Some(7)) => " without limit, as its rnr_retry is 7",
                _ => "",
            };
            format!("{request} waits{until}: {peer} did not take it: {refusal}{}", refusal.advice())
        });
    }

    /// Explains why it is about to stop with an asynchronous event.
    pub fn explain_event(&self, event: &str, cause: &Cause, common: &Common) {
        let (qp, told) = (self.number, common.tell(self.number, self.destination, cause));
        let sentence = || format!("QP {qp} stopped with the event {event}: {told}");
        common.journal.record((qp, &told), sentence);
    }

    /// Explains the receive that it fails, unless the driver will, which knows its id.
    pub fn explain_receive(&self, status: Status, cause: &Cause, common: &Common) {
        if self.story.ids.is_none() {
            self.explain_completion(Attempt::of("RECV").on(self.number), status, cause, common);
        }
    }

    /// Explains the flush of a QP that has stopped, unless the driver will.
    pub fn explain_flush(&self, common: &Common) {
        if let (None, Some(cause)) = (&self.story.ids, &self.failure) {
            let (qp, flushed) = (self.number, Status::Flushed);
            common.journal.record_as(Relevance::Flush, (qp, flushed as u8, topic(cause)), || {
                let since = self.since(cause);
                format!("Any request left on QP {qp} gets {flushed}{since}: {cause}")
            });
        }
    }

    /// What began a flush.
    fn since(&self, cause: &Cause) -> String {
        match &self.story.failed_send {
            Some((send, status, first)) if first == cause => {
                let send = Attempt { subject: None, ..*send };
                format!(", since the QP stopped when {send} failed with {status}")
            }
            _ => ", since the QP had stopped".into(),
        }
    }

    pub fn explain_completion(
        &self,
        request: Attempt,
        status: Status,
        cause: &Cause,
        common: &Common,
    ) {
        let (is_receive, is_flush) = (request.name == "RECV", status == Status::Flushed);
        common.journal.record_as(
            if is_flush { Relevance::Flush } else { Relevance::Failure },
            (self.number, is_receive, status as u8, topic(cause)),
            || {
                let told = common.tell(self.number, self.destination, cause);
                let since = if is_flush { self.since(cause) } else { String::new() };
                format!("{request} failed with {status}{since}: {told}")
            },
        );
    }
}
