//! Hooks on the functions after which a process could no longer reach its fabric by itself.

use crate::descriptors::internal::disable_peer_memory;
use crate::runtime::errno::keeping_errno;
use crate::runtime::system_call::as_system_call;
use nix::libc::{c_char, c_int, uid_t};
use nix::unistd::geteuid;

fn keep_fabric() {
    keeping_errno(|| as_system_call(crate::broker::prepare));
}

/// Runs a call that gives the process this user's rights to files. -1 stands for no change.
fn becoming(user: uid_t, call: impl FnOnce() -> c_int) -> c_int {
    if matches!(user, 0 | uid_t::MAX) || !geteuid().is_root() {
        return call();
    }
    keep_fabric();
    let result = call();
    // Not before the call, or another thread could open an inlet in between.
    if result == 0
        && let Err(error) = keeping_errno(|| as_system_call(disable_peer_memory))
    {
        eprintln!("bnxt-re: this process has dropped root, but has a peer's memory open: {error}");
    }
    result
}

hooks! { real;
    [setuid seteuid](user: uid_t) -> c_int {
        becoming(user, || real(user))
    }
    [setreuid](user: uid_t, effective: uid_t) -> c_int {
        becoming(effective, || real(user, effective))
    }
    [setresuid](user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        becoming(effective, || real(user, effective, saved))
    }
    [chroot](path: *const c_char) -> c_int {
        keep_fabric();
        real(path)
    }
}
