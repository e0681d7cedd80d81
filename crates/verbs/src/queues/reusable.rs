//! Work requests that are kept from one post to the next.

use crate::abi::work::Sge;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};

/// A work request with one scatter entry. It stays at one address, so that a post sets only the fields
/// that change. It is not a `Box`, which may not be pointed into.
pub struct Reusable<W>(NonNull<Parts<W>>);

#[repr(C)]
struct Parts<W> {
    wr: W,
    sge: Sge,
    /// Where the provider names the request that it has refused.
    refused: *mut W,
}

impl<W: Default> Reusable<W> {
    /// `make` gets the address of the scatter entry.
    pub fn new(make: impl FnOnce(*const Sge) -> W) -> Self {
        let parts = Parts { wr: W::default(), sge: Sge::default(), refused: null_mut() };
        let parts = NonNull::from(Box::leak(Box::new(parts)));
        // SAFETY: it has just been allocated.
        unsafe { (*parts.as_ptr()).wr = make(&raw const (*parts.as_ptr()).sge) };
        Self(parts)
    }
}

impl<W> Reusable<W> {
    /// Loads the address once, for all of a post's stores.
    #[inline(always)]
    pub fn borrow(&mut self) -> Borrowed<'_, W> {
        Borrowed(self.0, PhantomData)
    }
}

pub struct Borrowed<'a, W>(NonNull<Parts<W>>, PhantomData<&'a mut W>);

impl<W> Borrowed<'_, W> {
    #[inline(always)]
    pub fn wr(&mut self) -> &mut W {
        // SAFETY: this value borrows the whole allocation.
        unsafe { &mut (*self.0.as_ptr()).wr }
    }

    #[inline(always)]
    pub fn set_sge(&mut self, sge: Sge) {
        // SAFETY: as in `wr`.
        unsafe { (*self.0.as_ptr()).sge = sge };
    }

    /// The address of the scatter entry.
    #[inline(always)]
    pub fn sge(&self) -> *const Sge {
        // SAFETY: as in `wr`.
        unsafe { &raw const (*self.0.as_ptr()).sge }
    }

    /// The last two arguments of a post: the request, and the place for a refused one's address.
    #[inline(always)]
    pub fn arguments(&mut self) -> (*mut W, *mut *mut W) {
        // SAFETY: as in `wr`.
        unsafe { (&raw mut (*self.0.as_ptr()).wr, &raw mut (*self.0.as_ptr()).refused) }
    }

    pub fn take_refused(&mut self) -> Option<NonNull<W>> {
        // SAFETY: as in `wr`.
        NonNull::new(unsafe { self.arguments().1.replace(null_mut()) })
    }
}

impl<W> Drop for Reusable<W> {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and is freed once.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
