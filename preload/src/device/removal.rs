//! Which devices a fault rule has removed, and what Linux does to a process that has one open.

use super::settings::settings;
use bnxt_re::{Fabric, Result};
use bnxt_re_diag::{Injector, RemovalObserver, removed_devices};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::outputs::env_path;
use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

const MAX_DEVICES: usize = 32;

/// The removals of one device that this process has seen.
struct History {
    count: AtomicU32,
    /// The id of the last, which each of the device's contexts reports.
    last: AtomicU64,
}

static HISTORIES: [History; MAX_DEVICES] =
    [const { History { count: AtomicU32::new(0), last: AtomicU64::new(0) } }; _];

/// The devices that are removed now.
pub fn removed() -> BTreeSet<u8> {
    // A program that merely lists `/dev` must not create its fabric again.
    if env_path(Fabric::VARIABLE).is_some_and(|path| path.is_absolute() && !path.is_dir()) {
        return BTreeSet::new();
    }
    let count = settings().devices as u8;
    Fabric::from_env().map(|fabric| removed_devices(&fabric, count)).unwrap_or_default()
}

/// The devices that a program can find now.
pub fn present() -> impl Iterator<Item = usize> {
    let removed = removed();
    (0..settings().devices).filter(move |&device| !removed.contains(&(device as u8)))
}

/// Linux's index of a device. One that comes back has a new index, by which libibverbs and librdmacm
/// know that their contexts on it are dead.
pub fn kernel_index(device: usize) -> u32 {
    HISTORIES[device].count.load(SeqCst) * MAX_DEVICES as u32 + device as u32
}

/// Whether libibverbs would report success when it destroys an object of a removed device.
pub fn allows_destroy() -> bool {
    static ALLOWS: LazyLock<bool> = LazyLock::new(|| {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| value != "0");
        ["RDMAV_ALLOW_DISASSOC_DESTROY", "MLX4_DEVICE_FATAL_CLEANUP"].into_iter().any(is_set)
    });
    *ALLOWS
}

/// Has a context told of its device's removal.
pub fn watch(nic: &Nic) -> Result<()> {
    Injector::of(nic)?.observe_removal(std::sync::Arc::new(Disassociation))
}

/// What `ib_unregister_device` does in its clients, rdma_cm and uverbs.
struct Disassociation;

impl RemovalObserver for Disassociation {
    fn before_stop(&self, nic: &Nic, removal: u64) {
        let device = nic.identity().device;
        let History { count, last } = &HISTORIES[usize::from(device)];
        if last.swap(removal, SeqCst) != removal {
            count.fetch_add(1, SeqCst);
            crate::kernel::cm::remove_device(device);
        }
        nic.close_channels();
    }

    fn after_stop(&self, nic: &Nic) {
        nic.events().finish();
    }
}
