//! Turns a store that has faulted into a call, on x86-64.
//!
//! The call is made after the signal handler has returned. A handler may run on a small stack with
//! fault signals blocked, and the emulator needs a large stack and must survive faults on
//! registered memory.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::libc::{self, mcontext_t};
use std::cell::Cell;

/// The function to call in place of a store, and where to resume.
#[derive(Clone, Copy)]
struct Diversion {
    call: fn(usize, u64),
    argument: usize,
    word: u64,
    resume_at: usize,
}

thread_local! {
    static PENDING: Cell<Option<Diversion>> = const { Cell::new(None) };
}

/// Where a signal context keeps each register, in the order of their encodings.
const REGISTERS: [libc::c_int; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

pub fn can_divert() -> bool {
    is_x86_feature_detected!("xsave")
}

/// Decodes a 64-bit `mov` to memory, and returns its source register and its length. Reads no byte
/// beyond the instruction.
fn decode(byte: impl Fn(usize) -> u8) -> Option<(usize, usize)> {
    const WIDE_PREFIX: u8 = 0x48;
    const MOV_TO_MEMORY: u8 = 0x89;
    if byte(0) & !7 != WIDE_PREFIX || byte(1) != MOV_TO_MEMORY {
        return None;
    }
    let (mode, source, base) = (byte(2) >> 6, byte(2) >> 3 & 7, byte(2) & 7);
    let is_indexed = base == 4;
    let displacement = match (mode, if is_indexed { byte(3) & 7 } else { base }) {
        (1, _) => 1,
        (2, _) | (0, 5) => 4,
        _ => 0,
    };
    Some((usize::from((byte(0) & 4) << 1 | source), 3 + usize::from(is_indexed) + displacement))
}

/// If the thread has faulted on a store of a word, makes it run `call(argument, word)` instead.
pub fn divert(context: &mut mcontext_t, call: fn(usize, u64), argument: usize) -> bool {
    let registers = &mut context.gregs;
    let at = registers[libc::REG_RIP as usize] as usize;
    // SAFETY: the processor has just fetched this instruction.
    let byte = |offset| unsafe { *((at + offset) as *const u8) };
    let Some((source, length)) = decode(byte) else { return false };
    let word = registers[REGISTERS[source] as usize] as u64;
    PENDING.set(Some(Diversion { call, argument, word, resume_at: at + length }));
    registers[libc::REG_RIP as usize] = trampoline as *const () as libc::greg_t;
    true
}

extern "C" fn make_pending_call() -> usize {
    let diversion = PENDING.take().expect("only `divert` leads here");
    let errno = Errno::last_raw();
    (diversion.call)(diversion.argument, diversion.word);
    Errno::set_raw(errno);
    diversion.resume_at
}

/// Makes the pending call, and leaves the registers, the flags and the red zone as they were.
// SAFETY: the code saves all that a C function may change, and aligns the stack for the call.
#[unsafe(naked)]
unsafe extern "C" fn trampoline() {
    std::arch::naked_asm!(
        "lea rsp, [rsp - {red_zone} - 8]",
        "pushfq",
        "push rbp",
        "mov rbp, rsp",
        ".irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "push \\register",
        ".endr",
        "sub rsp, {vector_bytes}",
        "and rsp, -64",
        // `xrstor` wants a clean header, and `xsave` writes only part of it.
        ".irp offset, 0, 8, 16, 24, 32, 40, 48, 56",
        "mov qword ptr [rsp + 512 + \\offset], 0",
        ".endr",
        "mov eax, {vectors}",
        "xor edx, edx",
        "xsave64 [rsp]",
        "call {call}",
        "mov [rbp + 16], rax",
        "mov eax, {vectors}",
        "xor edx, edx",
        "xrstor64 [rsp]",
        "lea rsp, [rbp - 9 * 8]",
        ".irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax, rbp",
        "pop \\register",
        ".endr",
        "popfq",
        "ret {red_zone}",
        red_zone = const 128,
        // The x87, SSE, AVX and AVX-512 state.
        vectors = const 0xe7,
        vector_bytes = const 2688,
        call = sym make_pending_call,
    )
}
