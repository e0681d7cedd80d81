//! Resets the CPU affinity and scheduling policy that a new thread inherits.
//!
//! A real NIC makes progress whatever the host's threads do. A progress thread that inherited its
//! creator's single core and real-time policy would never run while the creator spins.

use nix::libc::{self, SCHED_FIFO, SCHED_OTHER, SCHED_RR};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::OnceLock;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The affinity that the process was started with, as by `taskset` or `mpirun`.
static STARTING_CORES: OnceLock<CpuSet> = OnceLock::new();

// SAFETY: the section holds pointers to functions, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static AT_LOAD: extern "C" fn() = note_starting_cores;

extern "C" fn note_starting_cores() {
    if let Ok(cores) = sched_getaffinity(Pid::this()) {
        let _ = STARTING_CORES.set(cores);
    }
}

/// Lets this thread run on every core that the process started with, and drops a real-time policy.
/// Changes that a sandbox refuses are skipped.
pub fn schedule_independently() {
    if let (Some(starting), Ok(inherited)) = (STARTING_CORES.get(), sched_getaffinity(THIS_THREAD))
    {
        let mut cores = inherited;
        for core in (0..CpuSet::count()).filter(|&core| starting.is_set(core) == Ok(true)) {
            let _ = cores.set(core);
        }
        if cores != inherited {
            let _ = sched_setaffinity(THIS_THREAD, &cores);
        }
    }
    // SAFETY: the one pointer is to a whole structure, in which zero is the ordinary priority.
    unsafe {
        if matches!(libc::sched_getscheduler(0), SCHED_FIFO | SCHED_RR) {
            libc::sched_setscheduler(0, SCHED_OTHER, &std::mem::zeroed());
        }
    }
}
