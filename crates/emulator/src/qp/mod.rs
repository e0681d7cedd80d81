//! A QP in the device: its state machine, its requester and its responder.
//!
//! Its fields are private to this folder. The engine drives it through the `pub` methods, and lends
//! it the [`Context`] and the [`Links`] for each call.

mod context;
mod datagram;
mod explain;
mod fast_path;
mod injection;
mod observation;
mod placement;
mod receive_queue;
mod requester;
mod responder;
mod roce;
mod snapshot;
mod states;

pub use context::{Context, Deferred};
pub use datagram::record_drop;
pub use fast_path::{BATCH, BATCH_BYTES, batch_cost};
pub use placement::{Placed, Placements};
pub use receive_queue::ReceiveReader;
pub use snapshot::{PacketCount, QpSnapshot};

use crate::common::{Destination, PacketPath};
use crate::hooks::Object;
use crate::links::Links;
use crate::timers::{RequesterId, Timer};
use bnxt_re_backend::{
    AsyncEvent, Cause, CqId, PdId, QpAttributes, QpNum, QpSpec, QpState, ReceiveSource, Result,
    Side, Transport,
};
use bnxt_re_hw::{Cqe, CqeControl, CqeType, Psn, TerminalCqe};
use explain::History;
use injection::FaultState;
use requester::Requester;
use responder::Responder;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub struct Qp {
    sq: Requester,
    rq: Responder,
    number: QpNum,
    /// Its index in its engine's table of QPs.
    slot: u32,
    transport: Transport,
    state: QpState,
    pd: PdId,
    handle: u64,
    send_cq: CqId,
    recv_cq: CqId,
    /// The attributes as last set. The state and the PSNs in them may be stale.
    attributes: QpAttributes,
    destination: Option<Destination>,
    /// Why the QP is in ERR or SQE.
    failure: Option<Arc<Cause>>,
    /// Why UD receives failed, for those whose completions have not been polled.
    receive_failures: VecDeque<Arc<Cause>>,
    /// Its creation order on the NIC, from 1. Unlike the QP number, this is the same on every run.
    nth: u64,
    fault_state: Option<Box<FaultState>>,
    /// How many requests of the largest size its send queue holds.
    send_depth: u32,
    history: Box<History>,
}

impl Qp {
    pub fn new(number: QpNum, slot: u32, spec: &QpSpec, cx: &mut Context) -> Result<Self> {
        let mut qp = Self {
            sq: Requester::new(&spec.send_ring, spec.send_geometry)?,
            rq: Responder::new(spec.receives.clone(), spec.pd)?,
            number,
            slot,
            transport: spec.transport,
            state: QpState::Reset,
            pd: spec.pd,
            handle: spec.handle,
            send_cq: spec.send_cq,
            recv_cq: spec.recv_cq,
            attributes: QpAttributes::default(),
            destination: None,
            failure: None,
            receive_failures: VecDeque::new(),
            nth: cx.common.qps_created.fetch_add(1, Relaxed) + 1,
            fault_state: None,
            send_depth: spec.send_geometry.depth(),
            history: Box::default(),
        };
        qp.sq.id = cx.next_id(slot);
        if cx.is_hooked {
            qp.attach_hooks();
        }
        if let ReceiveSource::Own(receives) = &spec.receives {
            cx.common.observe_doorbells(&receives.registers);
        }
        cx.common.observe(|hooks| hooks.qp_created(&qp.view(), spec));
        Ok(qp)
    }

    pub fn destroy(mut self, cx: &mut Context) {
        self.reset(cx);
        cx.write_held_completions();
        cx.common.observe(|hooks| hooks.destroyed(Object::Qp(self.number)));
    }

    #[inline]
    pub fn number(&self) -> QpNum {
        self.number
    }

    /// Its send CQ and its receive CQ.
    pub fn cqs(&self) -> [CqId; 2] {
        [self.send_cq, self.recv_cq]
    }

    /// Whether responses and timers with this id are meant for it.
    #[inline]
    pub fn has_id(&self, id: RequesterId) -> bool {
        self.sq.id == id
    }

    /// Acts on a timer that names its slot, unless that is stale.
    pub fn on_timer(&mut self, timer: Timer, links: &mut Links, cx: &mut Context) {
        match timer {
            Timer::Retry(id) if self.has_id(id) => match self.transport {
                Transport::Rc => self.retry(links, cx),
                Transport::Ud => self.give_up_on_full_link(links, cx),
            },
            Timer::InjectedDelay(id) if self.sq.delayed == Some(id) => self.end_delay(links, cx),
            Timer::AckTimeout(id) if self.has_send_window(id) => self.on_ack_timeout(links, cx),
            _ => {}
        }
    }

    /// The QP that an RC QP is connected to.
    pub fn peer(&self) -> QpNum {
        self.attributes.dest_qp.unwrap_or_default()
    }

    pub fn query(&self) -> QpAttributes {
        QpAttributes {
            state: Some(self.state),
            current_state: Some(self.state),
            notify_drained: None,
            sq_psn: Some(self.sq.next.route.psn().into_bits()),
            rq_psn: Some(self.rq.expected.psn().into_bits()),
            ..self.attributes
        }
    }

    /// Applies the whole of a change, or refuses it and changes nothing.
    pub fn modify(
        &mut self,
        change: &QpAttributes,
        destination: Option<Destination>,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<()> {
        self.apply(change, destination, cx)?;
        cx.write_held_completions();
        cx.common.observe(|hooks| hooks.qp_changed(&self.view()));
        self.transmit(links, cx);
        Ok(())
    }

    fn apply(
        &mut self,
        change: &QpAttributes,
        destination: Option<Destination>,
        cx: &mut Context,
    ) -> Result<()> {
        let (from, to) = (self.state, states::check(self.transport, self.state, change)?);
        self.attributes = states::cap(change.or(&self.attributes));
        if let Some(destination) = destination {
            self.destination = Some(destination);
            if self.sq.in_flight == 0 {
                (self.sq.link, self.sq.send_window, self.sq.waiting) = (None, None, false);
            }
            self.sq
                .send_window
                .iter_mut()
                .for_each(|it| it.path = PacketPath::new(&destination, self.number));
        }
        match to {
            QpState::Error => {
                self.stop(Arc::new(Cause::MovedToError), cx);
                return Ok(());
            }
            QpState::Reset => self.reset(cx),
            QpState::Sqd if from == QpState::Rts => {
                self.sq.begin_drain(change.notify_drained == Some(true))
            }
            QpState::Rts if from == QpState::Sqe => {
                self.failure = None;
                self.sq.finished = Some(self.sq.next.wqe.index() as u16);
            }
            _ => {}
        }
        self.state = to;
        if matches!(from, QpState::Rtr | QpState::Sqe) {
            self.fault_state.iter_mut().for_each(|fault_state| fault_state.restart());
        }
        // A route names only QPs of this fabric, in 20 bits. Any other peer is 0 there.
        let is_remote = self.destination.is_some_and(|destination| destination.is_remote);
        let (own, peer) = (
            self.number.0,
            Some(self.peer().0).filter(|&peer| peer < 1 << 20 && !is_remote).unwrap_or(0),
        );
        let psn = |given: Option<u32>, current: Psn| given.map_or(current, Psn::from_bits);
        let (sent, expected) = (self.sq.next.route, self.rq.expected);
        self.sq.next.route =
            sent.with_to(peer).with_from(own).with_psn(psn(change.sq_psn, sent.psn()));
        self.rq.expected =
            expected.with_to(own).with_from(peer).with_psn(psn(change.rq_psn, expected.psn()));
        self.sq.configure(&self.attributes, to);
        self.rq.configure(self.pd, &self.attributes);
        Ok(())
    }

    /// Discards all work, with no completions.
    fn reset(&mut self, cx: &mut Context) {
        self.return_shared_receive(cx);
        self.sq.halt(cx);
        self.sq.reset();
        self.rq.reset();
        (self.attributes, self.destination, self.failure) = Default::default();
        self.receive_failures.clear();
    }

    /// Enters the error state. From here on no request's memory is touched.
    pub fn stop(&mut self, cause: Arc<Cause>, cx: &mut Context) {
        if self.state != QpState::Error {
            self.state = QpState::Error;
            self.failure = Some(cause);
            self.sq.halt(cx);
            self.rq.configure(self.pd, &self.attributes);
            cx.deferred.push(Deferred::Terminate(self.slot as usize));
        }
    }

    /// Counts and records a failure. A move to ERR by `ibv_modify_qp` is not one.
    fn record_failure(&self, cause: Cause, cx: &mut Context) -> Arc<Cause> {
        cx.counters.failures += 1;
        cx.common.record(self.number, cause)
    }

    /// Enters ERR and raises `IBV_EVENT_QP_FATAL`, for a cause that no completion can report.
    pub fn fail_fatally(&mut self, cause: Cause, cx: &mut Context) {
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            self.explain_event("QP_FATAL", &cause, &cx.common);
            self.stop(self.record_failure(cause, cx), cx);
            cx.common.events.push(AsyncEvent::QpFatal(self.number));
        }
    }

    /// Writes the terminal CQEs, which tell the driver that this QP will write no more, so that it
    /// may flush.
    pub fn terminate(&mut self, cx: &mut Context) {
        self.explain_flush(&cx.common);
        self.return_shared_receive(cx);
        let body = TerminalCqe {
            handle: self.handle.into(),
            sq_index: self.sq.finished.unwrap_or(TerminalCqe::NO_INDEX).into(),
            rq_index: self.rq.finished().unwrap_or(TerminalCqe::NO_INDEX).into(),
            ..TerminalCqe::default()
        };
        let cqe =
            Cqe { body: body.to_words(), control: CqeControl::new().with_kind(CqeType::TERMINAL) };
        // The send CQ comes first: the receive CQ's terminal CQE may make the driver flush sends
        // that have succeeded.
        cx.complete(self.send_cq, cqe, true);
        if self.recv_cq != self.send_cq {
            cx.complete(self.recv_cq, cqe, true);
        }
        cx.write_held_completions();
        if self.rq.is_shared() {
            cx.common.events.push(AsyncEvent::LastWqeReached(self.number));
        }
    }

    pub fn cause(&mut self, side: Side) -> Option<Arc<Cause>> {
        let own = (side == Side::Receive).then(|| self.receive_failures.pop_front()).flatten();
        own.or_else(|| self.failure.clone())
    }
}
