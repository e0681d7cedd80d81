//! Checks of resource limits that would otherwise kill the process instead of failing a call.

use memmap2::MmapOptions;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::fs::File;
use std::io::{self, Read};

/// Address space kept free for the heap, because Rust aborts when an allocation fails.
const MARGIN: usize = 1 << 20;

/// The soft limit on a resource, or `None` if it is unlimited.
pub fn cap(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

/// The value of `vm.max_map_count`, if the process has (nearly) reached it.
pub fn exhausted_map_count() -> Option<usize> {
    /// The failed call may have released a few mappings.
    const SLACK: usize = 8;
    let mut bytes = [0; 4096];
    let length = File::open("/proc/sys/vm/max_map_count").ok()?.read(&mut bytes).ok()?;
    let most = str::from_utf8(&bytes[..length]).ok()?.trim().parse().ok()?;
    let (mut maps, mut count) = (File::open("/proc/thread-self/maps").ok()?, 0);
    while let Ok(length @ 1..) = maps.read(&mut bytes) {
        count += bytes[..length].iter().filter(|&&byte| byte == b'\n').count();
    }
    (count + SLACK >= most).then_some(most)
}

/// Under `RLIMIT_AS` or `RLIMIT_DATA`, fails unless `bytes` and a margin can still be mapped.
pub fn check_address_space(bytes: impl FnOnce() -> usize) -> io::Result<()> {
    match cap(Resource::RLIMIT_AS).or_else(|| cap(Resource::RLIMIT_DATA)) {
        None => Ok(()),
        Some(_) => MmapOptions::new().len(bytes() + MARGIN).map_anon().map(drop),
    }
}

/// Fails if a file of this size would raise `SIGXFSZ`.
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    match cap(Resource::RLIMIT_FSIZE) {
        Some(most) if bytes > most => Err(nix::Error::EFBIG.into()),
        _ => Ok(()),
    }
}
