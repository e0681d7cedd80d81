//! Runs our code on a program's thread in the places where Linux would run kernel code.

use super::{cancellation::uncancelled, stack::with_large_stack, tsan};

/// Runs `act` like a system call: with cancellation disabled, on a stack that is large enough, and
/// hidden from ThreadSanitizer.
#[inline]
pub fn as_system_call<R>(act: impl FnOnce() -> R) -> R {
    uncancelled(|| tsan::ignored(|| with_large_stack(act)))
}
