//! The descriptions of queues that a driver gives a device, and the limits on their sizes.

use super::{CqId, Error, PdId, Result, SrqId, Transport, within};
use bnxt_re_hw::{
    Depths, MAX_CQE, MAX_SRQ_SGE, MAX_SRQ_WR, Profile, ReceiveGeometry, SendGeometry,
};
use bnxt_re_os::{QueueRegisters, Words};
use std::sync::Arc;

/// How much a QP can hold.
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
    /// What a chip grants when asked for these. A QP on an SRQ has no receives of its own, though
    /// Linux's driver holds its sizes for them to the limits too.
    pub fn granted(self, profile: Profile, on_srq: bool) -> Result<Self> {
        within("max_send_wr", self.max_send_wr, profile.max_wr())?;
        within("max_recv_wr", self.max_recv_wr, profile.max_wr())?;
        within("max_send_sge", self.max_send_sge, profile.max_sge())?;
        within("max_recv_sge", self.max_recv_sge, profile.max_sge())?;
        within("max_inline_data", self.max_inline, profile.max_inline())?;
        let mut granted =
            if on_srq { Self { max_recv_wr: 0, max_recv_sge: 0, ..self } } else { self };
        if !profile.is_variable() && granted.max_inline > 0 {
            granted.max_inline = profile.max_inline();
        }
        Ok(granted)
    }

    pub fn send_geometry(self, profile: Profile) -> SendGeometry {
        SendGeometry::new(
            profile,
            Depths::Exact,
            self.max_send_wr,
            self.max_send_sge,
            self.max_inline,
        )
    }
}

/// There are no interrupts to spread, so any of these vectors is as good as another.
pub const COMPLETION_VECTORS: u32 = 16;

/// Refuses a CQ's vector unless the device has it.
pub fn check_completion_vector(vector: u32) -> Result<()> {
    within("comp_vector", vector, COMPLETION_VECTORS - 1)
}

/// Refuses a CQ's size, at its creation or later.
pub fn check_cq_size(capacity: u32) -> Result<()> {
    match capacity {
        0 => Err(Error::Invalid("a CQ needs room for at least 1 completion".into())),
        _ => within("the CQ's size", capacity, MAX_CQE),
    }
}

/// Refuses an SRQ's sizes.
pub fn check_srq_size(max_wr: u32, max_sge: u32) -> Result<()> {
    match max_wr {
        0 => Err(Error::Invalid("max_wr is 0, and an SRQ needs room for a receive".into())),
        _ => within("max_wr", max_wr, MAX_SRQ_WR).and(within("max_sge", max_sge, MAX_SRQ_SGE)),
    }
}

/// Refuses any `ibv_srq_attr_mask` but that of the limit alone, as Linux's driver does.
pub fn check_srq_mask(mask: u32) -> Result<()> {
    const LIMIT: u32 = 2;
    match mask {
        LIMIT => Ok(()),
        _ => Err(Error::Invalid(format!(
            "the mask is {mask:#x}, and must be IBV_SRQ_LIMIT: an SRQ cannot be resized"
        ))),
    }
}

/// A completion ring.
#[derive(Clone, Debug)]
pub struct CqSpec {
    /// The CQEs, zeroed. One entry always stays free.
    pub ring: Words,
    /// Its doorbell and toggle.
    pub registers: Arc<QueueRegisters>,
}

/// A ring of receive WQEs.
#[derive(Clone, Debug)]
pub struct ReceiveRing {
    /// The WQEs.
    pub ring: Words,
    /// Their number and size.
    pub geometry: ReceiveGeometry,
    /// Its doorbell and toggle.
    pub registers: Arc<QueueRegisters>,
}

/// A shared receive queue.
#[derive(Clone, Debug)]
pub struct SrqSpec {
    /// The domain whose keys its receives use.
    pub pd: PdId,
    /// Its ring.
    pub receives: ReceiveRing,
    /// Its first limit. Linux checks none at creation, so one past its size counts as none.
    pub limit: u32,
}

/// Where a QP's receives come from.
#[derive(Clone, Debug)]
pub enum ReceiveSource {
    /// Its own ring.
    Own(ReceiveRing),
    /// An SRQ.
    Shared(SrqId),
}

/// A queue pair.
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// The domain whose keys it uses.
    pub pd: PdId,
    /// RC or UD.
    pub transport: Transport,
    /// The value for the device to put in its CQEs.
    pub handle: u64,
    /// The send WQEs. The PSN or MSN table may follow them.
    pub send_ring: Words,
    /// Their number and kind.
    pub send_geometry: SendGeometry,
    /// Its receives.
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
