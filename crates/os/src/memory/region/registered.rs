//! The memory behind a memory region.

use super::SharedMemory;
use crate::memory::pinning::{PageRelease, Pin};
use crate::memory::transfer::{Transfer, Transferred};
use crate::memory::{pages::page_size, pinnable::check_access, span::Span};
use crate::process::valgrind;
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
    kind: Kind,
}

/// Caches the owner's type, which would otherwise cost a virtual call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Shared,
    Pinned,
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
        let kind = if owner.is::<SharedMemory>() { Kind::Shared } else { Kind::Plain };
        Self { base, len, owner: Some(owner), kind }
    }

    /// Wraps memory that the caller owns. Fails with `EFAULT` if part of it is unmapped. No page is
    /// touched.
    ///
    /// # Safety
    /// While this value or a clone is in use, the range must stay mapped with the rights that it is
    /// used with, unless the process calls [`crate::recover`] on its faults. No Rust reference may
    /// cover bytes that the device can reach.
    pub unsafe fn foreign(base: *mut u8, len: usize) -> io::Result<Self> {
        if len != 0 {
            let fault = || io::Error::from(nix::Error::EFAULT);
            let page = page_size();
            let lead = base.addr() % page;
            let start = NonNull::new(base.wrapping_sub(lead)).ok_or_else(fault)?;
            base.addr().checked_add(len).and_then(|end| end.checked_add(page)).ok_or_else(fault)?;
            // SAFETY: on Linux `MS_ASYNC` does nothing but report unmapped pages.
            let probe = || unsafe { msync(start.cast(), lead + len, MsFlags::MS_ASYNC) };
            valgrind::unreported(probe).map_err(|_| fault())?;
        }
        // SAFETY: as the caller promises.
        Ok(unsafe { Self::unowned(base, len) })
    }

    /// As [`Self::foreign`], for a range that is known to be mapped.
    ///
    /// # Safety
    /// As for [`Self::foreign`], except that a shared reference may cover bytes that are only read.
    pub unsafe fn unowned(base: *mut u8, len: usize) -> Self {
        Self { base, len, owner: None, kind: Kind::Plain }
    }

    /// Makes foreign memory keep its pages while any clone lives, if pinning is enabled.
    pub fn pinned(self) -> io::Result<Self> {
        let start = self.base.addr();
        let pin = if self.owner.is_none() { Pin::new(start..start + self.len)? } else { None };
        Ok(match pin {
            Some(pin) => Self { owner: Some(Arc::new(pin)), kind: Kind::Pinned, ..self },
            None => self,
        })
    }

    #[inline]
    fn pin(&self) -> Option<&Pin> {
        self.owner.as_deref().filter(|_| self.kind == Kind::Pinned)?.downcast_ref()
    }

    /// Whether the pages are still at the address of [`Self::span`]. If not, the span only
    /// identifies the bytes, and accesses must use [`Self::transfer`].
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.pin().is_none_or(Pin::is_direct)
    }

    /// Performs a transfer on `bytes`, a part of [`Self::span`], wherever their pages are now.
    pub fn transfer(&self, bytes: Span<'_>, transfer: Transfer<'_>) -> Transferred {
        let Some(pin) = self.pin().filter(|pin| !pin.is_direct()) else {
            return transfer.on(bytes);
        };
        let at = bytes.address().wrapping_sub(self.base.addr());
        assert!(self.span().get(at, transfer.len()).is_some());
        // SAFETY: the bytes lie in what was registered.
        unsafe { pin.transfer(bytes.address(), transfer) }
    }

    /// How the program released any page of `bytes`, a part of [`Self::span`], if it has.
    #[inline]
    pub fn page_release(&self, bytes: Span<'_>) -> Option<PageRelease> {
        let pin = self.pin().filter(|pin| !pin.is_direct() && !bytes.is_empty())?;
        pin.page_release(bytes.address()..bytes.address() + bytes.len())
    }

    /// Whether both come from one registration of pinned memory.
    pub fn shares_pin_with(&self, other: &Self) -> bool {
        self.pin().zip(other.pin()).is_some_and(|(own, other)| std::ptr::eq(own, other))
    }

    /// Fails with `EFAULT` unless the memory is readable (writable if `writable`), as pinning
    /// would.
    pub fn check_rights(&self, writable: bool) -> io::Result<()> {
        let start = self.base.addr();
        check_access(start..start + self.len, writable, |_| Ok(()))
            .map_err(|_| nix::Error::EFAULT.into())
    }

    /// Takes ownership of a vector's bytes.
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

    /// The whole range.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the owner or the registering caller keeps them valid.
        unsafe { Span::from_raw(self.base, self.len) }
    }

    /// `len` bytes from `at`, if they are all within this range.
    pub fn part(&self, at: usize, len: usize) -> Option<Self> {
        self.span().get(at, len)?;
        Some(Self { base: self.base.wrapping_add(at), len, ..self.clone() })
    }

    /// Whether the range is [`SharedMemory`] that peers may map.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.kind == Kind::Shared
    }

    /// The [`SharedMemory`] that holds the range, if peers may map it.
    #[inline]
    pub fn shared(&self) -> Option<&SharedMemory> {
        self.owner.as_deref().filter(|_| self.is_shared())?.downcast_ref()
    }

    /// The same range, marked so that it is never offered to peers for direct mapping.
    pub fn unshared(self) -> Self {
        Self { kind: if self.is_shared() { Kind::Plain } else { self.kind }, ..self }
    }
}

impl std::fmt::Debug for Registered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:p}", self.len, self.base)
    }
}
