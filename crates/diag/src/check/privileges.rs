//! Limits that Linux lifts only for a process with a capability. The device enforces none of them,
//! so the checker warns where Linux would have refused this process.

use crate::check::Checker;
use crate::check::findings::{Findings, Mistake, Severity};
use crate::check::report::Outlet;
use crate::check::stack::Stack;
use bnxt_re_backend::{CqId, Identity, QpSpec, ReceiveSource, SrqId};
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::hooks::QpView;
use bnxt_re_emulator::hooks::Region;
use bnxt_re_emulator::hooks::{Hooks, Object};
use bnxt_re_hw::{Cqe, Depths, ReceiveGeometry};
use bnxt_re_os::sync::Mutex;
use bnxt_re_os::{ForkGeneration, QueueRegisters, cap, lock, page_size, uncancelled};
use nix::sys::resource::Resource;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// A Q_Key with this bit is a controlled one.
const CONTROLLED_QKEY: u32 = 1 << 31;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Numbered as in `linux/capability.h`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Capability {
    NetBindService = 10,
    NetAdmin = 12,
    NetRaw = 13,
    IpcLock = 14,
}

impl Capability {
    /// As the kernel's `capable`, for which a capability within a user namespace does not count.
    pub fn is_held(self) -> bool {
        let read = |path| uncancelled(|| std::fs::read_to_string(path)).unwrap_or_default();
        let status = read("/proc/thread-self/status");
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        // A kernel without user namespaces has no map.
        let map = read("/proc/self/uid_map");
        let is_initial = map.is_empty() || map.split_whitespace().eq(["0", "0", "4294967295"]);
        is_initial && effective.is_some_and(|set| set >> self as u32 & 1 != 0)
    }
}

fn warn(findings: &mut Findings, mistake: Mistake, about: Object, say: impl FnOnce() -> String) {
    findings.add(Severity::Warning, mistake, about, || (say(), Stack::capture().frames()));
}

/// Warns, once in a process, of an rdma_cm port that Linux would not have let it bind.
pub fn check_port(port: u16, outputs: &Outputs) {
    static WARNED_PROCESS: AtomicU32 = AtomicU32::new(0);
    if (1..FIRST_UNPRIVILEGED_PORT).contains(&port)
        && !Capability::NetBindService.is_held()
        && WARNED_PROCESS.swap(std::process::id(), Relaxed) != std::process::id()
    {
        let mut findings =
            Findings::new(Outlet::new(Identity::here(0), outputs.reports.as_deref()));
        warn(&mut findings, Mistake::PrivilegedPort, WHOLE_PROCESS, || {
            format!(
                "rdma_cm port {port} is a privileged port, below {FIRST_UNPRIVILEGED_PORT}; \
                 without CAP_NET_BIND_SERVICE, Linux refuses it with EACCES"
            )
        });
    }
}

/// Findings are folded by their object, so those about the whole process all name this one.
const WHOLE_PROCESS: Object = Object::Pd(bnxt_re_backend::PdId(u32::MAX));

/// Changes the count of pages that Linux would have pinned for this process, on all its devices,
/// and gives the new count.
fn count_pinned(change: i64) -> u64 {
    const PAGE_BITS: u32 = 42;
    /// The process id, then its pages, so that a `fork` child starts from none.
    static PINNED: AtomicU64 = AtomicU64::new(0);
    let process = u64::from(std::process::id()) << PAGE_BITS;
    let changed = |word: u64| {
        let pages = Some(word ^ process).filter(|pages| pages >> PAGE_BITS == 0).unwrap_or(0);
        pages.saturating_add_signed(change).min((1 << PAGE_BITS) - 1)
    };
    let before = PINNED.fetch_update(Relaxed, Relaxed, |word| Some(process | changed(word)));
    changed(before.unwrap_or_else(|word| word))
}

/// Watches a NIC for what would pass `RLIMIT_MEMLOCK`, and for controlled Q_Keys.
pub struct Privileges {
    checker: Arc<Checker>,
    /// The pages of each region and of each queue's rings. Regions that overlap all count.
    pages: Mutex<BTreeMap<Object, u64>>,
    fork_generation: ForkGeneration,
}

impl Privileges {
    pub fn new(checker: Arc<Checker>) -> Self {
        Self { checker, pages: Mutex::default(), fork_generation: ForkGeneration::current() }
    }

    /// `lengths` are in bytes, each from the start of a page.
    fn pin(&self, object: Object, lengths: &[usize]) {
        let pages = lengths.iter().map(|bytes| bytes.div_ceil(page_size()) as u64).sum();
        let before = lock(&self.pages).insert(object, pages).unwrap_or(0);
        let pinned = count_pinned(pages as i64 - before as i64) * page_size() as u64;
        let Some(limit) = cap(Resource::RLIMIT_MEMLOCK).filter(|&limit| pinned > limit) else {
            return;
        };
        if !Capability::IpcLock.is_held() {
            warn(&mut self.checker.state().findings, Mistake::MemlockLimit, WHOLE_PROCESS, || {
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

    fn pin_cq(&self, cq: CqId, entries: u32) {
        self.pin(Object::Cq(cq), &[8 * Cqe::WORDS * entries as usize]);
    }
}

impl Hooks for Privileges {
    fn registered(&self, region: &Region) {
        let memory = region.memory.span();
        self.pin(Object::Region(region.key), &[memory.address() % page_size() + memory.len()]);
    }

    fn qp_created(&self, qp: &QpView<'_>, spec: &QpSpec) {
        let receive_words = match &spec.receives {
            ReceiveSource::Own(ring) => ring.geometry.words(),
            ReceiveSource::Shared(_) => 0,
        };
        self.pin(Object::Qp(qp.number), &[8 * spec.send_geometry.words(), 8 * receive_words]);
    }

    fn cq_created(&self, cq: CqId, entries: u32, _: &Arc<QueueRegisters>) {
        self.pin_cq(cq, entries);
    }

    fn cq_resized(&self, cq: CqId, entries: u32) {
        self.pin_cq(cq, entries);
    }

    fn srq_created(&self, srq: SrqId, entries: u32) {
        let geometry = ReceiveGeometry::shared(Depths::Exact, entries - 1);
        self.pin(Object::Srq(srq), &[8 * geometry.words()]);
    }

    fn destroyed(&self, object: Object) {
        if let Some(pages) = lock(&self.pages).remove(&object) {
            count_pinned(-(pages as i64));
        }
    }

    fn qp_changed(&self, qp: &QpView<'_>) {
        let Some(qkey) = qp.attributes.qkey.filter(|qkey| qkey & CONTROLLED_QKEY != 0) else {
            return;
        };
        if !Capability::NetRaw.is_held() {
            let findings = &mut self.checker.state().findings;
            warn(findings, Mistake::ControlledQKey, Object::Qp(qp.number), || {
                format!(
                    "QP {} has {qkey:#x}, a controlled Q_Key; without CAP_NET_RAW, Linux refuses \
                     it with EPERM, so clear its top bit",
                    qp.number
                )
            });
        }
    }
}

impl Drop for Privileges {
    fn drop(&mut self) {
        if !self.fork_generation.is_inherited() {
            count_pinned(-(lock(&self.pages).values().sum::<u64>() as i64));
        }
    }
}
