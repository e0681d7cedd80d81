//! The explanations of a QP's requests that fail or wait, and of why it has stopped.

use super::Qp;
use crate::common::{Common, repeat_key};
use crate::journal::Relevance;
use crate::links::SendCursor;
use bnxt_re_backend::{Attempt, Cause, Refusal, Status};
use bnxt_re_hw::WqeType;
use bnxt_re_os::Words;
use std::mem::discriminant;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Shorter waits are ordinary, or end in a failure that is explained.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// What a QP keeps for its explanations.
#[derive(Default)]
pub struct History {
    /// The send queue's `wr_id`s. Only our own driver supplies them, and it explains failed
    /// receives and flushes itself.
    pub ids: Option<Words>,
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

impl Qp {
    pub fn set_send_ids(&mut self, ids: Words) {
        self.history.ids = Some(ids);
    }

    fn request_at(&self, at: SendCursor) -> Attempt {
        let kind = self.sq.wqe_at(at.wqe.slot()).map_or(WqeType::RECEIVE, |wqe| wqe.kind);
        // The table is indexed as CQEs are: one past the WQE, wrapping at the end.
        let ids = self.history.ids.as_ref().map_or(&[][..], |ids| ids.all());
        let id = ids.get(at.wqe.index() as usize + 1).or(ids.first()).map(|id| id.load(Relaxed));
        Attempt { id, ..Attempt::of(name(kind)).on(self.number) }
    }

    /// Explains the send at `at`, whose error CQE is still to be written.
    pub(super) fn explain_send(
        &mut self,
        at: SendCursor,
        status: Status,
        cause: &Cause,
        common: &Common,
    ) {
        let request = self.request_at(at);
        self.history.failed_send = Some((request, status, cause.clone()));
        let told = common.describe_cause(self.number, self.destination, cause);
        common.journal.record((self.number, request.name, &told), || {
            format!("{request} failed with {status}: {told}")
        });
    }

    /// Explains a send that has been refused `tries` times, if the program may seem to hang.
    /// With no `delay` it is never tried again.
    pub(super) fn explain_wait(
        &self,
        at: SendCursor,
        refusal: Refusal,
        delay: Option<Duration>,
        common: &Common,
    ) {
        let tries = self.sq.retries.timeouts.max(self.sq.retries.rnr);
        if tries < u8::MAX && delay.is_some_and(|delay| delay * tries.into() < LONG_WAIT) {
            return;
        }
        common.journal.record_as(Relevance::Wait, (self.number, discriminant(&refusal)), || {
            let (request, peer) =
                (self.request_at(at), common.describe_qp(self.peer(), self.destination));
            let until = match (refusal, delay, self.attributes.rnr_retry) {
                (_, None, _) => " for ever, as its timeout is 0",
                (Refusal::NotReady { .. }, _, Some(7)) => " without limit, as its rnr_retry is 7",
                _ => "",
            };
            format!("{request} waits{until}: {peer} did not take it: {refusal}{}", refusal.advice())
        });
    }

    /// Explains why it is about to stop with an asynchronous event.
    pub(super) fn explain_event(&self, event: &str, cause: &Cause, common: &Common) {
        let (qp, told) = (self.number, common.describe_cause(self.number, self.destination, cause));
        let sentence = || format!("QP {qp} stopped with the event {event}: {told}");
        common.journal.record((qp, &told), sentence);
    }

    /// Explains the receive that it fails, unless the driver will, which knows its id.
    pub(super) fn explain_receive(&self, status: Status, cause: &Cause, common: &Common) {
        if self.history.ids.is_none() {
            self.explain_completion(Attempt::of("RECV").on(self.number), status, cause, common);
        }
    }

    /// Explains the flush of a QP that has stopped, unless the driver will.
    pub(super) fn explain_flush(&self, common: &Common) {
        if let (None, Some(cause)) = (&self.history.ids, &self.failure) {
            let (qp, flushed) = (self.number, Status::Flushed);
            common.journal.record_as(
                Relevance::Flush,
                (qp, flushed as u8, repeat_key(cause)),
                || {
                    let since = self.since(cause);
                    format!("Any request left on QP {qp} gets {flushed}{since}: {cause}")
                },
            );
        }
    }

    /// What began a flush.
    fn since(&self, cause: &Cause) -> String {
        match &self.history.failed_send {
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
            (self.number, is_receive, status as u8, repeat_key(cause)),
            || {
                let told = common.describe_cause(self.number, self.destination, cause);
                let since = if is_flush { self.since(cause) } else { String::new() };
                format!("{request} failed with {status}{since}: {told}")
            },
        );
    }
}
