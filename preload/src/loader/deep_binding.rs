//! Serves plug-ins that are loaded with `RTLD_DEEPBIND`.
//!
//! Such a plug-in, and the libraries that come in with it, look in their own dependencies before
//! any preloaded library. They would find the real libibverbs and libc, and so no device. We point
//! those references back at our functions, and leave all others as the loader bound them.
//!
//! That must happen after an object's relocation and before its constructors. glibc's start-up
//! code in each object calls `__gmon_start__` just then, if anything defines it.

use crate::elf::segments::Segments;
use crate::elf::symbols::{self, Object, Reference};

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
    let Some(segments) = Segments::around(caller) else { return };
    let Some(object) = segments.object() else { return };
    // Nothing shows how the object was loaded. If it was in the usual way, this changes no binding.
    let references = object.references().filter(|it| !it.is_own && !object.is_ours());
    let slots = references.filter_map(|reference| {
        let ours = symbols::ours(reference.name)?;
        passes_us_by(&reference).then(|| (reference.slot, ours.addr()))
    });
    // SAFETY: each of our functions has the type of the one that it hides.
    unsafe { segments.store(slots) };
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
    let is_bound_past_us =
        || Segments::around(target).and_then(|it| it.object()).is_some_and(is_hidden);
    is_uncontested && (reference.is_call || is_bound_past_us())
}
