//! The calls that trust an address: registering raw memory, and posting.
//!
//! The safe posts take a sealed [`Source`], which is copied into the WQE or owns its memory. The
//! driver holds that owner until the device has finished, so no reference can reach the memory.
#![allow(unsafe_code)]

use super::backend::{ByBackend, on_either};
use super::domain::Registration;
use super::request::{restored, returned};
use super::{
    Chain, Destination, ProtectionDomain, QueuePair, RemoteAddress, Request, SharedReceiveQueue,
    Source,
};
use bnxt_re_backend::{Access, RawRange, RegionMemory, Result};
use bnxt_re_driver::Refused;
use bnxt_re_hw::Sge;

/// A registration of memory that the caller owns. Once this is dropped, nothing touches it.
#[derive(Debug)]
pub struct RawRegion {
    registration: Registration,
    address: u64,
}

impl RawRegion {
    /// A scatter entry for `length` bytes from `offset`. The device checks its bounds.
    #[inline]
    pub fn sge(&self, offset: usize, length: u32) -> Sge {
        Sge::new(self.remote().at(offset).address, self.registration.lkey.0, length)
    }

    /// What a peer needs to reach its first byte.
    #[inline]
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.registration.rkey }
    }
}

impl ProtectionDomain {
    /// Registers any memory of this process: heap, stack or a mapped file. The emulator pins
    /// no page, and touches only the last of a mapped file, to see that it exists. A real device pins
    /// them all, and Linux does not let it write to a file on disk.
    ///
    /// # Safety
    /// Until the result is dropped, the range must stay mapped, and writable if `access` has
    /// `LOCAL_WRITE`. No Rust reference may cover bytes while a peer or a request can write
    /// them, nor a mutable one while they can be read.
    pub unsafe fn register_raw(
        &self,
        memory: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<RawRegion> {
        let address = memory as u64;
        // SAFETY: as the caller promises.
        let memory = RegionMemory::Unpinned(unsafe { RawRange::new(address, len as u64) });
        Ok(RawRegion { registration: self.register_at(memory, address, access)?, address })
    }
}

impl QueuePair {
    /// Posts a request. A refusal hands its data back, and leaves the queue as it was.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_send<D: Source>(
        &mut self,
        request: Request<D>,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: a `Source` owns its memory, or is copied.
        unsafe {
            match &mut self.driver {
                ByBackend::Emulated(qp) => {
                    qp.send.post_send(&request.raw, request.data).map_err(returned)
                }
                ByBackend::Verbs(qp) => {
                    request.check_destination().map_err(restored::<D>)?;
                    qp.post_send(&request.raw, request.data).map_err(restored::<D>)
                }
            }
        }
    }

    /// Posts a receive. On UD, its first 40 bytes are for the GRH.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_recv<D: Destination>(&mut self, id: u64, into: D) -> Result<(), Refused<D>> {
        // SAFETY: a `Destination` owns its memory.
        unsafe {
            match &mut self.driver {
                ByBackend::Emulated(qp) => qp.post_recv(id, into),
                ByBackend::Verbs(qp) => qp.post_recv(id, into).map_err(restored::<D>),
            }
        }
    }

    /// Posts a request on scatter entries.
    ///
    /// # Safety
    /// The entries must not name a [`Buffer`](crate::Buffer)'s memory. Until the request has
    /// completed, no Rust reference may cover bytes that it writes, nor a mutable one bytes
    /// that it reads.
    #[inline]
    pub unsafe fn post_send_raw(&mut self, request: Request<&[Sge]>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match &mut self.driver {
                ByBackend::Emulated(qp) => Ok(qp.send.post_send(&request.raw, request.data)?),
                ByBackend::Verbs(qp) => Ok(qp.post_send(&request.raw, request.data)?),
            }
        }
    }

    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`Self::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: as the caller promises.
        on_either!(&mut self.driver, qp => Ok(unsafe { qp.post_recv(id, into) }?))
    }
}

impl Chain<'_> {
    /// Adds a request. A refusal hands its data back, and does not undo those before it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_send<D: Source>(
        &mut self,
        request: Request<D>,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: a `Source` owns its memory, or is copied.
        unsafe {
            match &mut self.0 {
                ByBackend::Emulated(chain) => {
                    chain.push(&request.raw, request.data).map_err(returned)
                }
                ByBackend::Verbs(chain) => {
                    request.check_destination().map_err(restored::<D>)?;
                    chain.push(&request.raw, request.data).map_err(restored::<D>)
                }
            }
        }
    }
}

impl SharedReceiveQueue {
    /// Posts a receive. It completes on the CQ of whichever QP uses it.
    #[inline]
    pub fn post_recv<D: Destination>(&self, id: u64, into: D) -> Result<(), Refused<D>> {
        // SAFETY: a `Destination` owns its memory.
        unsafe {
            match &self.driver {
                ByBackend::Emulated(srq) => srq.chain().push(id, into),
                ByBackend::Verbs(srq) => srq.post_recv(id, into).map_err(restored::<D>),
            }
        }
    }

    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`QueuePair::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match &self.driver {
                ByBackend::Emulated(srq) => Ok(srq.chain().push(id, into)?),
                ByBackend::Verbs(srq) => Ok(srq.post_recv(id, into)?),
            }
        }
    }
}
