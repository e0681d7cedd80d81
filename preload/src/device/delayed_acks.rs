//! Sends the ACKs that are waiting for a reply, before the process ends or calls `exec`.
#![allow(unsafe_code)]

use crate::descriptors::internal::owns_descriptors;
use crate::runtime::errno::keeping_errno;
use crate::runtime::per_process::PerProcess;
use crate::runtime::system_call::as_system_call;
use bnxt_re_emulator::Nic;
use bnxt_re_os::{lock, lock_at_exit};
use std::sync::{Arc, Mutex, OnceLock, Weak};

static NICS: PerProcess<Mutex<Vec<Weak<Nic>>>> = PerProcess::empty();

/// Whether every way out of the process now calls [`send_all`].
pub fn enable() -> bool {
    static IS_ENABLED: OnceLock<bool> = OnceLock::new();
    // At `exit` the ACKs must go before the connection manager's DREQs.
    // SAFETY: the library is never unloaded, so the handler stays valid.
    *IS_ENABLED.get_or_init(|| redirect_libc() && unsafe { nix::libc::atexit(send_all) } == 0)
}

/// Adds a NIC that delays ACKs.
pub fn watch(nic: &Arc<Nic>) {
    let mut nics = lock(NICS.set(Mutex::default()));
    nics.retain(|nic| nic.strong_count() != 0);
    nics.push(Arc::downgrade(nic));
}

/// It may be called from a signal handler, or in a `vfork` child.
pub extern "C" fn send_all() {
    if let Some(nics) = NICS.own().filter(|_| owns_descriptors()) {
        keeping_errno(|| {
            as_system_call(|| {
                let nics = lock_at_exit(nics);
                let open = nics.iter().flat_map(|nics| nics.iter()).filter_map(Weak::upgrade);
                open.for_each(|nic| nic.send_delayed_acks());
            });
        });
    }
}

/// glibc's `exit`, `quick_exit`, `execl` and the rest reach these two by internal names.
#[cfg(target_arch = "x86_64")]
fn redirect_libc() -> bool {
    use crate::runtime::errno::ssize;
    use bnxt_re_os::raw_syscall;
    use nix::libc::{SYS_execve, SYS_exit_group, c_int};

    unsafe extern "C" fn exit(status: c_int) -> ! {
        send_all();
        loop {
            // SAFETY: the program has asked for this.
            _ = unsafe { raw_syscall(SYS_exit_group, [status as usize]) };
        }
    }
    unsafe extern "C" fn execve(path: usize, arguments: usize, environment: usize) -> isize {
        send_all();
        // SAFETY: these are the program's own arguments.
        ssize(unsafe { raw_syscall(SYS_execve, [path, arguments, environment]) })
    }
    // SAFETY: each makes the same system call, and reports its result in the same way.
    let patched = unsafe {
        crate::elf::redirect::redirect_all(&[(c"_exit", exit as _), (c"execve", execve as _)])
    };
    patched.unwrap_or(false)
}

#[cfg(not(target_arch = "x86_64"))]
fn redirect_libc() -> bool {
    false
}
