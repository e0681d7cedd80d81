//! What a `fork` child can do with the contexts and protection domains that it inherits.
//!
//! librdmacm keeps both for good, so a child may have no others. They stay at their addresses, and
//! at its first use of one the child puts a NIC or a domain of its own behind it. Every other
//! inherited object is the parent's alone.

use super::context::Context;
use super::memory::{self, Domain};
use super::reply::{NULL, Result, free, owner};
use crate::runtime::per_process::taking_over;

/// The context, with a NIC of this process's behind it.
pub fn own_context(context: &Context) -> Result<&Context> {
    if context.nic.own().is_none() {
        let _alone = taking_over();
        if context.nic.own().is_none() {
            context.reopen()?;
        }
    }
    Ok(context)
}

/// The domain, which is then one of that NIC's.
///
/// # Safety
/// It must be null or live.
pub unsafe fn own_domain<'a>(pd: *mut Domain) -> Result<&'a Domain> {
    // SAFETY: the caller's promise. No thread borrows an inherited domain but under the lock.
    unsafe {
        let owner = owner(pd).ok_or(NULL)?;
        if owner.is_inherited() {
            let context = own_context(Context::of(*pd.cast()))?;
            let _alone = taking_over();
            if owner.is_inherited() {
                pd.write(Domain::new(context)?);
                owner.take_over();
            }
        }
        Ok(&*pd)
    }
}

/// A domain that the child has never used has only its memory to give up.
///
/// # Safety
/// As for [`memory::dealloc_pd`].
pub unsafe fn dealloc_pd(pd: *mut Domain) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match owner(pd).ok_or(NULL)?.is_inherited() {
            true => free(pd),
            false => memory::dealloc_pd(pd)?,
        }
    }
    Ok(())
}
