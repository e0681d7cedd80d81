//! Protection PDs.
//!
//! librdmacm never frees its PDs, so a `fork` child may have only inherited ones. An inherited PD
//! keeps its address, and is allocated again on the child's NIC at the first use.

use super::abi::objects as raw;
use super::context::Context;
use super::ownership::{free, owner, try_free};
use super::reply::{NULL, Result};
use crate::runtime::per_process::lock_takeover;
use bnxt_re::PdId;
use bnxt_re_backend::Backend;

#[repr(transparent)]
pub struct Domain(raw::Pd);

impl Domain {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(raw::Pd { context: context.raw(), handle: context.nic.alloc_pd()?.0 }))
    }

    /// Borrows a PD, after allocating it on this process's NIC if it is inherited.
    ///
    /// # Safety
    /// `pd` must be null or live.
    pub unsafe fn own<'a>(pd: *mut Self) -> Result<&'a Self> {
        // SAFETY: the caller's promise. No thread borrows an inherited PD but under the lock.
        unsafe {
            let owner = owner(pd).ok_or(NULL)?;
            if owner.is_inherited() {
                let context = Context::of(*pd.cast()).own()?;
                let _takeover = lock_takeover();
                if owner.is_inherited() {
                    pd.write(Self::new(context)?);
                    owner.take_over();
                }
            }
            Ok(&*pd)
        }
    }

    pub fn context(&self) -> &Context {
        // SAFETY: a context outlives its objects.
        unsafe { Context::of(self.0.context) }
    }

    pub fn id(&self) -> PdId {
        PdId(self.0.handle)
    }

    pub fn raw(&self) -> *const raw::Pd {
        &self.0
    }
}

/// An inherited PD that the child has never used has only its memory to free.
///
/// # Safety
/// As for [`try_free`].
pub unsafe fn dealloc(pd: *mut Domain) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match owner(pd).ok_or(NULL)?.is_inherited() {
            true => free(pd),
            false => try_free(pd, |pd| Ok(pd.context().nic.dealloc_pd(pd.id())?))?,
        }
    }
    Ok(())
}
