//! A store or an atomic that happens only while a guard word holds its value.
//!
//! The test of the guard and the access form a restartable sequence (`rseq(2)`). The kernel aborts
//! it if the thread is preempted, signalled or stopped between the two. So after the guard changes,
//! a descheduled thread has either made its access or never will, and the result says which.

use super::{guarded::Atomic, span::Span};
use crate::sync::AtomicU64;

/// Proof that the C library registers its threads for restartable sequences.
#[derive(Clone, Copy, Debug)]
pub struct Rseq {
    /// The offset of `struct rseq` from the thread pointer.
    offset: isize,
}

/// A word, and the value that it must hold.
#[derive(Clone, Copy, Debug)]
pub struct Guard<'a> {
    /// The word that is tested.
    pub word: &'a AtomicU64,
    /// The value under which the access may happen.
    pub value: u64,
}

#[derive(Clone, Copy)]
enum Operation {
    Store { value: u64, width: usize },
    Atomic(Atomic),
}

impl Rseq {
    /// Returns `None` without x86-64 and glibc 2.35, or if the kernel or a sandbox refused `rseq`.
    pub fn get() -> Option<Self> {
        arch::offset().map(|offset| Self { offset })
    }

    /// Stores the first bytes of `value` in a span of 1, 2, 4 or 8 bytes, after all earlier stores.
    /// Returns `None` if nothing was stored. A page fault is fatal, so use it on our own mappings.
    #[inline]
    pub fn store(self, guard: Guard<'_>, to: Span<'_>, value: [u8; 8]) -> Option<()> {
        let (value, width) = (u64::from_ne_bytes(value), to.len());
        matches!(width, 1 | 2 | 4 | 8).then_some(())?;
        // SAFETY: the span is valid for `width` bytes.
        unsafe { arch::run(self.offset, guard, to.address(), Operation::Store { value, width }) }
            .map(drop)
    }

    /// Applies an atomic to a span that is one aligned word, and returns the old value, or `None`
    /// if it was not applied. A page fault is fatal, so use it on our own mappings.
    #[inline(always)]
    pub fn apply(self, guard: Guard<'_>, to: Span<'_>, atomic: Atomic) -> Option<u64> {
        to.word()?;
        // SAFETY: the span is a valid, aligned word.
        unsafe { arch::run(self.offset, guard, to.address(), Operation::Atomic(atomic)) }
    }
}

#[cfg(all(target_arch = "x86_64", not(any(miri, loom))))]
mod arch {
    use super::{Atomic, Guard, Operation};
    use std::arch::asm;

    /// The four bytes that glibc registers as preceding every abort handler.
    const SIGNATURE: u32 = 0x5305_3053;
    /// Offsets in `struct rseq`. The CPU is negative in a thread that is not registered.
    const CPU_ID: usize = 4;
    const RSEQ_CS: usize = 8;

    pub fn offset() -> Option<isize> {
        let (offset, size): (*const isize, *const u32);
        // SAFETY: this reads two entries of the GOT. A weak symbol's is null if libc lacks it,
        // and otherwise points to a constant of that type.
        unsafe {
            asm!(
                ".weak __rseq_offset", "mov {}, qword ptr [rip + __rseq_offset@GOTPCREL]",
                ".weak __rseq_size", "mov {}, qword ptr [rip + __rseq_size@GOTPCREL]",
                out(reg) offset, out(reg) size, options(nostack, readonly, preserves_flags),
            );
            offset.as_ref().zip(size.as_ref()).filter(|(_, size)| **size != 0).map(|(at, _)| *at)
        }
    }

    /// # Safety
    /// `area` must come from [`offset`], and `to` be valid for the operation.
    #[inline(always)]
    pub unsafe fn run(area: isize, guard: Guard<'_>, to: usize, op: Operation) -> Option<u64> {
        let (done, mut before): (usize, u64);
        macro_rules! committed_by {
            ($instruction:literal, $($operand:tt)*) => {
                asm!(
                    // `struct rseq_cs`: version, flags, start, length and abort handler.
                    ".pushsection .data.rel.ro.rseq_cs, \"aw\"", ".balign 32",
                    "2:", ".long 0, 0", ".quad 3f, 4f - 3f, 5f", ".popsection",
                    "lea {done}, [rip + 2b]",
                    "mov qword ptr fs:[{area} + {RSEQ_CS}], {done}",
                    "3:", "cmp dword ptr fs:[{area} + {CPU_ID}], 0", "js 5f",
                    "cmp qword ptr [{word}], {held}", "jne 5f",
                    $instruction,
                    "4:", "jmp 6f",
                    ".long {SIGNATURE}",
                    "5:", "xor {done:e}, {done:e}",
                    // The kernel must not follow the pointer after this code has been unloaded.
                    "6:", "mov qword ptr fs:[{area} + {RSEQ_CS}], 0",
                    done = out(reg) done, area = in(reg) area, to = in(reg) to,
                    word = in(reg) guard.word, held = in(reg) guard.value,
                    RSEQ_CS = const RSEQ_CS, CPU_ID = const CPU_ID, SIGNATURE = const SIGNATURE,
                    $($operand)* options(nostack),
                )
            };
        }
        before = 0;
        // SAFETY: as the caller promises. Stores are seen in order on this architecture.
        unsafe {
            match op {
                Operation::Store { value, width: 8 } => {
                    committed_by!("mov [{to}], {value}", value = in(reg) value,)
                }
                Operation::Store { value, width: 4 } => {
                    committed_by!("mov [{to}], {value:e}", value = in(reg) value,)
                }
                Operation::Store { value, width: 2 } => {
                    committed_by!("mov [{to}], {value:x}", value = in(reg) value,)
                }
                Operation::Store { value, .. } => {
                    committed_by!("mov [{to}], {value:l}", value = in(reg) value,)
                }
                Operation::Atomic(Atomic::Add(addend)) => {
                    committed_by!("lock xadd [{to}], {value}", value = inout(reg) addend => before,)
                }
                Operation::Atomic(Atomic::Swap { expected, new }) => committed_by!(
                    "lock cmpxchg [{to}], {new}", new = in(reg) new, inout("rax") expected => before,
                ),
            }
        }
        (done != 0).then_some(before)
    }
}

#[cfg(not(all(target_arch = "x86_64", not(any(miri, loom)))))]
mod arch {
    use super::{Guard, Operation};

    pub fn offset() -> Option<isize> {
        None
    }

    /// # Safety
    /// It touches nothing.
    pub unsafe fn run(_: isize, _: Guard<'_>, _: usize, op: Operation) -> Option<u64> {
        match op {
            Operation::Store { value: _value, width: _width } => None,
            Operation::Atomic(_atomic) => None,
        }
    }
}

#[cfg(all(test, target_arch = "x86_64", not(any(miri, loom))))]
mod tests {
    use super::*;

    /// Any call may be aborted by a preemption.
    fn persist<T>(mut call: impl FnMut() -> Option<T>) -> Option<T> {
        (0..100).find_map(|_| call())
    }

    #[test]
    fn an_access_happens_only_under_the_guards_value() {
        let (rseq, word, mut memory) = (Rseq::get().unwrap(), AtomicU64::new(7), [0_u64; 2]);
        let whole = Span::from(zerocopy::IntoBytes::as_mut_bytes(&mut memory));
        let ([open, shut], (first, second)) =
            ([7, 8].map(|value| Guard { word: &word, value }), whole.split(8));
        assert_eq!(persist(|| rseq.store(shut, first, [9; 8])), None);
        assert_eq!(persist(|| rseq.apply(shut, first, Atomic::Add(9))), None);
        assert_eq!(persist(|| rseq.apply(open, first, Atomic::Add(5))), Some(0));
        let swap = Atomic::Swap { expected: 5, new: 6 };
        assert_eq!(persist(|| rseq.apply(open, first, swap)), Some(5));
        assert_eq!(persist(|| rseq.apply(open, first, swap)), Some(6));
        for width in [8, 4, 2, 1] {
            persist(|| rseq.store(open, second.split(width).0, [width as u8; 8])).unwrap();
        }
        assert_eq!(memory, [6, u64::from_ne_bytes([1, 2, 4, 4, 8, 8, 8, 8])]);
    }
}
