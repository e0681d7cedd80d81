//! Memory regions, and the buffers of `ibv_alloc_buf`, which peers can map.

use super::abi::attributes::MrInit;
use super::abi::objects as raw;
use super::call::{CurrentCall, Origin, origin};
use super::context::Context;
use super::ownership::{check_owner, owned, to_program};
use super::pd::Domain;
use super::reply::{Failure, NULL, OTHER_CONTEXT, Result, invalid, require, unsupported};
use bnxt_re::Key;
use bnxt_re_backend::{Backend, RawRange, RegionFlags, RegionMemory};
use bnxt_re_os::{Registered, SharedMemory, lock};
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

/// The arguments that every form of `ibv_reg_mr` has.
#[derive(Clone, Copy)]
pub struct Registration {
    pub addr: *mut u8,
    pub length: usize,
    pub iova: u64,
    pub access: u32,
}

#[repr(C)]
#[derive(Clone)]
pub struct Region {
    raw: raw::Mr,
    iova: u64,
    flags: RegionFlags,
    /// Only one region on a buffer may be mapped by peers. That region holds this token.
    claim: Option<Arc<()>>,
}

/// # Safety
/// The program must leave the bytes to the device while requests use them.
unsafe fn foreign(address: *mut u8, length: usize) -> RegionMemory {
    // SAFETY: the caller's promise.
    RegionMemory::Pinned(unsafe { RawRange::new(address as u64, length as u64) })
}

impl Registration {
    fn register(
        self,
        pd: &Domain,
        memory: RegionMemory,
        claim: Option<Arc<()>>,
    ) -> Result<*mut Region> {
        let (Self { addr, length, iova, .. }, flags) = (self, RegionFlags(self.access));
        let Key(key) = pd.context().nic.reg_mr(pd.id(), memory, iova, flags)?;
        let (context, pd) = (pd.context().raw(), pd.raw());
        let raw = raw::Mr { context, pd, addr, length, handle: key, lkey: key, rkey: key };
        Ok(to_program(Region { raw, iova, flags, claim }))
    }

    /// # Safety
    /// As for [`foreign`], and `pd` must be null or live.
    pub unsafe fn of_memory(self, pd: *mut Domain) -> Result<*mut Region> {
        // SAFETY: the caller's promise.
        unsafe { self.register(Domain::own(pd)?, foreign(self.addr, self.length), None) }
    }

    /// # Safety
    /// `pd` and `buffer` must be null or live.
    pub unsafe fn of_buffer(self, pd: *mut Domain, buffer: *const Buffer) -> Result<*mut Region> {
        // SAFETY: the caller's promise.
        let (pd, buffer) =
            unsafe { (Domain::own(pd)?, check_owner(buffer).and(buffer.as_ref().ok_or(NULL))?) };
        let other_domain = invalid("the buffer was allocated in another protection domain");
        require(pd.raw() == buffer.pd, other_domain)?;
        let at = self.addr.addr().wrapping_sub(buffer.memory.span().address());
        let memory = buffer.memory.part(at, self.length);
        let memory = memory.ok_or(invalid("the range is not all inside the buffer"))?;
        // Deregistration may move the buffer, which would break peers' mappings under another key.
        let mut holder = lock(&buffer.claim);
        if holder.strong_count() != 0 {
            return self.register(pd, RegionMemory::VerbsBuffer(memory.unshared()), None);
        }
        let claim = Arc::new(());
        *holder = Arc::downgrade(&claim);
        self.register(pd, RegionMemory::VerbsBuffer(memory), Some(claim))
    }
}

/// # Safety
/// As for [`foreign`], and `pd` must be null or live, as must `init.buf` if the mask names it.
pub unsafe fn reg_mr_ex(pd: *mut Domain, init: &MrInit) -> Result<*mut Region> {
    const IOVA: u64 = 1;
    const ADDRESS: u64 = 2;
    const BUFFER: u64 = 1 << 5;
    let mask = init.comp_mask;
    let others = mask & !(IOVA | ADDRESS | BUFFER);
    require(others == 0, unsupported("some of the fields in comp_mask"))?;
    require(mask & ADDRESS != 0, invalid("comp_mask gives no address"))?;
    let iova = if mask & IOVA != 0 { init.iova } else { init.addr as u64 };
    let asked = copy_fields!(init => Registration { iova } addr length access);
    // SAFETY: the caller's promise.
    unsafe {
        if mask & BUFFER == 0 { asked.of_memory(pd) } else { asked.of_buffer(pd, init.buf.cast()) }
    }
}

pub fn release(Region { raw, .. }: &Region) -> Result<()> {
    // SAFETY: a context outlives its objects.
    Ok(unsafe { Context::of(raw.context) }.nic.dereg_mr(Key(raw.handle))?)
}

/// `ibv_rereg_mr`. The region keeps its keys, and is unchanged on failure.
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
    let current = CurrentCall::new("rereg_mr", origin!(region region));
    let fail = |failure: Failure| {
        // SAFETY: the region is live.
        unsafe { current.explain(&failure) };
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
        let region = unsafe { owned(region) }?;
        let Region { mut raw, mut iova, mut flags, claim } = Region::clone(region);
        // SAFETY: the caller's promise, and a PD outlives its regions.
        let pd = unsafe { Domain::own(if has(PD) { pd } else { raw.pd.cast_mut().cast() }) }?;
        require(changes != 0, invalid("it asks for no change"))?;
        require(pd.context().raw() == raw.context, OTHER_CONTEXT)?;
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

/// Memory from `ibv_alloc_buf`. The memory stays mapped while any region is registered on it.
pub struct Buffer {
    memory: Registered,
    pd: *const raw::Pd,
    claim: Mutex<Weak<()>>,
}

pub fn alloc_buf(pd: &Domain, length: usize, handle: &mut *mut Buffer) -> Result<*mut u8> {
    require(length != 0, invalid("the length is 0"))?;
    let memory = SharedMemory::allocate(length)?;
    let address = memory.span().address() as *mut u8;
    *handle = to_program(Buffer { memory, pd: pd.raw(), claim: Mutex::default() });
    Ok(address)
}
