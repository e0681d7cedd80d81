//! Starting the device's own threads.

use bnxt_re_backend::{OsContext, Result};
use bnxt_re_os::Thread;
pub use bnxt_re_os::block_signals;
use std::ffi::CStr;

/// [`Thread::spawn_service`], with an error that names the likely limit.
pub fn spawn(name: &'static CStr, run: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let action = "start the device's thread, as when `ulimit -u` or a cgroup allows no more";
    Thread::spawn_service(name, run).in_order_to(action)
}
