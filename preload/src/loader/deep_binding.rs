//! Serves plug-ins that are loaded with `RTLD_DEEPBIND`.
//!
//! Such a plug-in, and the libraries loaded with it, search their own dependencies before any
//! preloaded library. They would find the real libibverbs and libc, and so no device. This file
//! rebinds those references to this library's exports, and leaves all others as the loader bound
//! them.
//!
//! The rebinding must come after an object's relocation and before its constructors. glibc's
//! start-up code in each object calls `__gmon_start__` just then, if anything defines it.

use crate::elf::segments::Segments;
use crate::elf::symbols::{self, Object, Reference};

/// Passes its return address to [`rebind`].
// SAFETY: the code only sets an argument and jumps.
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
    // The `dlopen` flags are not visible here. Without `RTLD_DEEPBIND`, this changes no binding.
    let references = object.references().filter(|it| !it.is_own && !object.is_ours());
    let slots = references.filter_map(|reference| {
        let ours = symbols::ours(reference.name)?;
        bypasses_exports(&reference).then(|| (reference.slot, ours.addr()))
    });
    // SAFETY: each export has the type of the function that it interposes on.
    unsafe { segments.store(slots) };
}

/// Whether a reference to an exported name is bound, or may be bound lazily, to the real function.
fn bypasses_exports(reference: &Reference) -> bool {
    // If a third object defines the name, the hook may forward calls to that object. A plug-in's
    // block from glibc's `malloc` must not go to the `free` of the program's allocator.
    let is_hidden = |object: &Object| object.is_libc() || object.is_libibverbs();
    let is_uncontested =
        symbols::definers(reference.name).all(|object| object.is_ours() || is_hidden(object));
    // SAFETY: the loader has just filled the slot in.
    let target = unsafe { (reference.slot as *const usize).read_unaligned() };
    // A PLT slot may not be bound yet. Any other slot may hold the program's own PLT stub.
    let is_bound_to_real =
        || Segments::around(target).and_then(|it| it.object()).is_some_and(is_hidden);
    is_uncontested && (reference.is_call || is_bound_to_real())
}
