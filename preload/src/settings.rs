//! What the launcher has asked for, and the opening of a NIC accordingly.

use bnxt_re::internals::device::{Aids, NicConfig, RunningNic};
use bnxt_re::{Device, Fabric, Identity, Profile, Result};
use std::path::PathBuf;
use std::sync::OnceLock;

/// The environment, as it was when first needed.
pub struct Settings {
    pub profile: Profile,
    /// How many NICs there are.
    pub devices: usize,
    /// Whether Broadcom's provider drives them.
    pub stock: bool,
    /// Where each open NIC keeps its counters, in a folder named for its device.
    pub counters: Option<PathBuf>,
}

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    let text = |name| std::env::var(name).unwrap_or_default();
    SETTINGS.get_or_init(|| Settings {
        profile: Device::profile_from_env().unwrap_or_default(),
        devices: text("BNXT_RE_DEVICES").parse().unwrap_or(1),
        stock: text("BNXT_RE_DRIVER") == "stock",
        counters: std::env::var_os(Aids::COUNTERS).map(PathBuf::from),
    })
}

/// Starts the NIC behind one context of device number `device`.
pub fn open_nic(device: usize) -> Result<RunningNic> {
    crate::kernel::installed::warn_of_installed_version();
    RunningNic::start(NicConfig {
        fabric: Fabric::from_env()?,
        profile: settings().profile,
        identity: Identity::here(device as u8),
        aids: Aids::from_env()?,
        host: None,
    })
}
