//! Starting the device's own threads.

use crate::control::{OsContext, Result};
use crate::memory::{check_room_for_thread, uncancelled};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use std::hint::black_box;
use std::sync::mpsc;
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
    let (started, has_started) = mpsc::sync_channel(1);
    let thread = Builder::new().name(name.into()).spawn(move || {
        // A thread's first allocation maps and unmaps memory. libfabric and UCX rewrite the code
        // of those calls once they have opened a device, so it must be over by then.
        drop(black_box(Box::new(0_u8)));
        let _ = started.send(());
        run();
    });
    let _ = before.thread_set_mask();
    let _ = uncancelled(|| has_started.recv());
    thread.in_order_to("start the device's thread, as when `ulimit -u` or a cgroup allows no more")
}
