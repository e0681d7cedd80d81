//! The interface that a device gives to a driver.

use super::{
    AhId, Cause, CqId, CqSpec, CqUsage, DriverDiagnostic, Error, EventQueue, Key, Path, PdId,
    QpAttributes, QpNum, QpSpec, RegionFlags, RegionMemory, Result, Side, SrqId, SrqSpec,
    WindowType,
};
use bnxt_re_hw::Profile;
use bnxt_re_os::{DoorbellRegister, Words};
use std::sync::Arc;

/// Where doorbells are rung.
pub trait DoorbellPage: Send + Sync {
    /// Acts on the doorbell in `register`, in the calling thread.
    fn doorbell(&self, register: &DoorbellRegister);
}

/// The result of [`Backend::progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The device had nothing to do.
    Idle,
    /// The device may have written CQEs.
    Moved,
    /// The CQ will never get another CQE. [`Backend::check_cq`] says why.
    Stopped,
}

/// A device, as a userspace driver sees it: the control calls that a kernel driver would serve.
///
/// The backend validates every argument. Once a call that destroys an object or resets a QP has
/// returned, the device no longer touches memory through that object.
///
/// Only the calls that a CQ and a QP need are required. As in Linux, the others fail with
/// `EOPNOTSUPP` unless the backend has them, and the diagnostic calls do nothing.
#[allow(unused_variables)] // The defaults ignore their arguments.
pub trait Backend: DoorbellPage {
    /// The chip whose formats the device uses.
    fn profile(&self) -> Profile;

    /// Allocates a protection domain.
    fn alloc_pd(&self) -> Result<PdId> {
        Err(Error::Unsupported("protection domains"))
    }

    /// Frees a protection domain that no object uses.
    fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        Err(Error::Unsupported("protection domains"))
    }

    /// Registers a region that requests address from `iova`. The key is both lkey and rkey.
    fn reg_mr(&self, pd: PdId, memory: RegionMemory, iova: u64, flags: RegionFlags) -> Result<Key> {
        Err(Error::Unsupported("regions"))
    }

    /// Replaces a region under the same key. With no `memory`, the region keeps its pages.
    /// On failure the region is unchanged.
    fn rereg_mr(
        &self,
        key: Key,
        pd: PdId,
        memory: Option<RegionMemory>,
        iova: u64,
        flags: RegionFlags,
    ) -> Result<()> {
        Err(Error::Unsupported("regions"))
    }

    /// Deregisters a region to which no window is bound.
    fn dereg_mr(&self, key: Key) -> Result<()> {
        Err(Error::Unsupported("regions"))
    }

    /// Allocates an unbound memory window, and returns its first key.
    fn alloc_mw(&self, pd: PdId, kind: WindowType) -> Result<Key> {
        Err(Error::Unsupported("windows"))
    }

    /// Frees the window that has, or has had, this key.
    fn dealloc_mw(&self, key: Key) -> Result<()> {
        Err(Error::Unsupported("windows"))
    }

    /// Unbinds every window on a region, so that the region can be deregistered.
    fn unbind_windows(&self, region: Key) -> Result<()> {
        Ok(())
    }

    /// Creates an address handle.
    fn create_ah(&self, pd: PdId, path: Path) -> Result<AhId> {
        Err(Error::Unsupported("address handles"))
    }

    /// Destroys an address handle.
    fn destroy_ah(&self, ah: AhId) -> Result<()> {
        Err(Error::Unsupported("address handles"))
    }

    /// Creates a CQ on the driver's ring.
    fn create_cq(&self, spec: CqSpec) -> Result<CqId>;

    /// Sends the CQ's completion events to `channel`.
    fn attach_channel(&self, cq: CqId, channel: Arc<EventQueue<CqId>>) -> Result<()> {
        Err(Error::Unsupported("completion events"))
    }

    /// Ends the CQ's ring with a cut-off CQE, and continues in `ring`.
    fn resize_cq(&self, cq: CqId, ring: Words) -> Result<()> {
        Err(Error::Unsupported("resizing a CQ"))
    }

    /// Fails, with the reason, if the CQ has stopped.
    fn check_cq(&self, cq: CqId) -> Result<()> {
        Ok(())
    }

    /// Destroys a CQ that no QP uses.
    fn destroy_cq(&self, cq: CqId) -> Result<()>;

    /// Creates an SRQ on the driver's ring.
    fn create_srq(&self, spec: SrqSpec) -> Result<SrqId> {
        Err(Error::Unsupported("SRQs"))
    }

    /// Asks for one event when fewer than `limit` receives remain.
    fn set_srq_limit(&self, srq: SrqId, limit: u32) -> Result<()> {
        Err(Error::Unsupported("SRQs"))
    }

    /// The SRQ's limit, which is 0 once its event has been raised.
    fn srq_limit(&self, srq: SrqId) -> Result<u32> {
        Err(Error::Unsupported("SRQs"))
    }

    /// Destroys an SRQ that no QP uses.
    fn destroy_srq(&self, srq: SrqId) -> Result<()> {
        Err(Error::Unsupported("SRQs"))
    }

    /// Creates a QP in RESET, on the driver's rings.
    fn create_qp(&self, spec: QpSpec) -> Result<QpNum>;

    /// Applies a change whole, or refuses it and changes nothing.
    fn modify_qp(&self, qp: QpNum, change: &QpAttributes) -> Result<()>;

    /// The QP's current state and attributes.
    fn query_qp(&self, qp: QpNum) -> Result<QpAttributes>;

    /// Destroys a QP. Its outstanding requests get no completions.
    fn destroy_qp(&self, qp: QpNum) -> Result<()>;

    /// A page for this QP's send doorbells alone, if that is faster than the device's own.
    fn doorbell_page(&self, qp: QpNum) -> Option<Arc<dyn DoorbellPage>> {
        None
    }

    /// Runs, in the calling thread, the parts of the device that write to this CQ. The driver
    /// calls this when a poll finds the ring empty.
    fn progress(&self, cq: CqId) -> Progress;

    /// The cause of the next error completion on this work queue.
    fn cause(&self, qp: QpNum, side: Side) -> Option<Arc<Cause>> {
        None
    }

    /// Logs a failure that only the driver has seen.
    fn explain(&self, diagnostic: DriverDiagnostic<'_>) {}

    /// Shares a table of `wr_id`s, for which WQEs have no room, so that explanations can name a send.
    /// The table has a word for each CQE index. A WQE's id is at the index that its successful CQE
    /// would have, from before its doorbell until its CQE.
    ///
    /// The driver must then [`Self::explain`] the QP's failed receives and flushed requests.
    fn share_send_ids(&self, qp: QpNum, ids: Words) {}

    /// Shares the driver's counts for a CQ, so that the device can report how full it is.
    fn share_cq_usage(&self, cq: CqId, usage: Arc<CqUsage>) {}
}
