//! Refuses system calls, as sandboxes do.

use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Calls that sandboxes refuse, whether we use them or not, but for `rseq`: once a program has
/// started, glibc aborts it if that is refused to a new thread.
pub const SHORTCUTS: &[i64] = &[
    libc::SYS_membarrier,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_open,
    libc::SYS_pidfd_getfd,
    libc::SYS_pidfd_send_signal,
    libc::SYS_ptrace,
    libc::SYS_sched_setaffinity,
];

/// Makes these calls fail for good, in this thread and in all that it starts.
pub fn refuse(calls: &[i64], errno: i32) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (refusal, machine) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
