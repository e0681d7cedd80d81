//! Running our code on a program's thread, where Linux would run the kernel's.

use super::stack::with_ample_stack;
use super::{tsan, uncancelled};

/// Runs `act` as a system call runs: to its end though the thread be cancelled, whatever is left
/// of the thread's stack, and unseen by ThreadSanitizer.
#[inline]
pub fn as_system_call<R>(act: impl FnOnce() -> R) -> R {
    uncancelled(|| tsan::ignored(|| with_ample_stack(act)))
}
