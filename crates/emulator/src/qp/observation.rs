//! Showing a QP's doorbells, WQEs and fragments to the hooks.

use super::receive_queue::Receive;
use super::responder::Outcome;
use super::{Context, Qp, ReceiveReader};
use crate::common::Common;
use crate::hooks::{PostedReceive, PostedSend, QpView, Receiver};
use crate::transport::shm::Fragment;
use crate::wqe::WqePosition;
use bnxt_re_backend::{Identity, Transport};
use bnxt_re_hw::{Doorbell, Psn};
use bnxt_re_os::Span;
use bnxt_re_os::sync::AtomicU64;

impl Qp {
    /// From now on calls the hooks, and uses no direct access to its peer's memory.
    pub fn attach_hooks(&mut self) {
        (self.sq.is_hooked, self.sq.sends_at_doorbell) = (true, false);
        self.sq.retain_mappings(|_| false);
    }

    pub(super) fn view(&self) -> QpView<'_> {
        let &Self { number, nth, transport, state, ref attributes, .. } = self;
        QpView { number, nth, transport, state, attributes }
    }

    /// Shows a doorbell, and the send WQEs that it announces.
    #[cold]
    pub(super) fn observe_sends(&mut self, doorbell: Doorbell, common: &Common) {
        common.observe(|hooks| hooks.doorbell(doorbell));
        while self.sq.shown.slot() != self.sq.tail {
            let (at, next) = (self.sq.shown, self.sq.next);
            let is_next = at.into_bits() == next.wqe.into_bits();
            let psn = if is_next { next.route.psn() } else { self.sq.shown_psn };
            let (wqe, next_index) = (self.sq.wqe_at(at.slot()), self.sq.index_after(at.index()));
            let next_psn = match &wqe {
                Ok(_) if self.transport == Transport::Ud => psn.plus(1),
                Ok(wqe) if !wqe.kind.is_local() => {
                    psn.plus(Psn::packets(wqe.header.length(), self.sq.mtu_shift))
                }
                _ => psn,
            };
            let end = wqe.as_ref().map_or(self.sq.tail, |wqe| wqe.end);
            let posted = PostedSend { at, next_index, psn, next_psn, wqe };
            common.observe(|hooks| hooks.send(&self.view(), &posted));
            self.sq.shown = WqePosition::new().with_slot(end).with_index(next_index);
            self.sq.shown_psn = next_psn;
        }
    }

    /// [`Self::respond`], between calls to the hooks.
    #[cold]
    pub(super) fn respond_hooked(
        &mut self,
        fragment: &Fragment,
        payload: Span<'_>,
        operands: &[AtomicU64; 2],
        from: Option<Identity>,
        cx: &mut Context,
    ) -> Outcome {
        cx.common.observe(|hooks| hooks.arriving(&self.view(), fragment));
        let admitted = self.inject_on_arrival(*fragment, from, cx);
        let outcome = admitted.and_then(|()| self.respond(fragment, payload, operands, cx));
        let refusal = outcome.as_ref().err().map(|refusal| &**refusal);
        cx.common.observe(|hooks| hooks.answered(&self.view(), fragment, payload, refusal));
        outcome
    }
}

impl ReceiveReader {
    /// Shows the receives that a doorbell announces, and only then lets messages take them.
    pub fn ring(&mut self, doorbell: Doorbell, queue: Receiver, common: &Common) {
        let (entries, tail) = (self.capacity() + 1, doorbell.index());
        while common.is_observed() && tail < entries && self.shown != tail {
            let (index, mut receive) = (self.shown, Receive::default());
            let (header, is_sound) = self.read(index, &mut receive);
            let posted = PostedReceive { index, header, entries: is_sound.then(|| receive.list()) };
            common.observe(|hooks| hooks.receive(queue, &posted));
            self.shown = if index + 1 == entries { 0 } else { index + 1 };
        }
        self.latch(doorbell);
    }
}
