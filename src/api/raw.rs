//! Registering and posting memory that the caller manages.
#![allow(unsafe_code)]

use super::domain::Registration;
use super::{ProtectionDomain, QueuePair, RemoteAddress, Request, SharedReceiveQueue};
use bnxt_re_backend::{Access, OsContext, Result};
use bnxt_re_hw::Sge;
use bnxt_re_os::Registered;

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
        // SAFETY: as the caller promises.
        let registered = unsafe { Registered::foreign(memory, len) };
        let writable = access.contains(Access::LOCAL_WRITE);
        let registered =
            registered.and_then(|memory| memory.check_rights(writable).map(|()| memory));
        let registered = registered.in_order_to(format_args!(
            "register {len} bytes at {memory:p}, not all mapped with the rights asked for"
        ));
        let registered = registered.map_err(|error| self.refused("reg_mr", error))?;
        Ok(RawRegion {
            registration: self.register_memory(registered, access)?,
            address: memory.addr() as u64,
        })
    }
}

impl QueuePair {
    /// Posts a request on scatter entries.
    ///
    /// # Safety
    /// The entries must not name a [`Buffer`](crate::Buffer)'s memory. Until the request has
    /// completed, no Rust reference may cover bytes that it writes, nor a mutable one bytes
    /// that it reads.
    #[inline]
    pub unsafe fn post_send_raw(&mut self, request: Request<&[Sge]>) -> Result<()> {
        Ok(self.driver.send.post(&request.raw, request.data)?)
    }

    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`Self::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&mut self, id: u64, into: &[Sge]) -> Result<()> {
        Ok(self.post_any_recv(id, into)?)
    }
}

impl SharedReceiveQueue {
    /// Posts a receive on scatter entries.
    ///
    /// # Safety
    /// As for [`QueuePair::post_send_raw`].
    #[inline]
    pub unsafe fn post_recv_raw(&self, id: u64, into: &[Sge]) -> Result<()> {
        Ok(self.driver.chain().push(id, into)?)
    }
}
