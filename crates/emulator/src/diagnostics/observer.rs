//! The view of the rings that the checker and the tracer share.

use crate::common::Common;
use crate::context::Context;
use crate::keys::{Claim, Region};
use crate::qp::Qp;
use crate::receives::{Receive, ReceiveReader};
use crate::requester::Position;
use crate::responder::Verdict;
use crate::transport::shm::Fragment;
use crate::wqe::Wqe;
use bnxt_re_backend::{
    AhId, CqId, Identity, Key, PdId, QpNum, QpSpec, Refusal, SrqId, Transport, WqeFault,
};
use bnxt_re_hw::{Cqe, Doorbell, Psn, ReceiveHeader, Sge};
use bnxt_re_os::sync::AtomicU64;
use bnxt_re_os::{QueueRegisters, Span};
use std::fmt;
use std::sync::Arc;

/// Something that a program makes and destroys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Object {
    Qp(QpNum),
    Srq(SrqId),
    Cq(CqId),
    /// By its first key.
    Window(Key),
    Region(Key),
    AddressHandle(AhId),
    Pd(PdId),
}

impl Object {
    pub(crate) fn noun_and_number(self) -> (&'static str, u32) {
        match self {
            Self::Qp(qp) => ("QP", qp.0),
            Self::Srq(srq) => ("SRQ", srq.0),
            Self::Cq(cq) => ("CQ", cq.0),
            Self::Window(key) => ("window", key.0),
            Self::Region(key) => ("region", key.0),
            Self::AddressHandle(ah) => ("address handle", ah.0),
            Self::Pd(pd) => ("protection domain", pd.0),
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (noun, number) = self.noun_and_number();
        write!(f, "{noun} {number:#x}")
    }
}

/// Whose receive queue it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Receiver {
    Qp(QpNum),
    Srq(SrqId),
}

/// A send WQE that a doorbell has just announced.
pub struct PostedSend<'a> {
    pub at: Position,
    /// The index that its CQE will hold.
    pub next_index: u32,
    /// The PSNs of its first packet and of the next WQE's.
    pub psn: Psn,
    pub next_psn: Psn,
    /// After a fault, nothing more of that doorbell is shown.
    pub wqe: Result<Wqe<'a>, WqeFault>,
}

/// A receive WQE that a doorbell has just announced.
pub struct PostedReceive<'a> {
    pub index: u32,
    pub header: ReceiveHeader,
    /// `None` if it is malformed.
    pub entries: Option<&'a [Sge]>,
}

/// Is told what passes through a NIC. Any of the NIC's locks may be held, so it must take none.
#[allow(unused_variables)]
pub trait Observer: Send + Sync {
    /// Any doorbell, before the WQEs that it announces.
    fn doorbell(&self, doorbell: Doorbell) {}
    /// Before the WQE is acted on.
    fn send(&self, qp: &Qp, posted: &PostedSend<'_>) {}
    /// Before any message can take it.
    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {}
    /// Before a fragment is served or refused.
    fn arriving(&self, qp: &Qp, fragment: &Fragment) {}
    /// After that, and before its CQE.
    fn answered(&self, qp: &Qp, fragment: &Fragment, payload: Span<'_>, refusal: Option<&Refusal>) {
    }
    /// Before a peer reaches a region or a window whose pages have moved or been protected.
    fn indirect_access(&self, qp: QpNum, claim: Claim, region: &Region) {}
    /// Before what a READ or an atomic has fetched is stored.
    fn landing(&self) {}
    /// Before a CQE is written, so its phase is not yet set.
    fn completion(&self, cq: CqId, cqe: Cqe) {}

    fn qp_created(&self, qp: &Qp, spec: &QpSpec) {}
    /// After a change of attributes that the program asked for.
    fn qp_changed(&self, qp: &Qp) {}
    fn cq_created(&self, cq: CqId, entries: u32, registers: &Arc<QueueRegisters>) {}
    /// Before any CQE is written to the new ring.
    fn cq_resized(&self, cq: CqId, entries: u32) {}
    fn srq_created(&self, srq: SrqId, entries: u32) {}
    fn registered(&self, region: &Region) {}
    /// For the objects that have no method of their own.
    fn created(&self, object: Object) {}
    /// A region's memory must not be touched once this has returned.
    fn destroyed(&self, object: Object) {}
}

impl Common {
    #[inline(always)]
    pub fn is_observed(&self) -> bool {
        !self.observers.is_empty()
    }

    #[inline(always)]
    pub fn observe(&self, mut tell: impl FnMut(&dyn Observer)) {
        self.observers.iter().for_each(|observer| tell(&**observer));
    }

    /// Has a driver deliver this queue's doorbells, if anybody wants to see them.
    pub fn hear(&self, registers: &QueueRegisters) {
        if self.is_observed() {
            registers.watch();
            registers.ask_to_be_prompt();
        }
    }
}

impl Qp {
    /// Shows a doorbell that has been taken, and the send WQEs that it announces.
    #[cold]
    pub fn show_sends(&mut self, doorbell: Doorbell, common: &Common) {
        common.observe(|observer| observer.doorbell(doorbell));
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
            common.observe(|observer| observer.send(self, &posted));
            self.sq.shown = Position::new().with_slot(end).with_index(next_index);
            self.sq.shown_psn = next_psn;
        }
    }

    /// As [`Self::respond`], in view of the fault rules and the observers.
    #[cold]
    pub fn respond_watched(
        &mut self,
        fragment: &Fragment,
        payload: Span<'_>,
        operands: &[AtomicU64; 2],
        from: Option<Identity>,
        cx: &mut Context,
    ) -> Verdict {
        cx.common.observe(|observer| observer.arriving(self, fragment));
        let open = self.obstruct(*fragment, from, cx);
        let verdict = open.and_then(|()| self.respond(fragment, payload, operands, cx));
        let refusal = verdict.as_ref().err().map(|refusal| &**refusal);
        cx.common.observe(|observer| observer.answered(self, fragment, payload, refusal));
        verdict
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
            common.observe(|observer| observer.receive(queue, &posted));
            self.shown = if index + 1 == entries { 0 } else { index + 1 };
        }
        self.latch(doorbell);
    }
}
