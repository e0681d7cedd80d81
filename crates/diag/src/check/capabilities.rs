//! Limits that Linux lifts only for a process with a capability: `RLIMIT_MEMLOCK`, controlled
//! Q_Keys and privileged ports. The device enforces none, so the checker warns where Linux refuses.

use super::report::Findings;
use super::{Checker, Mistake, Severity};
use bnxt_re_backend::{CqId, Identity, PdId, QpNum, QpSpec, ReceiveSource};
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::hooks::{Object, QpView};
use bnxt_re_hw::Cqe;
use bnxt_re_os::{cap, lock, page_size, uncancelled};
use nix::sys::resource::Resource;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// The bit that marks a controlled Q_Key.
const CONTROLLED_QKEY: u32 = 1 << 31;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// Findings are merged by object, so every process-wide finding names this placeholder.
const WHOLE_PROCESS: Object = Object::Pd(PdId(u32::MAX));

/// A Linux capability, numbered as in `linux/capability.h`.
#[derive(Clone, Copy)]
pub enum Capability {
    /// `CAP_NET_BIND_SERVICE`.
    NetBindService = 10,
    /// `CAP_NET_ADMIN`.
    NetAdmin = 12,
    /// `CAP_NET_RAW`.
    NetRaw = 13,
    /// `CAP_IPC_LOCK`.
    IpcLock = 14,
}

impl Capability {
    /// Like the kernel's `capable()`: a capability held only in a user namespace does not count.
    pub fn is_held(self) -> bool {
        let read = |path| uncancelled(|| std::fs::read_to_string(path)).unwrap_or_default();
        let status = read("/proc/thread-self/status");
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        // A kernel without user namespaces has no `uid_map`.
        let map = read("/proc/self/uid_map");
        let is_initial = map.is_empty() || map.split_whitespace().eq(["0", "0", "4294967295"]);
        is_initial && effective.is_some_and(|set| set >> self as u32 & 1 != 0)
    }
}

/// Warns, once per process, of an rdma_cm port that Linux would refuse to bind.
pub fn check_port(port: u16, outputs: &Outputs) {
    static WARNED_PROCESS: AtomicU32 = AtomicU32::new(0);
    if (1..FIRST_UNPRIVILEGED_PORT).contains(&port)
        && !Capability::NetBindService.is_held()
        && WARNED_PROCESS.swap(std::process::id(), Relaxed) != std::process::id()
    {
        let key = (Severity::Warning, Mistake::PrivilegedPort, WHOLE_PROCESS);
        Findings::new(Identity::here(0), outputs).add_with_backtrace(key, || {
            format!(
                "rdma_cm port {port} is a privileged port, below {FIRST_UNPRIVILEGED_PORT}; \
                 without CAP_NET_BIND_SERVICE, Linux refuses it with EACCES"
            )
        });
    }
}

/// Adds to the process's count of pinned pages, over all devices, and returns the new count.
fn account_pinned(change: i64) -> u64 {
    const PAGE_BITS: u32 = 42;
    /// The PID is kept above the count, so that a `fork` child starts from zero.
    static PINNED: AtomicU64 = AtomicU64::new(0);
    let process = u64::from(std::process::id()) << PAGE_BITS;
    let changed = |word: u64| {
        let pages = Some(word ^ process).filter(|pages| pages >> PAGE_BITS == 0).unwrap_or(0);
        pages.saturating_add_signed(change).min((1 << PAGE_BITS) - 1)
    };
    changed(PINNED.update(Relaxed, Relaxed, |word| process | changed(word)))
}

impl Checker {
    /// Sets an object's pinned memory. Each of `lengths` is in bytes from the start of a page.
    pub(super) fn pin(&self, object: Object, lengths: &[usize]) {
        let pages = lengths.iter().map(|bytes| bytes.div_ceil(page_size()) as u64).sum();
        let before = lock(&self.pinned_pages).insert(object, pages).unwrap_or(0);
        let pinned = account_pinned(pages as i64 - before as i64) * page_size() as u64;
        if let Some(limit) = cap(Resource::RLIMIT_MEMLOCK).filter(|&limit| pinned > limit)
            && !Capability::IpcLock.is_held()
        {
            let key = (Severity::Warning, Mistake::MemlockLimit, WHOLE_PROCESS);
            self.state().context.findings.add_with_backtrace(key, || {
                format!(
                    "{object} brings the pinned memory to {} KiB, and RLIMIT_MEMLOCK is {} KiB; \
                     without CAP_IPC_LOCK, Linux refuses it with {}, so raise `ulimit -l`",
                    pinned >> 10,
                    limit >> 10,
                    if limit == 0 { "EPERM" } else { "ENOMEM" }
                )
            });
        }
    }

    pub(super) fn pin_cq(&self, cq: CqId, entries: u32) {
        self.pin(Object::Cq(cq), &[8 * Cqe::WORDS * entries as usize]);
    }

    pub(super) fn pin_qp(&self, qp: QpNum, spec: &QpSpec) {
        let receive_words = match &spec.receives {
            ReceiveSource::Own(ring) => ring.geometry.words(),
            ReceiveSource::Shared(_) => 0,
        };
        self.pin(Object::Qp(qp), &[8 * spec.send_geometry.words(), 8 * receive_words]);
    }

    pub(super) fn unpin(&self, object: Object) {
        if let Some(pages) = lock(&self.pinned_pages).remove(&object) {
            account_pinned(-(pages as i64));
        }
    }

    pub(super) fn check_qkey(&self, &QpView { number, attributes, .. }: &QpView<'_>) {
        if let Some(qkey) = attributes.qkey.filter(|qkey| qkey & CONTROLLED_QKEY != 0)
            && !Capability::NetRaw.is_held()
        {
            let key = (Severity::Warning, Mistake::ControlledQKey, Object::Qp(number));
            self.state().context.findings.add_with_backtrace(key, || {
                format!(
                    "QP {number} has {qkey:#x}, a controlled Q_Key; without CAP_NET_RAW, Linux \
                     refuses it with EPERM, so clear its top bit"
                )
            });
        }
    }
}

impl Drop for Checker {
    fn drop(&mut self) {
        if !self.fork_generation.is_inherited() {
            account_pinned(-(lock(&self.pinned_pages).values().sum::<u64>() as i64));
        }
    }
}
