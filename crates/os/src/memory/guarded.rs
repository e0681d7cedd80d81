//! Memory accesses that return an error on a page fault, like the kernel's `copy_to_user`.
//!
//! A real NIC pins its pages, so programs unmap or protect registered memory and expect no crash.
//! During an access, `r12` holds the resume address and `r13` a marker. The access returns
//! [`Fault`] if the process calls [`recover`] from its SIGSEGV and SIGBUS handlers.

use nix::libc;

/// The memory is unmapped, protected, or past the end of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// An atomic operation on a word.
#[derive(Clone, Copy, Debug)]
pub enum Atomic {
    /// Adds, with wrapping.
    Add(u64),
    /// Stores `new` if the word is `expected`.
    Swap {
        /// The value to compare with.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

pub use arch::recover;
pub(super) use arch::{atomic, copy, move_one};

#[cfg(all(target_arch = "x86_64", not(any(miri, fuzzing, sanitized))))]
mod arch {
    use super::{Atomic, Fault, libc};

    const MARK: u64 = 0x626e_7874_2d72_6521;
    /// The most bytes of code in one `guarded!`.
    const LONGEST_ACCESS: u64 = 256;

    macro_rules! guarded {
        ([$($line:literal),*] $(then [$($after:literal),*])?, $($operand:tt)*) => {{
            let mark: u64;
            std::arch::asm!(
                "lea r12, [rip + 2f]", $($line,)* "xor r13d, r13d", "2:", $($($after,)*)?
                $($operand)*
                inout("r13") MARK => mark, out("r12") _,
            );
            if mark == 0 { Ok(()) } else { Err(Fault) }
        }};
    }

    /// For a SIGSEGV or SIGBUS handler: if the thread faulted in a guarded access, edits `context`
    /// so that the access returns [`Fault`], and returns true.
    ///
    /// The marker alone is not proof. A signal handler starts with the registers of the access that
    /// it interrupted, and a `memmove` with a stack frame (a sanitizer's) may have changed `r12`.
    pub fn recover(context: &mut libc::mcontext_t) -> bool {
        let registers = &mut context.gregs;
        let [mark, resume_at, at, callers_stack, stack] =
            [libc::REG_R13, libc::REG_R12, libc::REG_RIP, libc::REG_R14, libc::REG_RSP]
                .map(|register| registers[register as usize] as u64);
        let is_in_line = (1..=LONGEST_ACCESS).contains(&resume_at.wrapping_sub(at));
        let is_in_leaf = callers_stack.wrapping_sub(stack) == 8;
        let is_ours = mark == MARK && (is_in_line || is_in_leaf);
        if is_ours {
            registers[libc::REG_RIP as usize] = registers[libc::REG_R12 as usize];
            // Zero would mean success, and the marker would claim a later fault.
            registers[libc::REG_R13 as usize] = 1;
        }
        is_ours
    }

    /// One load and one store of 1, 2, 4 or 8 bytes, ordered after all earlier stores.
    ///
    /// # Safety
    /// Both must be valid for `width` bytes, or else fault.
    #[inline]
    pub unsafe fn move_one(to: *mut u8, from: *const u8, width: usize) -> Result<(), Fault> {
        macro_rules! through {
            ($load:literal, $store:literal) => {
                guarded!([$load, $store], from = in(reg) from, to = in(reg) to, value = out(reg) _,)
            };
        }
        // SAFETY: as the caller promises. Stores are seen in order on this architecture.
        unsafe {
            match width {
                8 => through!("mov {value}, [{from}]", "mov [{to}], {value}"),
                4 => through!("mov {value:e}, [{from}]", "mov [{to}], {value:e}"),
                2 => through!("mov {value:x}, [{from}]", "mov [{to}], {value:x}"),
                _ => through!("mov {value:l}, [{from}]", "mov [{to}], {value:l}"),
            }
        }
    }

    /// # Safety
    /// Both must be valid for `len` bytes, or else fault.
    #[inline(always)]
    pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
        // A call would make a small message's loop spill its registers. As in `memmove`, the pieces
        // overlap, and all are loaded before any is stored.
        // SAFETY: as the caller promises. Each piece lies within `len` bytes.
        unsafe {
            match len {
                8..=16 => guarded!(
                    ["mov {a}, [{from}]", "mov {b}, [{from} + {len} - 8]",
                        "mov [{to}], {a}", "mov [{to} + {len} - 8], {b}"],
                    from = in(reg) from, to = in(reg) to, len = in(reg) len, a = out(reg) _, b = out(reg) _,),
                17..=32 => guarded!(
                    ["movups {a}, [{from}]", "movups {b}, [{from} + {len} - 16]",
                        "movups [{to}], {a}", "movups [{to} + {len} - 16], {b}"],
                    from = in(reg) from, to = in(reg) to, len = in(reg) len,
                    a = out(xmm_reg) _, b = out(xmm_reg) _,),
                33..=64 => guarded!(
                    ["movups {a}, [{from}]", "movups {b}, [{from} + 16]",
                        "movups {c}, [{from} + {len} - 32]", "movups {d}, [{from} + {len} - 16]",
                        "movups [{to}], {a}", "movups [{to} + 16], {b}",
                        "movups [{to} + {len} - 32], {c}", "movups [{to} + {len} - 16], {d}"],
                    from = in(reg) from, to = in(reg) to, len = in(reg) len,
                    a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,),
                _ => call_memmove(to, from, len),
            }
        }
    }

    /// # Safety
    /// As for [`copy`].
    #[inline]
    unsafe fn call_memmove(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
        // SAFETY: as the caller promises. `memmove` takes no lock, and `recover` abandons it only
        // while it has no frame, so it has changed no register that a callee must save.
        unsafe {
            guarded!(["mov r14, rsp", "call {function}"] then ["mov rsp, r14"],
                function = in(reg) libc::memmove as unsafe extern "C" fn(_, _, _) -> _,
                in("rdi") to, in("rsi") from, in("rdx") len, out("r14") _, clobber_abi("C"),)
        }
    }

    /// # Safety
    /// The word must be aligned, and valid or else fault.
    #[inline]
    pub unsafe fn atomic(word: *mut u64, operation: Atomic) -> Result<u64, Fault> {
        let before;
        // SAFETY: as the caller promises.
        unsafe {
            match operation {
                Atomic::Add(addend) => {
                    guarded!(["lock xadd [{word}], {value}"], word = in(reg) word, value = inout(reg) addend => before,)
                }
                Atomic::Swap { expected, new } => {
                    guarded!(["lock cmpxchg [{word}], {new}"], word = in(reg) word, new = in(reg) new, inout("rax") expected => before,)
                }
            }
        }
        .map(|()| before)
    }
}

/// The portable version, in which a fault is fatal. Sanitized builds use it too, so that the
/// sanitizer sees each access.
#[cfg(not(all(target_arch = "x86_64", not(any(miri, fuzzing, sanitized)))))]
mod arch {
    use super::{Atomic, Fault, libc};
    use std::sync::atomic::Ordering::{Release, SeqCst};
    use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

    /// Always false: this build recovers from no fault.
    pub fn recover(_context: &mut libc::mcontext_t) -> bool {
        false
    }

    /// # Safety
    /// Both must be valid for `width` bytes, and `to` aligned to it.
    #[inline]
    pub unsafe fn move_one(to: *mut u8, from: *const u8, width: usize) -> Result<(), Fault> {
        macro_rules! through {
            ($atomic:ty, $integer:ty) => {
                <$atomic>::from_ptr(to.cast()).store(
                    <$integer>::from_ne_bytes(from.cast::<[u8; _]>().read_volatile()),
                    Release,
                )
            };
        }
        // SAFETY: as the caller promises. Byte arrays need no alignment.
        unsafe {
            match width {
                8 => through!(AtomicU64, u64),
                4 => through!(AtomicU32, u32),
                2 => through!(AtomicU16, u16),
                _ => through!(AtomicU8, u8),
            }
        }
        Ok(())
    }

    /// # Safety
    /// Both must be valid for `len` bytes.
    #[inline]
    pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
        // An opaque call stops the compiler from assuming that no other thread races with the copy.
        let copy = std::hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
        // SAFETY: as the caller promises.
        unsafe { copy(to.cast(), from.cast(), len) };
        Ok(())
    }

    /// # Safety
    /// The word must be aligned and valid.
    #[inline]
    pub unsafe fn atomic(word: *mut u64, operation: Atomic) -> Result<u64, Fault> {
        // SAFETY: as the caller promises.
        let word = unsafe { AtomicU64::from_ptr(word) };
        Ok(match operation {
            Atomic::Add(addend) => word.fetch_add(addend, SeqCst),
            Atomic::Swap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        })
    }
}
