//! valgrind client requests. Each is a few instructions that do nothing outside valgrind.

const RUNNING_ON_VALGRIND: usize = 0x1001;
const DISCARD_TRANSLATIONS: usize = 0x1002;
const CHANGE_ERR_DISABLEMENT: usize = 0x1801;
const MAKE_MEM_DEFINED: usize = 0x4d43_0002;

/// Returns valgrind's result, or zero outside valgrind.
#[inline]
fn request(code: usize, first: usize, second: usize) -> usize {
    let (words, mut answer) = ([code, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to a multiple of 64 bits, and the last instruction is a no-op.
    unsafe {
        cfg_select! {
            all(target_arch = "x86_64", not(miri)) => std::arch::asm!(
                "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
                in("rax") &words, inout("rdx") answer, options(nostack)
            ),
            all(target_arch = "aarch64", not(miri)) => std::arch::asm!(
                "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
                "orr x10, x10, x10",
                in("x4") &words, inout("x3") answer, options(nostack)
            ),
            _ => _ = (words, &mut answer),
        }
    }
    answer
}

/// Whether the process runs under valgrind.
#[inline]
pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// Whether the process runs under memcheck, the one tool that answers this request. A profiler must
/// see the code that runs without valgrind.
#[inline]
pub fn is_memcheck() -> bool {
    request(MAKE_MEM_DEFINED, 0, 0) != 0
}

/// Tells valgrind that some code has been patched, so that it translates it again.
pub fn discard_translations(start: usize, len: usize) {
    request(DISCARD_TRANSLATIONS, start, len);
}

/// Suppresses error reports during a system call that valgrind wrongly thinks reads memory.
pub fn unreported<R>(call: impl FnOnce() -> R) -> R {
    request(CHANGE_ERR_DISABLEMENT, 1, 0);
    let result = call();
    request(CHANGE_ERR_DISABLEMENT, -1_isize as usize, 0);
    result
}

/// Tells memcheck that some bytes are initialised.
#[inline]
pub(crate) fn mark_defined(start: usize, len: usize) {
    request(MAKE_MEM_DEFINED, start, len);
}

/// The start of this thread's dynamic thread vector (DTV). glibc points one entry further in, so
/// the leak check reports a running thread's DTV as "possibly lost" unless something holds this
/// address.
pub(super) fn thread_vector() -> usize {
    const ENTRY_BYTES: usize = 16;
    let mut vector = ENTRY_BYTES;
    // SAFETY: each ABI's thread control block has that pointer there.
    unsafe {
        cfg_select! {
            all(target_arch = "x86_64", not(miri)) => {
                std::arch::asm!("mov {}, fs:8", inout(reg) vector, options(nostack, readonly))
            }
            all(target_arch = "aarch64", not(miri)) => std::arch::asm!(
                "mrs {0}, tpidr_el0", "ldr {0}, [{0}]", inout(reg) vector, options(nostack, readonly)
            ),
            _ => _ = &mut vector,
        }
    }
    vector.wrapping_sub(ENTRY_BYTES)
}
