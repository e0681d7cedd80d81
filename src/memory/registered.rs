//! Memory that has been handed to the device.

use super::{SharedMemory, Span};
use nix::sys::mman::{MsFlags, msync};
use std::any::Any;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

/// A range that the device may copy in and out of. Clones keep owned memory mapped.
#[derive(Clone)]
pub struct Registered {
    base: *mut u8,
    len: usize,
    owner: Option<Arc<dyn Any + Send + Sync>>,
    is_shared: bool,
}

// SAFETY: the bytes are only reached through `Span`, which tolerates races.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    /// # Safety
    /// The range must be valid for as long as `owner` lives.
    pub(super) unsafe fn owned(
        base: *mut u8,
        len: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { base, len, is_shared: owner.is::<SharedMemory>(), owner: Some(owner) }
    }

    /// Any memory of this process. A range with a hole is refused, and no page is touched.
    ///
    /// # Safety
    /// Until deregistration returns, the range must stay mapped with the rights that it is
    /// registered for, unless the process calls [`super::recover`] on its faults. No Rust
    /// reference may cover bytes that the device can reach.
    pub unsafe fn foreign(base: *mut u8, len: usize) -> io::Result<Self> {
        if len != 0 {
            let fault = || io::Error::from(nix::Error::EFAULT);
            // SAFETY: the call takes no pointers.
            let page = unsafe { nix::libc::sysconf(nix::libc::_SC_PAGESIZE) } as usize;
            let lead = base.addr() % page;
            let start = NonNull::new(base.wrapping_sub(lead)).ok_or_else(fault)?;
            base.addr().checked_add(len).and_then(|end| end.checked_add(page)).ok_or_else(fault)?;
            // SAFETY: on Linux `MS_ASYNC` does nothing but report unmapped pages.
            unsafe { msync(start.cast(), lead + len, MsFlags::MS_ASYNC) }.map_err(|_| fault())?;
        }
        // SAFETY: as the caller promises.
        Ok(unsafe { Self::unowned(base, len) })
    }

    /// As [`Self::foreign`], for a range that is known to be mapped.
    ///
    /// # Safety
    /// The same, except that a shared reference may cover bytes that the device can only read.
    pub(crate) unsafe fn unowned(base: *mut u8, len: usize) -> Self {
        Self { base, len, owner: None, is_shared: false }
    }

    /// Refuses memory that cannot be read or, if `writable`, written, as pinning it would.
    pub fn check_rights(&self, writable: bool) -> io::Result<()> {
        let start = self.base.addr() as u64;
        // Where `/proc` is hidden, the first access finds out instead.
        match super::rights::allow(start..start + self.len as u64, writable) {
            Ok(false) => Err(nix::Error::EFAULT.into()),
            _ => Ok(()),
        }
    }

    /// Takes over a vector's bytes.
    pub fn from_vec(mut bytes: Vec<u8>) -> Self {
        // SAFETY: moving a vector does not move its bytes, and nothing borrows them again
        // before `into_vec` has the only handle.
        unsafe { Self::owned(bytes.as_mut_ptr(), bytes.len(), Arc::new(bytes)) }
    }

    /// The contents: the original vector if this is the last handle to one, or else a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        let vector = self
            .owner
            .as_mut()
            .and_then(Arc::get_mut)
            .and_then(|owner| owner.downcast_mut::<Vec<u8>>());
        if let Some(whole) = vector.filter(|vector| vector.len() == self.len) {
            return std::mem::take(whole);
        }
        let mut copy = vec![0; self.len];
        Span::from(&mut copy[..]).copy_from(self.span());
        copy
    }

    /// The bytes.
    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the owner or the registering caller keeps them valid.
        unsafe { Span::from_raw(self.base, self.len) }
    }

    /// `len` bytes from `at`, if they are all within this range.
    pub fn part(&self, at: usize, len: usize) -> Option<Self> {
        self.span().get(at, len)?;
        Some(Self { base: self.base.wrapping_add(at), len, ..self.clone() })
    }

    /// Whether it lies in the kind of memory that peers can map.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// The memory that this lies in, if it is of the kind that peers can map.
    #[inline]
    pub fn shared(&self) -> Option<&SharedMemory> {
        self.owner.as_deref().filter(|_| self.is_shared)?.downcast_ref()
    }

    /// The same bytes, as memory that no peer is given to map.
    pub fn unshared(self) -> Self {
        Self { is_shared: false, ..self }
    }
}

impl std::fmt::Debug for Registered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:p}", self.len, self.base)
    }
}
