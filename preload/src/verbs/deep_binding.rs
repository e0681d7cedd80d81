//! Serves plug-ins that are loaded with `RTLD_DEEPBIND`.
//!
//! Such a plug-in, and the libraries that come in with it, look in their own dependencies before
//! any preloaded library. They would find the real libibverbs and libc, and so no device. We point
//! those references back at our functions, and leave all others as the loader bound them.
//!
//! That must happen after an object's relocation and before its constructors. glibc's start-up
//! code in each object calls `__gmon_start__` just then, if anything defines it.

use super::symbols::{self, Object, Reference};
use nix::libc::{self, PROT_READ, PROT_WRITE, dl_phdr_info};
use std::ffi::{c_int, c_void};
use std::ops::Range;

/// Passes its return address to [`rebind`].
// SAFETY: it only sets an argument and jumps.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn __gmon_start__() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rdi, [rsp]", "jmp {}", sym rebind);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x0, x30", "b {}", sym rebind);
}

/// The loader's lock keeps objects from being unloaded meanwhile.
extern "C" fn rebind(caller: usize) {
    let Some(layout) = Layout::around(caller) else { return };
    let Some(object) = Object::with_dynamic_section(layout.dynamic) else { return };
    // Nothing shows how the object was loaded. If it was in the usual way, this changes no binding.
    for reference in object.references().filter(|_| !object.is_ours()) {
        if let Some(ours) = symbols::ours(reference.name)
            && passes_us_by(&reference)
        {
            layout.store(reference.slot, ours.addr());
        }
    }
}

/// Whether a reference to one of our names leads, or may come to lead, to the function we hide.
fn passes_us_by(reference: &Reference) -> bool {
    // If a third object defines the name, our hook may pass calls to that. A plug-in's block from
    // glibc's `malloc` must not go to the `free` of the program's allocator.
    let is_hidden = |object: &Object| object.is_libc() || object.is_libibverbs();
    let is_uncontested =
        symbols::definers(reference.name).all(|object| object.is_ours() || is_hidden(object));
    // SAFETY: the loader has just filled the slot in.
    let target = unsafe { (reference.slot as *const usize).read_unaligned() };
    // A call is bound when it is first made. An address may be a program's own stub for the name.
    let is_bound_past_us = || {
        let definer =
            Layout::around(target).and_then(|it| Object::with_dynamic_section(it.dynamic));
        definer.is_some_and(is_hidden)
    };
    is_uncontested && (reference.is_call || is_bound_past_us())
}

/// Where the loader has put one object.
struct Layout {
    base: usize,
    segments: &'static [libc::Elf64_Phdr],
    dynamic: usize,
}

impl Layout {
    fn around(address: usize) -> Option<Self> {
        type Search = (usize, Option<Layout>);
        unsafe extern "C" fn visit(
            info: *mut dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes an object's headers, and the search from below.
            let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: the headers stay as long as their object.
            let segments =
                unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let layout = Layout { base: info.dlpi_addr as usize, segments, dynamic: 0 };
            if layout.ranges(libc::PT_LOAD, 0).any(|range| range.contains(address)) {
                let dynamic = layout.ranges(libc::PT_DYNAMIC, 0).next();
                *found = dynamic.map(|range| Layout { dynamic: range.start, ..layout });
            }
            found.is_some().into()
        }
        let mut search: Search = (address, None);
        // SAFETY: the visitor takes the search's type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    /// The addresses of the segments of one kind that have all of `flags`.
    fn ranges(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<usize>> + use<> {
        let (base, segments) = (self.base, self.segments.iter());
        segments
            .filter(move |it| it.p_type == kind && it.p_flags & flags == flags)
            .map(move |it| base + it.p_vaddr as usize..base + (it.p_vaddr + it.p_memsz) as usize)
    }

    /// Changes a word of the object's data, which the loader may have made read-only by now.
    fn store(&self, slot: usize, value: usize) {
        let is_data = self.ranges(libc::PT_LOAD, libc::PF_W).any(|range| range.contains(&slot));
        if !is_data || !slot.is_multiple_of(align_of::<usize>()) {
            return;
        }
        // SAFETY: the word is a reference of an object whose code has not run. Its page gets back
        // the rights that it had: the loader protects only those that end within the segment.
        unsafe {
            let size = libc::getauxval(libc::AT_PAGESZ) as usize;
            let page = slot - slot % size;
            let mut read_only = self.ranges(libc::PT_GNU_RELRO, 0);
            let is_protected =
                read_only.any(|it| (it.start / size..it.end / size).contains(&(slot / size)));
            let protect =
                |rights: c_int| libc::syscall(libc::SYS_mprotect, page, size, rights) == 0;
            if !is_protected || protect(PROT_READ | PROT_WRITE) {
                (slot as *mut usize).write(value);
            }
            if is_protected {
                protect(PROT_READ);
            }
        }
    }
}
