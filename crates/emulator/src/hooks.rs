//! The one interface through which diagnostics observe a NIC or inject faults into it.
//!
//! [`Nic::attach`](crate::Nic::attach) takes the hooks. They decide what is to happen, and the
//! emulator carries it out, so no hook touches a QP.

pub use crate::memory::{Claim, Region};
pub use crate::timers::Timers;
pub use crate::wqe::{Wqe, WqePosition};

use crate::transport::roce::Operation;
use crate::transport::shm::Fragment;
use bnxt_re_backend::{
    AhId, Call, CqId, Error, Identity, Key, PdId, QpAttributes, QpNum, QpSpec, QpState, Refusal,
    RuleNumber, SrqId, Transport, WqeFault,
};
use bnxt_re_hw::{Cqe, Doorbell, Psn, ReceiveHeader, RequesterStatus, Sge, WqeType};
use bnxt_re_os::{QueueRegisters, Span};
use std::any::Any;
use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

/// Callbacks from a NIC. Each does nothing by default.
///
/// Any of the NIC's locks may be held, so a hook must not call the NIC, except from
/// [`Self::on_readable`] and [`Self::on_admin_request`].
#[allow(unused_variables)]
pub trait Hooks: Any + Send + Sync {
    /// Whether the hooks must see every doorbell, WQE, fragment and CQE. If so, peers get no direct
    /// access to this NIC's memory, since that would bypass the hooks.
    fn observes_traffic(&self) -> bool {
        true
    }
    /// A doorbell has been rung. The WQEs that it announces follow.
    fn doorbell(&self, doorbell: Doorbell) {}
    /// A send WQE is about to be acted on.
    fn send(&self, qp: &QpView<'_>, posted: &PostedSend<'_>) {}
    /// A receive has been posted, and no message can take it yet.
    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {}
    /// A fragment is about to be accepted or refused. The call repeats if the fragment is put off,
    /// as when its copy faults on the fast path.
    fn arriving(&self, qp: &QpView<'_>, fragment: &Fragment) {}
    /// A fragment has been accepted or refused. Its CQE follows.
    fn answered(
        &self,
        qp: &QpView<'_>,
        fragment: &Fragment,
        payload: Span<'_>,
        refusal: Option<&Refusal>,
    ) {
    }
    /// A peer is about to reach pages that the program has unmapped or protected.
    fn indirect_access(&self, qp: QpNum, claim: Claim, region: &Region) {}
    /// The result of a READ or an atomic is about to be stored.
    fn storing_response(&self) {}
    /// A CQE is about to be written. Its phase bit is not yet set.
    fn completion(&self, cq: CqId, cqe: Cqe) {}

    /// A QP has been created.
    fn qp_created(&self, qp: &QpView<'_>, spec: &QpSpec) {}
    /// The program has modified a QP.
    fn qp_changed(&self, qp: &QpView<'_>) {}
    /// A CQ has been created, with a ring of this many entries.
    fn cq_created(&self, cq: CqId, entries: u32, registers: &Arc<QueueRegisters>) {}
    /// A CQ has a new ring, which holds no CQE yet.
    fn cq_resized(&self, cq: CqId, entries: u32) {}
    /// An SRQ has been created, with a ring of this many entries.
    fn srq_created(&self, srq: SrqId, entries: u32) {}
    /// A region has been registered.
    fn registered(&self, region: &Region) {}
    /// An object of any other kind has been created.
    fn created(&self, object: Object) {}
    /// An object has been destroyed. A hook must not touch a region's memory after this.
    fn destroyed(&self, object: Object) {}
    /// The device has been closed.
    fn closed(&self) {}

    // The NIC asks the following only after `Nic::enable_faults`.

    /// The error, if any, to inject into a control call.
    fn call_fault(&self, call: Call) -> Option<Error> {
        None
    }
    /// The delay and the error, if any, for a send request. It is asked once for each request.
    /// `may_pass_reads` says that earlier READs or atomics are outstanding.
    fn send_fault(
        &self,
        qp: &QpView<'_>,
        kind: WqeType,
        may_pass_reads: bool,
    ) -> Option<SendFault> {
        None
    }
    /// The error, if any, for the receive that an arriving message is to take.
    fn receive_fault(&self, qp: &QpView<'_>) -> Option<InjectedError> {
        None
    }
    /// The fault, if any, for a packet that a QP sends.
    fn packet_fault(&self, qp: &QpView<'_>, operation: Operation, psn: Psn) -> Option<PacketFault> {
        None
    }
    /// The fault, if any, that blocks all traffic between this NIC and a peer. The peer may be
    /// unknown.
    fn link_fault(&self, peer: Option<Identity>) -> Option<Refusal> {
        None
    }
    /// How long each arriving packet is to be held, if at all.
    fn link_delay(&self) -> Option<Duration> {
        None
    }
    /// Counts bytes against a bandwidth cap, if there is one, and says how long they must wait.
    fn rate_limit(&self, bytes: u32) -> Option<Duration> {
        None
    }
    /// Whether a bandwidth cap is in force, which may stop a request in mid-message.
    fn is_rate_limited(&self) -> bool {
        false
    }
    /// How long an engine is to hold back its next CQEs, if at all.
    fn completion_delay(&self, engine: usize) -> Option<Duration> {
        None
    }
    /// Whether later requests may overtake the READ that an engine has just served.
    fn reorders_read(&self, engine: usize) -> bool {
        false
    }

    /// A descriptor given to [`Nic::watch`](crate::Nic::watch) is readable.
    fn on_readable(&self) {}
    /// A tool such as `bnxt-re top` has sent a request in this file, and waits for the reply in it.
    fn on_admin_request(&self, file: &File) {}
}

/// What hooks may know of a QP.
pub struct QpView<'a> {
    /// Its number.
    pub number: QpNum,
    /// Its creation order on the NIC, from 1. Unlike the QP number, this is the same on every run.
    pub nth: u64,
    /// RC or UD.
    pub transport: Transport,
    /// Its state.
    pub state: QpState,
    /// Its attributes, as last set.
    pub attributes: &'a QpAttributes,
}

impl QpView<'_> {
    /// Whether it accepts requests: it is in RTR or a later state, and has not failed.
    pub fn is_open(&self) -> bool {
        (QpState::Rtr..QpState::Error).contains(&self.state)
    }
}

/// Something that a program makes and destroys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    /// A queue pair.
    Qp(QpNum),
    /// A shared receive queue.
    Srq(SrqId),
    /// A completion queue.
    Cq(CqId),
    /// A memory window, by its first key.
    Window(Key),
    /// A memory region.
    Region(Key),
    /// An address handle.
    AddressHandle(AhId),
    /// A protection domain.
    Pd(PdId),
}

impl Object {
    /// What kind of object it is, and its number or key.
    pub fn noun_and_number(self) -> (&'static str, u32) {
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

/// The owner of a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Receiver {
    /// A QP.
    Qp(QpNum),
    /// An SRQ.
    Srq(SrqId),
}

impl From<Receiver> for Object {
    fn from(receiver: Receiver) -> Self {
        match receiver {
            Receiver::Qp(qp) => Self::Qp(qp),
            Receiver::Srq(srq) => Self::Srq(srq),
        }
    }
}

/// A send WQE that a doorbell has just announced.
pub struct PostedSend<'a> {
    /// Where it is.
    pub at: WqePosition,
    /// The index that its CQE will hold.
    pub next_index: u32,
    /// The PSN of its first packet.
    pub psn: Psn,
    /// The PSN of the next WQE's first packet.
    pub next_psn: Psn,
    /// The WQE. After a malformed one, no more of that doorbell's are shown.
    pub wqe: Result<Wqe<'a>, WqeFault>,
}

/// A receive WQE that a doorbell has just announced.
pub struct PostedReceive<'a> {
    /// Its index in the ring.
    pub index: u32,
    /// Its header.
    pub header: ReceiveHeader,
    /// Its SGEs, unless it is malformed.
    pub entries: Option<&'a [Sge]>,
}

/// A failure to inject into one request or one receive.
#[derive(Clone, Copy)]
pub enum InjectedError {
    /// It completes with this status, because of this rule.
    Status(RequesterStatus, RuleNumber),
    /// It meets this many RNR NAKs in a row.
    Rnr(u64),
}

impl InjectedError {
    /// Whether a status comes from the responder's NAK, so that both QPs fail.
    pub fn is_remote(status: RequesterStatus) -> bool {
        use RequesterStatus as S;
        matches!(status, S::REMOTE_INVALID_REQUEST | S::REMOTE_ACCESS | S::REMOTE_OPERATION)
    }

    /// Whether a request of this type takes a receive.
    pub fn can_hit_receive(kind: WqeType) -> bool {
        kind.is_send() || kind == WqeType::RDMA_WRITE_WITH_IMM
    }
}

/// What to inject into one send request.
#[derive(Clone, Copy, Default)]
pub struct SendFault {
    /// How long it waits before it is begun.
    pub delay: Duration,
    /// How it then fails.
    pub error: Option<InjectedError>,
}

/// What to do to one packet.
#[derive(Clone, Copy)]
pub enum PacketFault {
    /// Lose it.
    Drop,
    /// Send it twice.
    Duplicate,
    /// Send it after the next.
    Reorder,
    /// Flip the bit that this number picks.
    Corrupt(u32),
}
