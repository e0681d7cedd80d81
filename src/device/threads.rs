//! Starting the device's own threads.

use crate::control::{OsContext, Result};
use crate::memory::check_room_for_thread;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use std::thread::{Builder, JoinHandle};

/// Keeps all signals but its own faults from this thread, and gives the mask that it had.
pub fn block_signals() -> nix::Result<SigSet> {
    let mut blocked = SigSet::all();
    [Signal::SIGSEGV, Signal::SIGBUS].into_iter().for_each(|fault| blocked.remove(fault));
    blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)
}

/// Starts a thread that takes none of the program's signals, but for its own faults.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    check_room_for_thread().in_order_to("start the device's thread")?;
    // A new thread inherits the mask.
    let before = block_signals().in_order_to("block signals")?;
    let thread = Builder::new().name(name.into()).spawn(run);
    let _ = before.thread_set_mask();
    thread.in_order_to("start the device's thread, as when `ulimit -u` or a cgroup allows no more")
}
