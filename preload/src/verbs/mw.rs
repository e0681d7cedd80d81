//! Memory windows.

use super::abi::objects::Mw;
use super::abi::work::MwBind;
use super::context::Context;
use super::data_path::{self, Entries, flags};
use super::mr::Region;
use super::ownership::{check_owner, owned, to_program};
use super::pd::Domain;
use super::qp::QueuePair;
use super::reply::{Result, invalid, require};
use crate::device::codes;
use bnxt_re::{Error, Key};
use bnxt_re_backend::Backend;
use bnxt_re_driver::{Opcode, SendRequest};

pub fn alloc(pd: &Domain, r#type: u32) -> Result<*mut Mw> {
    let Key(rkey) = pd.context().nic.alloc_mw(pd.id(), codes::window_type(r#type)?)?;
    let (context, pd) = (pd.context().raw(), pd.raw());
    // A bind changes the key's last byte, so the handle is the rest.
    Ok(to_program(Mw { context, pd, rkey, handle: rkey >> 8, r#type }))
}

/// `ibv_bind_mw`, for a type 1 window. The provider chooses the new rkey.
///
/// # Safety
/// The window, and the region in `how`, must be null or live.
pub unsafe fn bind(qp: &QueuePair, window: *mut Mw, how: &MwBind) -> Result<()> {
    // SAFETY: the caller's promise.
    let window = unsafe {
        check_owner(how.bind_info.mr.cast::<Region>())?;
        owned(window)?
    };
    let Key(rkey) = Key(window.rkey).next();
    let request = SendRequest {
        id: how.wr_id,
        opcode: Opcode::BIND_MW,
        flags: flags(how.send_flags),
        // SAFETY: the caller's promise.
        bind: unsafe { data_path::bind(Some(window), rkey, &how.bind_info) },
        ..SendRequest::default()
    };
    require(
        request.bind.is_none_or(|bind| !bind.zero_based),
        invalid("a type 1 window cannot be zero-based"),
    )?;
    // SAFETY: a bind has no scatter entries, and no Rust reference covers the program's regions.
    let posted =
        unsafe { qp.base.object.queues()?.send.lock().post_send(&request, Entries::keyed(&[])) };
    posted.map_err(|refused| refused.error)?;
    window.rkey = rkey;
    Ok(())
}

/// # Safety
/// The window's context must be open.
pub unsafe fn release(&Mw { context, handle, .. }: &Mw) -> Result<()> {
    let key = handle.checked_mul(1 << 8).ok_or(Error::NotFound { what: "window", handle })?;
    // SAFETY: the caller's promise.
    Ok(unsafe { Context::of(context) }.nic.dealloc_mw(Key(key))?)
}
