//! Hooks on the functions after which a process could no longer reach its fabric by itself.

use super::contained;
use crate::blocking::as_system_call;
use nix::libc::{c_char, c_int, uid_t};

fn keep_fabric() {
    contained(|| as_system_call(crate::broker::prepare));
}

/// Takes the user whose rights to files the process is about to have. -1 stands for no change.
fn before_becoming(user: uid_t) {
    if !matches!(user, 0 | uid_t::MAX) {
        keep_fabric();
    }
}

hooks! { real;
    [setuid seteuid](user: uid_t) -> c_int {
        before_becoming(user);
        real(user)
    }
    [setreuid](user: uid_t, effective: uid_t) -> c_int {
        before_becoming(effective);
        real(user, effective)
    }
    [setresuid](user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        before_becoming(effective);
        real(user, effective, saved)
    }
    [chroot](path: *const c_char) -> c_int {
        keep_fabric();
        real(path)
    }
}
