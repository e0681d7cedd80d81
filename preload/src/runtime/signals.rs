//! Handles SIGSEGV and SIGBUS first, whatever handlers the program installs.
//!
//! This library's handler stays installed with the program's mask and flags, and chains to the
//! program's handler for any other fault. The program's `sigaction` calls see only its own
//! handlers.
#![allow(unsafe_code)]

use nix::libc::{self, SIG_DFL, SIG_IGN, c_int, c_void, mcontext_t, sighandler_t, siginfo_t};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::sync::{Once, OnceLock};

/// Handles a fault, and returns whether it did.
pub type FaultFilter = fn(&siginfo_t, &mut mcontext_t) -> bool;

type Handler = extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// The handler and flags that the program has set for a signal.
pub struct ProgramAction {
    signal: c_int,
    handler: AtomicUsize,
    flags: AtomicI32,
}

pub const FAULTS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
static PROGRAM_ACTIONS: [ProgramAction; 2] =
    [ProgramAction::new(FAULTS[0]), ProgramAction::new(FAULTS[1])];
static INSTALLED: Once = Once::new();
static FAULT_FILTER: OnceLock<FaultFilter> = OnceLock::new();

unsafe extern "C" {
    /// glibc's other name for `sigaction`, which reaches the real one with no lookup.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

/// From now on, a fault on registered memory fails a request instead of the process.
pub fn guard_copies() {
    INSTALLED.call_once(|| {
        PROGRAM_ACTIONS.iter().for_each(|saved| saved.adopt(installed(saved.signal)))
    });
}

/// Passes each fault to `filter` before the program's handler. Only the first filter is kept.
pub fn set_fault_filter(filter: FaultFilter) {
    FAULT_FILTER.get_or_init(|| filter);
    guard_copies();
}

/// An action with an empty mask.
pub fn action(handler: sighandler_t, flags: c_int) -> libc::sigaction {
    // SAFETY: all zeros is the default action.
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { std::mem::zeroed() } }
}

/// The action that the kernel has for a signal.
pub fn installed(signal: c_int) -> libc::sigaction {
    let mut installed = action(SIG_DFL, 0);
    // SAFETY: the pointer is to a whole structure.
    unsafe { __sigaction(signal, std::ptr::null(), &raw mut installed) };
    installed
}

/// The program's action for a signal, if this library's handler is installed for that signal.
pub fn program_action(signal: c_int) -> Option<&'static ProgramAction> {
    PROGRAM_ACTIONS.iter().find(|saved| saved.signal == signal).filter(|_| INSTALLED.is_completed())
}

impl ProgramAction {
    const fn new(signal: c_int) -> Self {
        Self { signal, handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) }
    }

    /// Emulates `sigaction`: sets the action if there is a new one, and returns the previous one.
    pub fn exchange(&self, new: Option<libc::sigaction>) -> libc::sigaction {
        let (sa_sigaction, sa_flags) = (self.handler.load(Acquire), self.flags.load(Relaxed));
        let before = libc::sigaction { sa_sigaction, sa_flags, ..installed(self.signal) };
        new.inspect(|&new| self.adopt(new));
        before
    }

    fn adopt(&self, mut action: libc::sigaction) {
        self.flags.store(action.sa_flags, Relaxed);
        self.handler.store(action.sa_sigaction, Release);
        action.sa_sigaction = on_fault as *const () as sighandler_t;
        action.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
        // SAFETY: the pointer is to a whole structure, whose handler has the type that its flags
        // say.
        unsafe { __sigaction(self.signal, &raw const action, std::ptr::null_mut()) };
    }
}

/// The program's handler may throw, as under `-fnon-call-exceptions`.
extern "C-unwind" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: both pointers are valid for this call. Only the registers are borrowed, since libc's
    // `ucontext_t` is longer than the kernel's and would overlap the `siginfo_t`.
    let (details, registers) =
        unsafe { (&*info, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    let was_sent = details.si_code <= 0;
    let errno = nix::Error::last_raw();
    let claimed = |registers| FAULT_FILTER.get().is_some_and(|filter| filter(details, registers));
    if !was_sent && (bnxt_re_os::recover(registers) || claimed(registers)) {
        return nix::Error::set_raw(errno);
    }
    let saved = &PROGRAM_ACTIONS[usize::from(signal == libc::SIGBUS)];
    let (handler, flags) = (saved.handler.load(Acquire), saved.flags.load(Relaxed));
    if flags & libc::SA_RESETHAND != 0 {
        saved.handler.store(SIG_DFL, Release);
    }
    // SAFETY: the program installed this handler. Another thread may have changed the flags since,
    // so the handler always gets all three arguments, as it would from the kernel.
    unsafe {
        match handler {
            SIG_IGN if was_sent => {}
            // A fault recurs on return, now fatally. A signal from `kill` must be raised again.
            SIG_DFL | SIG_IGN => {
                __sigaction(signal, &action(SIG_DFL, 0), std::ptr::null_mut());
                if was_sent {
                    libc::raise(signal);
                }
            }
            _ => std::mem::transmute::<usize, Handler>(handler)(signal, info, context),
        }
    }
}
