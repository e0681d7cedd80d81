//! Starting the device's own threads.

use bnxt_re_backend::{OsContext, Result};
use bnxt_re_os::{Thread, schedule_independently};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use std::ffi::CStr;
use std::hint::black_box;
use std::sync::{Arc, Barrier};

/// Keeps all signals but its own faults from this thread, and gives the mask that it had.
pub fn block_signals() -> nix::Result<SigSet> {
    let mut blocked = SigSet::all();
    [Signal::SIGSEGV, Signal::SIGBUS].into_iter().for_each(|fault| blocked.remove(fault));
    blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)
}

/// Starts a thread that takes none of the program's signals, but for its own faults, and none of
/// the calling thread's pinning or real-time priority.
pub fn spawn(name: &'static CStr, run: impl FnOnce() + Send + 'static) -> Result<Thread> {
    // A new thread inherits the mask.
    let before = block_signals().in_order_to("block signals")?;
    let started = Arc::new(Barrier::new(2));
    let has_started = started.clone();
    let thread = Thread::spawn(move || {
        let _ = nix::sys::prctl::set_name(name);
        schedule_independently();
        // A thread's first allocation maps and unmaps memory. libfabric and UCX rewrite the code
        // of those calls once they have opened a device, so it must be over by then.
        drop(black_box(Box::new(0_u8)));
        started.wait();
        run();
    });
    let _ = before.thread_set_mask();
    let action = "start the device's thread, as when `ulimit -u` or a cgroup allows no more";
    thread.inspect(|_| _ = has_started.wait()).in_order_to(action)
}
