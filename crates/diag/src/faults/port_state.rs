//! Publishes an injected port-down state to the other processes of a run.
//!
//! Each NIC has its own rules, but processes without a NIC read the port state from sysfs too. A NIC
//! with rules therefore holds byte-range locks on a shared folder. The kernel releases the locks
//! when the process exits.

use super::Faults;
use super::rule::{Condition, Effect, Rule};
use bnxt_re_backend::Identity;
use bnxt_re_emulator::fabric::{Fabric, RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_emulator::{Nic, Outputs};
use bnxt_re_os::{CloseOnFork, uncancelled};
use std::fs::File;
use std::io;
use std::ops::Range;

/// The meaning of a lock. Each device has one byte for each flag.
#[derive(Clone, Copy)]
enum Flag {
    HasRules,
    IsDown,
}

fn byte(device: u8, flag: Flag) -> Range<u64> {
    let at = 2 * u64::from(device) + flag as u64;
    at..at + 1
}

/// Opens the launcher's folder or, without a launcher, the fabric's.
fn open_folder(outputs: &Outputs, fabric: &Fabric) -> io::Result<File> {
    File::open(outputs.counters.as_deref().unwrap_or(fabric.path()))
}

/// One NIC's locks.
pub struct PortStateLocks {
    folder: CloseOnFork<File>,
    device: u8,
}

impl PortStateLocks {
    pub fn new(nic: &Nic) -> io::Result<Self> {
        let (outputs, fabric, device) = (nic.outputs(), nic.fabric(), nic.identity().device);
        let folder = uncancelled(|| CloseOnFork::open(|| open_folder(outputs, fabric)))?;
        try_lock_range(&folder, RangeLock::Shared, byte(device, Flag::HasRules))?;
        Ok(Self { folder, device })
    }

    pub fn set_down(&self, is_down: bool) {
        let lock = if is_down { RangeLock::Shared } else { RangeLock::Unlocked };
        // On failure, only the state in sysfs is wrong.
        let _ = try_lock_range(&self.folder, lock, byte(self.device, Flag::IsDown));
    }
}

/// Whether a rule takes the port down or up as soon as it is added. `None` if it does neither.
fn leaves_down(rule: &Rule, identity: Identity) -> Option<bool> {
    match rule.effect {
        _ if !rule.applies_to(super::cluster::this_host(), identity)
            || rule.on.is_some()
            || !rule.after.is_zero() =>
        {
            None
        }
        Effect::Device(Condition::PortDown | Condition::Fatal) => Some(true),
        Effect::Device(Condition::PortUp) => Some(false),
        _ => None,
    }
}

/// Whether a device's port is down in any process of the run. If no process has the device open
/// with rules, whether `faults` would take the port down on opening.
pub fn is_port_down(
    faults: &Faults,
    outputs: &Outputs,
    fabric: &Fabric,
    identity: Identity,
) -> bool {
    let folder = open_folder(outputs, fabric).ok();
    let is_set = |flag| {
        let lock = |folder| conflicting_lock(folder, byte(identity.device, flag)).ok()?;
        folder.as_ref().and_then(lock).is_some()
    };
    if is_set(Flag::HasRules) {
        return is_set(Flag::IsDown);
    }
    faults.rules.iter().rev().find_map(|rule| leaves_down(rule, identity)) == Some(true)
}
