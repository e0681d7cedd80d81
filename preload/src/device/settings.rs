//! The settings from the launcher's environment variables, and the opening of a NIC with them.

use super::{delayed_acks, removal};
use crate::broker::broker;
use bnxt_re::{Device, Error, Fabric, GidEntry, Identity, Profile, Result};
use bnxt_re_backend::gid_of;
use bnxt_re_diag::Diagnostics;
use bnxt_re_emulator::transport::roce::{Addresses, Interface, InterfaceState, UdpHost};
use bnxt_re_emulator::{NicConfig, Outputs, RunningNic};
use std::fs::File;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The environment, as it was when first needed.
pub struct Settings {
    pub profile: Profile,
    /// How many NICs there are.
    pub devices: usize,
    pub addresses: Addresses,
    /// Whether rdma-core's own bnxt_re provider drives the NICs (`--driver stock`).
    pub stock: bool,
    /// Where each open NIC keeps its counters, in a directory named for its device.
    pub counters: Option<PathBuf>,
    /// The first invalid variable. Its default is used for sysfs, and opening a device fails.
    error: Option<String>,
}

impl Settings {
    fn from_env() -> Self {
        crate::imports::bind();
        let profile = Device::profile_from_env().map_err(|error| error.to_string());
        // `Device::count_from_env` would count the names in BNXT_RE_NIC, which choose among these.
        let devices = Addresses::from_env()
            .and_then(|addresses| addresses.device_count(Addresses::devices_from_env()?))
            .map_err(|error| error.to_string());
        let stock = read("BNXT_RE_DRIVER", "native or stock", |text| match text {
            "" | "native" => Some(false),
            "stock" => Some(true),
            _ => None,
        });
        let error = profile.as_ref().and(devices.as_ref()).and(stock.as_ref()).err().cloned();
        Self {
            error,
            profile: profile.unwrap_or_default(),
            devices: devices.unwrap_or(1),
            addresses: Addresses::from_env().unwrap_or_default(),
            stock: stock.unwrap_or(false),
            counters: std::env::var_os(Outputs::COUNTERS).map(PathBuf::from),
        }
    }
}

fn read<T>(name: &str, allowed: &str, parse: fn(&str) -> Option<T>) -> Result<T, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy();
    parse(text.trim()).ok_or_else(|| format!("{name} is {text:?}, and must be {allowed}"))
}

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(Settings::from_env)
}

fn address(device: usize) -> Option<IpAddr> {
    settings().addresses.of_device(device).ok()?
}

/// The network interface that had a device's address when it was first found.
fn interface(device: usize) -> Option<&'static Interface> {
    static INTERFACES: [OnceLock<Interface>; 32] = [const { OnceLock::new() }; _];
    let (address, known) = (address(device)?, INTERFACES.get(device)?);
    known.get().or_else(|| Interface::with(address).ok().map(|found| known.get_or_init(|| found)))
}

/// The present state of a device's interface.
pub fn interface_state(device: usize) -> InterfaceState {
    match address(device) {
        None => InterfaceState::WORKING,
        Some(_) => interface(device).and_then(|it| it.state().ok()).unwrap_or_default(),
    }
}

/// The GIDs of a device's port, while its interface has the address.
pub fn gids(device: usize) -> [GidEntry; 4] {
    GidEntry::table(address(device).map(gid_of))
}

/// The name and index of the network interface that a device's GIDs belong to.
pub fn netdev(device: usize) -> (&'static str, u32) {
    interface(device).map_or(("lo", 1), |interface| (&interface.name, interface.index))
}

/// The fabric that this process is on.
pub fn fabric() -> Result<Fabric> {
    /// A shared `flock`, which stops the launcher from removing a private fabric that a daemon
    /// uses.
    static LOCK: OnceLock<File> = OnceLock::new();
    // A process that has dropped root can no longer validate the fabric's directory.
    let fabric = broker().map_or_else(Fabric::from_env, |broker| Ok(broker.fabric.clone()))?;
    if LOCK.get().is_none()
        && let Ok(dir) = File::open(fabric.path())
        && dir.try_lock_shared().is_ok()
    {
        let _ = LOCK.set(dir);
    }
    Ok(fabric)
}

/// Starts the NIC behind one context of device number `device`.
pub fn open_nic(device: usize) -> Result<RunningNic> {
    if let Some(error) = &settings().error {
        return Err(Error::Invalid(error.clone()));
    }
    super::version_check::warn_once(settings().stock);
    let fabric = fabric()?;
    let host = UdpHost::from_env(&fabric, device)?;
    let delays_acks = host.is_some() && delayed_acks::enable();
    let config = NicConfig {
        host,
        delays_acks,
        fabric,
        profile: settings().profile,
        identity: Identity::here(device as u8),
        outputs: Outputs::from_env(),
    };
    let diagnostics = Diagnostics::from_env()?;
    #[cfg(target_arch = "x86_64")]
    crate::pinning::enable(diagnostics.check);
    let has_packets = config.host.is_some() || config.outputs.pcap.is_some();
    let is_hooked = diagnostics.is_any_on() || bnxt_re_os::valgrind::is_memcheck();
    NEEDS_LARGE_STACK.fetch_or(has_packets || is_hooked, Relaxed);
    let nic = diagnostics.open(config)?;
    removal::watch(&nic)?;
    delays_acks.then(|| delayed_acks::watch(&nic));
    Ok(nic)
}

static NEEDS_LARGE_STACK: AtomicBool = AtomicBool::new(false);

/// Whether any open NIC uses packets or diagnostics, whose posts and polls need a large stack.
pub fn needs_large_stack() -> bool {
    NEEDS_LARGE_STACK.load(Relaxed)
}
