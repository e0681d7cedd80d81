//! The calls that trust an address: registering raw memory, and posting.
//!
//! The safe posts take a sealed [`Source`], which is copied into the WQE or owns its memory. The
//! driver holds that owner until the device has finished, so no reference can reach the memory.
#![allow(unsafe_code)]

use super::domain::Registration;
use super::request::returned;
use super::{
    Buffers, Chain, Destination, ProtectionDomain, QueuePair, RemoteAddress, Request,
    SharedReceiveQueue, Source,
};
use bnxt_re_backend::{Access, Error, RawRange, RegionMemory, Result};
use bnxt_re_driver::{Payload, Refused};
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
        Sge::new(self.remote().at(offset).address, self.registration.key.0, length)
    }

    /// What a peer needs to reach its first byte.
    #[inline]
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.registration.key }
    }
}

impl ProtectionDomain {
    /// Registers any memory of this process: heap, stack or a mapped file. No page is pinned
    /// or remapped, and only the last of a mapped file is touched, to see that it exists.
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
    #[inline(always)]
    pub fn post_send<D: Source>(
        &mut self,
        request: Request<D>,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: a `Source` owns its memory, or is copied.
        unsafe { self.driver.send.post_send(&request.raw, request.data) }.map_err(returned)
    }

    /// Posts a receive. On UD, its first 40 bytes are for the GRH.
    #[inline(always)]
    pub fn post_recv<D: Destination>(&mut self, id: u64, into: D) -> Result<(), Refused<D>> {
        // SAFETY: a `Destination` owns its memory.
        unsafe { self.post_any_recv(id, into) }
    }

    /// # Safety
    /// As for [`Self::post_send_raw`], unless `data` owns its memory.
    #[inline(always)]
    unsafe fn post_any_recv<D: Payload<Buffers>>(
        &mut self,
        id: u64,
        data: D,
    ) -> Result<(), Refused<D>> {
        match &mut self.driver.receive {
            // SAFETY: as the caller promises.
            Some(queue) => unsafe { queue.post_recv(id, data) },
            None => Err(Refused {
                error: self.driver.send.refuse_for_qp(
                    "post_recv",
                    Error::Malformed("this QP takes its receives from an SRQ"),
                ),
                data,
            }),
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
        Ok(unsafe { self.driver.send.post_send(&request.raw, request.data) }?)
    }

    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`Self::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: as the caller promises.
        Ok(unsafe { self.post_any_recv(id, into) }?)
    }
}

impl Chain<'_> {
    /// Adds a request. A refusal hands its data back, and does not undo those before it.
    #[inline(always)]
    pub fn post_send<D: Source>(
        &mut self,
        request: Request<D>,
    ) -> Result<(), Refused<D::Returned>> {
        // SAFETY: a `Source` owns its memory, or is copied.
        unsafe { self.0.push(&request.raw, request.data) }.map_err(returned)
    }
}

impl SharedReceiveQueue {
    /// Posts a receive. It completes on the CQ of whichever QP uses it.
    #[inline]
    pub fn post_recv<D: Destination>(&self, id: u64, into: D) -> Result<(), Refused<D>> {
        // SAFETY: a `Destination` owns its memory.
        unsafe { self.driver.chain().push(id, into) }
    }

    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`QueuePair::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&self, id: u64, into: &[Sge]) -> Result<()> {
        // SAFETY: as the caller promises.
        Ok(unsafe { self.driver.chain().push(id, into) }?)
    }
}
