//! Turning responses into CQEs.

use super::{Retries, list_cause};
use crate::links::{Outstanding, SendCursor};
use crate::memory::scatter::{self, Direction};
use crate::qp::context::count_traffic;
use crate::qp::{Context, Qp};
use crate::transport::shm::{Response, Tag};
use bnxt_re_backend::{Cause, Result};
use bnxt_re_hw::{Cqe, CqeControl, RequesterCqe, RequesterStatus, WqeFlags};
use bnxt_re_os::Span;

impl Qp {
    /// Completes the WQE at the cursor, which needs no response.
    #[inline(always)]
    pub(in crate::qp) fn finish_now(&mut self, flags: WqeFlags, end: u32, cx: &mut Context) {
        self.sq.pass(end);
        self.finish_before(self.sq.next.wqe.index(), flags.contains(WqeFlags::SIGNALLED), cx);
    }

    #[inline(always)]
    fn finish_before(&mut self, index: u32, signalled: bool, cx: &mut Context) {
        self.sq.finished = Some(index as u16);
        if signalled {
            cx.complete(self.send_cq, self.requester_cqe(index, RequesterStatus::OK), false);
        }
    }

    #[inline]
    pub(in crate::qp) fn requester_cqe(&self, index: u32, status: RequesterStatus) -> Cqe {
        let body = RequesterCqe::of(self.handle, index as u16);
        Cqe { body: body.to_words(), control: CqeControl::new().with_status(status.0) }
    }

    /// Takes the response to one fragment, or to a run of fragments with the same tag.
    #[inline(always)]
    pub fn on_link_response(&mut self, response: &Response<'_, Outstanding>, cx: &mut Context) {
        let (tag, at) = (response.tag, response.note.at);
        if response.may_be_nak()
            && let Some(refusal) = response.refusal()
        {
            return self.on_nak(at, refusal, cx);
        }
        if tag.kind().fetches() {
            if let Err(cause) = self.scatter_response(at, response.payload(), cx) {
                return self.fail_send(at, *cause, cx);
            }
            self.sq.fetches = self.sq.fetches.saturating_sub(tag.last().into());
        }
        self.on_accepted(tag, at, response.count, cx);
    }

    /// The responder has accepted this many fragments with the same tag, of which the last began at
    /// `at`.
    #[inline(always)]
    pub(in crate::qp) fn on_accepted(
        &mut self,
        tag: Tag,
        at: SendCursor,
        fragments: u32,
        cx: &mut Context,
    ) {
        self.sq.in_flight -= fragments;
        self.sq.retries = Retries::default();
        let bytes = fragments * u32::from(tag.length());
        count_traffic(
            &mut cx.counters.requested,
            tag.kind(),
            bytes,
            fragments * u32::from(tag.last()),
        );
        if tag.last() {
            self.finish_before(self.sq.index_after(at.wqe.index()), tag.signalled(), cx);
        }
        if self.sq.draining.is_some() {
            self.check_drained(cx);
        }
    }

    #[inline(never)]
    pub(in crate::qp) fn scatter_response(
        &self,
        at: SendCursor,
        fetched: Span<'_>,
        cx: &mut Context,
    ) -> Result<(), Box<Cause>> {
        if self.sq.is_hooked {
            cx.common.observe(|hooks| hooks.storing_response());
        }
        let wqe = self
            .sq
            .wqe_at(at.wqe.slot())
            .map_err(|fault| Cause::Malformed { slot: at.wqe.slot(), fault })?;
        scatter::copy(Direction::Scatter, wqe.entries(), at.offset, fetched, self.pd, &mut cx.keys)
            .map_err(|fault| Box::new(list_cause(at.wqe.slot(), fault)))
    }
}
