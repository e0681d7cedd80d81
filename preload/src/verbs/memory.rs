//! Protection domains, regions, windows, and buffers that peers can map.

use super::abi::attributes::MrInit;
use super::abi::objects::{self as raw, Mw};
use super::abi::work::MwBind;
use super::context::Context;
use super::data_path::{Entries, bind, flags};
use super::entry::{Entry, Origin, origin};
use super::inherited::{own_context, own_domain};
use super::qp::QueuePair;
use super::reply::{
    Failure, NULL, OTHER_CONTEXT, Result, check_owner, hand_over, invalid, require, take_back,
    unsupported,
};
use crate::device::codes;
use bnxt_re::{Error, Key, PdId};
use bnxt_re_backend::{Backend, RawRange, RegionFlags, RegionMemory};
use bnxt_re_driver::{Opcode, SendRequest};
use bnxt_re_os::{Registered, SharedMemory, lock};
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

#[repr(transparent)]
pub struct Domain(raw::Pd);

impl Domain {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self(raw::Pd { context: context.raw(), handle: context.nic.alloc_pd()?.0 }))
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

pub fn alloc_pd(context: &Context) -> Result<*mut Domain> {
    Domain::new(own_context(context)?).map(hand_over)
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn dealloc_pd(pd: *mut Domain) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { take_back(pd, |pd| Ok(pd.context().nic.dealloc_pd(pd.id())?)) }
}

#[repr(C)]
#[derive(Clone)]
pub struct Region {
    raw: raw::Mr,
    iova: u64,
    flags: RegionFlags,
    /// Held by the one region on a buffer that peers may map.
    claim: Option<Arc<()>>,
}

/// # Safety
/// The program must leave the bytes to the device while requests use them.
unsafe fn foreign(address: *mut u8, length: usize) -> RegionMemory {
    // SAFETY: the caller's promise.
    RegionMemory::Pinned(unsafe { RawRange::new(address as u64, length as u64) })
}

fn register(
    pd: &Domain,
    memory: RegionMemory,
    (addr, length): (*mut u8, usize),
    claim: Option<Arc<()>>,
    iova: u64,
    flags: u32,
) -> Result<*mut Region> {
    let flags = RegionFlags(flags);
    let Key(key) = pd.context().nic.reg_mr(pd.id(), memory, iova, flags)?;
    let (context, pd) = (pd.0.context, pd.raw());
    let raw = raw::Mr { context, pd, addr, length, handle: key, lkey: key, rkey: key };
    Ok(hand_over(Region { raw, iova, flags, claim }))
}

/// # Safety
/// As for [`foreign`].
pub unsafe fn reg_mr(
    pd: &Domain,
    address: *mut u8,
    length: usize,
    iova: u64,
    flags: u32,
) -> Result<*mut Region> {
    // SAFETY: the caller's promise.
    register(pd, unsafe { foreign(address, length) }, (address, length), None, iova, flags)
}

/// # Safety
/// As for [`foreign`], and `init.buf` must be live if the mask names it.
pub unsafe fn reg_mr_ex(pd: &Domain, init: &MrInit) -> Result<*mut Region> {
    const IOVA: u64 = 1;
    const ADDRESS: u64 = 2;
    const BUFFER: u64 = 1 << 5;
    let mask = init.comp_mask;
    require(
        mask & !(IOVA | ADDRESS | BUFFER) == 0,
        unsupported("some of the fields in comp_mask"),
    )?;
    require(mask & ADDRESS != 0, invalid("comp_mask gives no address"))?;
    let iova = if mask & IOVA != 0 { init.iova } else { init.addr as u64 };
    // SAFETY: the caller's promise.
    unsafe {
        if mask & BUFFER == 0 {
            return reg_mr(pd, init.addr, init.length, iova, init.access);
        }
        Buffer::own(init.buf.cast())?.register_at(pd, init.addr, init.length, iova, init.access)
    }
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn dereg_mr(region: *mut Region) -> Result<()> {
    // SAFETY: the caller's promise, and a context outlives its objects.
    unsafe {
        take_back(region, |Region { raw, .. }| {
            Ok(Context::of(raw.context).nic.dereg_mr(Key(raw.handle))?)
        })
    }
}

/// The region keeps its keys. A refusal leaves it as it was.
///
/// # Safety
/// As for [`foreign`].
pub unsafe fn rereg_mr(
    region: *mut Region,
    changes: u32,
    pd: *mut Domain,
    address: *mut u8,
    length: usize,
    access: u32,
) -> c_int {
    const TRANSLATION: u32 = 1;
    const PD: u32 = 2;
    const ACCESS: u32 = 4;
    const BAD_INPUT: c_int = -1;
    const REFUSED: c_int = -4;
    let entry = Entry::new("rereg_mr", origin!(region region));
    let fail = |failure: Failure| {
        // SAFETY: the region is live.
        unsafe { entry.explain(&failure) };
        failure.report()
    };
    let has = |change| changes & change != 0;
    if changes & !(TRANSLATION | PD | ACCESS) != 0
        || has(TRANSLATION) && (address.is_null() || length == 0)
        || !has(ACCESS) && access != 0
    {
        fail(invalid("its flags are unknown, or do not match the values given"));
        return BAD_INPUT;
    }
    let replace = || -> Result<()> {
        // SAFETY: the region is live.
        let region = unsafe { check_owner(region).and(region.as_mut().ok_or(NULL)) }?;
        let Region { mut raw, mut iova, mut flags, claim } = Region::clone(region);
        // SAFETY: the caller's promise, and a domain outlives its regions.
        let pd = unsafe { own_domain(if has(PD) { pd } else { raw.pd.cast_mut().cast() }) }?;
        require(changes != 0, invalid("it asks for no change"))?;
        require(pd.0.context == raw.context, OTHER_CONTEXT)?;
        if has(ACCESS) {
            flags = RegionFlags(access);
        }
        if has(TRANSLATION) {
            (raw.addr, raw.length, iova) = (address, length, address as u64);
        }
        // SAFETY: the caller's promise.
        let memory = has(TRANSLATION).then(|| unsafe { foreign(address, length) });
        pd.context().nic.rereg_mr(Key(raw.handle), pd.id(), memory, iova, flags)?;
        raw.pd = pd.raw();
        *region = Region { raw, iova, flags, claim };
        Ok(())
    };
    replace().map_err(fail).map_or(REFUSED, |()| 0)
}

/// Memory from `ibv_alloc_buf`. A region on it keeps it mapped.
pub struct Buffer {
    memory: Registered,
    pd: *const raw::Pd,
    claim: Mutex<Weak<()>>,
}

impl Buffer {
    /// # Safety
    /// The buffer must be null or live.
    pub unsafe fn own<'a>(buffer: *const Self) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { check_owner(buffer).and(buffer.as_ref().ok_or(NULL)) }
    }

    fn register_at(
        &self,
        pd: &Domain,
        address: *mut u8,
        length: usize,
        iova: u64,
        flags: u32,
    ) -> Result<*mut Region> {
        require(
            pd.raw() == self.pd,
            invalid("the buffer was allocated in another protection domain"),
        )?;
        let at = address.addr().wrapping_sub(self.memory.span().address());
        let memory = self
            .memory
            .part(at, length)
            .ok_or(invalid("the range is not all inside the buffer"))?;
        // Deregistration may move the buffer, and would strand peers that map it by another key.
        let mut holder = lock(&self.claim);
        if holder.strong_count() != 0 {
            return register(
                pd,
                RegionMemory::VerbsBuffer(memory.unshared()),
                (address, length),
                None,
                iova,
                flags,
            );
        }
        let claim = Arc::new(());
        *holder = Arc::downgrade(&claim);
        register(pd, RegionMemory::VerbsBuffer(memory), (address, length), Some(claim), iova, flags)
    }

    pub fn register(
        &self,
        pd: &Domain,
        address: *mut u8,
        length: usize,
        flags: u32,
    ) -> Result<*mut Region> {
        self.register_at(pd, address, length, address as u64, flags)
    }
}

pub fn alloc_buf(pd: &Domain, length: usize, handle: &mut *mut Buffer) -> Result<*mut u8> {
    require(length != 0, invalid("the length is 0"))?;
    let memory = SharedMemory::allocate(length)?;
    let address = memory.span().address() as *mut u8;
    *handle = hand_over(Buffer { memory, pd: pd.raw(), claim: Mutex::default() });
    Ok(address)
}

pub fn alloc_mw(pd: &Domain, r#type: u32) -> Result<*mut Mw> {
    let Key(rkey) = pd.context().nic.alloc_mw(pd.id(), codes::window_type(r#type)?)?;
    // A bind changes the key's last byte, so the handle is the rest.
    Ok(hand_over(Mw { context: pd.0.context, pd: pd.raw(), rkey, handle: rkey >> 8, r#type }))
}

/// Binds a window of type 1, whose new key is ours to choose.
///
/// # Safety
/// The window, and the region in `how`, must be null or live.
pub unsafe fn bind_mw(qp: &QueuePair, window: *mut Mw, how: &MwBind) -> Result<()> {
    // SAFETY: the caller's promise.
    let window = unsafe {
        check_owner(how.bind_info.mr.cast::<Region>())?;
        check_owner(window).and(window.as_mut().ok_or(NULL))?
    };
    let Key(rkey) = Key(window.rkey).next();
    let request = SendRequest {
        id: how.wr_id,
        opcode: Opcode::BIND_MW,
        flags: flags(how.send_flags),
        // SAFETY: the caller's promise.
        bind: unsafe { bind(Some(window), rkey, &how.bind_info) },
        ..SendRequest::default()
    };
    require(
        request.bind.is_none_or(|bind| !bind.zero_based),
        invalid("a type 1 window cannot be zero-based"),
    )?;
    // SAFETY: a bind has no scatter entries, and no Rust reference covers the program's regions.
    let posted =
        unsafe { qp.object.queues()?.send.lock().post_send(&request, Entries::keyed(&[])) };
    posted.map_err(|refused| refused.error)?;
    window.rkey = rkey;
    Ok(())
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn dealloc_mw(window: *mut Mw) -> Result<()> {
    // SAFETY: the caller's promise, and a context outlives its objects.
    unsafe {
        take_back(window, |&Mw { context, handle, .. }| {
            let key =
                handle.checked_mul(1 << 8).ok_or(Error::NotFound { what: "window", handle })?;
            Ok(Context::of(context).nic.dealloc_mw(Key(key))?)
        })
    }
}
