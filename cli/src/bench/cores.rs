//! CPU affinity for the two processes.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Two CPUs that this thread may use, on different physical cores if it has the choice.
pub fn choose_two() -> Option<[usize; 2]> {
    let allowed = sched_getaffinity(THIS_THREAD).ok()?;
    let cpus: Vec<_> =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    let core = |cpu| {
        std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    };
    let (&first, rest) = cpus.split_first()?;
    let second = rest.iter().find(|&&cpu| core(cpu) != core(first)).or(rest.first())?;
    Some([first, *second])
}

/// Keeps the calling thread, and any that it starts, on one CPU until this is dropped.
pub struct Pinned(CpuSet);

impl Pinned {
    pub fn to(cpu: usize) -> nix::Result<Self> {
        let (before, mut only) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
        only.set(cpu)?;
        sched_setaffinity(THIS_THREAD, &only)?;
        Ok(Self(before))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // This fails only if all of those CPUs have gone offline.
        let _ = sched_setaffinity(THIS_THREAD, &self.0);
    }
}
