//! The segments of a loaded object.

use super::symbols::Object;
use nix::libc::{self, PROT_READ, PROT_WRITE, dl_phdr_info};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The load address and program headers of one object.
pub struct Segments {
    base: usize,
    segments: &'static [libc::Elf64_Phdr],
}

impl Segments {
    /// The segments of the object that is mapped at this address.
    pub fn around(address: usize) -> Option<Self> {
        type Search = (usize, Option<Segments>);
        unsafe extern "C" fn visit(
            info: *mut dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes an object's headers, and the `Search` made below.
            let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: the headers stay mapped as long as their object is loaded.
            let segments =
                unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let segments = Segments { base: info.dlpi_addr as usize, segments };
            if segments.ranges(libc::PT_LOAD, 0).any(|range| range.contains(address)) {
                *found = Some(segments);
            }
            found.is_some().into()
        }
        let mut search: Search = (address, None);
        // SAFETY: the visitor takes the search's type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    /// The object's symbol tables.
    pub fn object(&self) -> Option<&'static Object> {
        Object::with_dynamic_section(self.ranges(libc::PT_DYNAMIC, 0).next()?.start)
    }

    /// The addresses of the segments of one kind that have all of `flags`.
    fn ranges(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<usize>> + use<> {
        let (base, segments) = (self.base, self.segments.iter());
        segments
            .filter(move |it| it.p_type == kind && it.p_flags & flags == flags)
            .map(move |it| base + it.p_vaddr as usize..base + (it.p_vaddr + it.p_memsz) as usize)
    }

    /// Writes GOT slots, given as (address, value). RELRO pages are made writable meanwhile.
    ///
    /// # Safety
    /// Each slot must be a relocation's target, and its value a function of the right type.
    pub unsafe fn store(&self, slots: impl Iterator<Item = (usize, usize)>) {
        let is_data = |slot: &usize| {
            slot.is_multiple_of(align_of::<usize>())
                && self.ranges(libc::PT_LOAD, libc::PF_W).any(|range| range.contains(slot))
        };
        let mut slots = slots.filter(|(slot, _)| is_data(slot)).peekable();
        // SAFETY: the caller's promise. The range is rounded down at both ends as the loader rounds
        // it, so each page gets its old protection back.
        unsafe {
            let size = libc::getauxval(libc::AT_PAGESZ) as usize;
            let read_only = self.ranges(libc::PT_GNU_RELRO, 0).next().unwrap_or_default();
            let pages = read_only.start / size * size..read_only.end / size * size;
            let protect = |rights: c_int| {
                libc::syscall(libc::SYS_mprotect, pages.start, pages.len(), rights) == 0
            };
            if slots.peek().is_some() && protect(PROT_READ | PROT_WRITE) {
                slots.for_each(|(slot, value)| {
                    AtomicUsize::from_ptr(slot as _).store(value, Relaxed)
                });
                protect(PROT_READ);
            }
        }
    }
}
