//! The descriptions of queues that a driver gives a device, and the limits on their sizes.

use super::{CqId, Error, Limits, PdId, Result, SrqId, Transport, within};
use bnxt_re_hw::{Depths, Profile, ReceiveGeometry, SendGeometry};
use bnxt_re_os::{QueueRegisters, Words};
use std::sync::Arc;

/// A QP's sizes, as in `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Outstanding send requests.
    pub max_send_wr: u32,
    /// Outstanding receives.
    pub max_recv_wr: u32,
    /// Scatter entries in a send request.
    pub max_send_sge: u32,
    /// Scatter entries in a receive.
    pub max_recv_sge: u32,
    /// Inline bytes in a send request.
    pub max_inline: u32,
}

impl Capabilities {
    /// Refuses a size that is above a device's limit.
    pub fn check(self, limits: &Limits) -> Result<()> {
        within("max_send_wr", self.max_send_wr, limits.max_qp_wr)?;
        within("max_recv_wr", self.max_recv_wr, limits.max_qp_wr)?;
        within("max_send_sge", self.max_send_sge, limits.max_sge)?;
        within("max_recv_sge", self.max_recv_sge, limits.max_sge)?;
        within("max_inline_data", self.max_inline, limits.max_inline)
    }

    /// The sizes that a chip grants for this request. A QP on an SRQ gets no receive queue, but
    /// Linux's driver still checks the receive sizes.
    pub fn granted(self, profile: Profile, on_srq: bool) -> Result<Self> {
        self.check(&Limits::of(profile))?;
        let mut granted =
            if on_srq { Self { max_recv_wr: 0, max_recv_sge: 0, ..self } } else { self };
        if !profile.is_variable() && granted.max_inline > 0 {
            granted.max_inline = profile.max_inline();
        }
        Ok(granted)
    }

    /// The shape of a send queue with these capabilities.
    pub fn send_geometry(self, profile: Profile) -> SendGeometry {
        let Self { max_send_wr, max_send_sge, max_inline, .. } = self;
        SendGeometry::new(profile, Depths::Exact, max_send_wr, max_send_sge, max_inline)
    }
}

/// The number of completion vectors. There are no interrupts, so all vectors are equivalent.
pub const COMPLETION_VECTORS: u32 = 16;

/// Checks that a completion vector exists.
pub fn check_completion_vector(vector: u32) -> Result<()> {
    within("comp_vector", vector, COMPLETION_VECTORS - 1)
}

/// Checks the size of a new or resized CQ.
pub fn check_cq_size(capacity: u32, limit: u32) -> Result<()> {
    match capacity {
        0 => Err(Error::Invalid("a CQ needs room for at least 1 completion".into())),
        _ => within("the CQ's size", capacity, limit),
    }
}

/// Checks the sizes of a new SRQ.
pub fn check_srq_size(max_wr: u32, max_sge: u32, limits: &Limits) -> Result<()> {
    match max_wr {
        0 => Err(Error::Invalid("max_wr is 0, and an SRQ needs room for a receive".into())),
        _ => within("max_wr", max_wr, limits.max_srq_wr).and(within(
            "max_sge",
            max_sge,
            limits.max_srq_sge,
        )),
    }
}

/// Checks that an `ibv_srq_attr_mask` is exactly `IBV_SRQ_LIMIT`, as Linux's driver does.
pub fn check_srq_mask(mask: u32) -> Result<()> {
    const LIMIT: u32 = 2;
    match mask {
        LIMIT => Ok(()),
        _ => Err(Error::Invalid(format!(
            "the mask is {mask:#x}, and must be IBV_SRQ_LIMIT: an SRQ cannot be resized"
        ))),
    }
}

/// The arguments of `create_cq`.
#[derive(Clone, Debug)]
pub struct CqSpec {
    /// The CQEs, zeroed. One entry always stays free.
    pub ring: Words,
    /// The doorbell and toggle registers.
    pub registers: Arc<QueueRegisters>,
}

/// A ring of receive WQEs.
#[derive(Clone, Debug)]
pub struct ReceiveRing {
    /// The WQEs.
    pub ring: Words,
    /// The number and size of the WQEs.
    pub geometry: ReceiveGeometry,
    /// The doorbell and toggle registers.
    pub registers: Arc<QueueRegisters>,
}

/// The arguments of `create_srq`.
#[derive(Clone, Debug)]
pub struct SrqSpec {
    /// The protection domain of the receives.
    pub pd: PdId,
    /// The receive ring.
    pub receives: ReceiveRing,
    /// The initial `srq_limit`. Linux does not check it, so a limit above the SRQ's size means 0.
    pub limit: u32,
}

/// Where a QP's receives come from.
#[derive(Clone, Debug)]
pub enum ReceiveSource {
    /// The QP's own receive queue.
    Own(ReceiveRing),
    /// An SRQ.
    Shared(SrqId),
}

/// The arguments of `create_qp`.
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// The protection domain.
    pub pd: PdId,
    /// RC or UD.
    pub transport: Transport,
    /// The value for the device to put in its CQEs.
    pub handle: u64,
    /// The send WQEs. The PSN or MSN table may follow them.
    pub send_ring: Words,
    /// The shape of the send ring.
    pub send_geometry: SendGeometry,
    /// The receive queue or the SRQ.
    pub receives: ReceiveSource,
    /// Where sends complete.
    pub send_cq: CqId,
    /// Where receives complete.
    pub recv_cq: CqId,
}

/// One of a QP's two work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}
