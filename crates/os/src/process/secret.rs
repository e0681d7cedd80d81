//! Unpredictable numbers, for keys, PSNs and secrets.

use super::raw_syscall::raw_syscall;

/// A random number from the kernel's CSPRNG. It has no state for a `fork` child to share.
///
/// # Panics
/// If a sandbox refuses `getrandom(2)` and also hides `/dev/urandom`.
pub fn secret() -> u64 {
    let mut value = 0_u64;
    // The `getrandom` crate finds libc's function with `dlsym`, which can lead into another
    // preloaded library. So the crate is only the fallback for a refused system call.
    // SAFETY: the kernel writes at most the eight bytes of `value`.
    match unsafe { raw_syscall(nix::libc::SYS_getrandom, [&raw mut value as usize, 8]) } {
        Ok(8) => value,
        _ => getrandom::u64().expect("the kernel has a source of random numbers"),
    }
}
