//! `fork` children, for a test that has a process to itself.
#![allow(unsafe_code)]

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `child` in a fork of this process, with the fork's copy of `state`.
pub fn forked<T>(state: T, child: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the other threads are the device's, the harness's, which is waiting, and pollers.
    // None holds a lock that the child waits for, and the allocator handles forks itself.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => (child, state),
        ForkResult::Child => {
            let failed = catch_unwind(AssertUnwindSafe(|| child(state))).is_err();
            // SAFETY: it takes no pointers.
            unsafe { nix::libc::_exit(failed.into()) }
        }
    }
}

pub fn succeeds(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}
