//! Hooks on `setuid`, `chroot` and the like, after which only a broker can reach the fabric.

use crate::descriptors::internal::disable_peer_memory;
use crate::runtime::errno::keeping_errno;
use crate::runtime::system_call::as_system_call;
use nix::libc::{c_char, c_int, uid_t};
use nix::unistd::geteuid;

fn start_broker() {
    keeping_errno(|| as_system_call(crate::broker::prepare));
}

/// Runs a call that sets the effective user id. -1 means no change.
fn set_user(user: uid_t, call: impl FnOnce() -> c_int) -> c_int {
    if matches!(user, 0 | uid_t::MAX) || !geteuid().is_root() {
        return call();
    }
    start_broker();
    let result = call();
    // After the call, so that no other thread can open a peer's memory as root in between.
    if result == 0
        && let Err(error) = keeping_errno(|| as_system_call(disable_peer_memory))
    {
        eprintln!("bnxt-re: this process has dropped root, but has a peer's memory open: {error}");
    }
    result
}

hooks! { real;
    [setuid seteuid](user: uid_t) -> c_int {
        set_user(user, || real(user))
    }
    [setreuid](user: uid_t, effective: uid_t) -> c_int {
        set_user(effective, || real(user, effective))
    }
    [setresuid](user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        set_user(effective, || real(user, effective, saved))
    }
    [chroot](path: *const c_char) -> c_int {
        start_broker();
        real(path)
    }
}
