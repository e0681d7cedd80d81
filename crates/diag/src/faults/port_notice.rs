//! Lets the other processes of a run see that a port is down.
//!
//! Each NIC has its own rules, and sysfs is read by processes that have no NIC. So a NIC with rules
//! locks bytes of a folder that the run shares, and the kernel takes the locks away at its death.

use crate::Faults;
use crate::faults::rule::{Condition, Effect, Rule};
use bnxt_re_backend::Identity;
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::fabric::{Fabric, RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_os::{CloseOnFork, uncancelled};
use std::fs::File;
use std::io;
use std::ops::Range;

/// What a lock says of a device.
#[derive(Clone, Copy)]
enum Says {
    HasRules,
    IsDown,
}

fn byte(device: u8, says: Says) -> Range<u64> {
    let at = 2 * u64::from(device) + says as u64;
    at..at + 1
}

/// Without a launcher there is no run, and the fabric stands in.
fn open_folder(outputs: &Outputs, fabric: &Fabric) -> io::Result<File> {
    File::open(outputs.counters.as_deref().unwrap_or(fabric.path()))
}

/// One NIC's locks.
pub struct PortNotice {
    folder: CloseOnFork<File>,
    device: u8,
}

impl PortNotice {
    pub fn post(outputs: &Outputs, fabric: &Fabric, device: u8) -> io::Result<Self> {
        let folder = uncancelled(|| CloseOnFork::open(|| open_folder(outputs, fabric)))?;
        try_lock_range(&folder, RangeLock::Shared, byte(device, Says::HasRules))?;
        Ok(Self { folder, device })
    }

    pub fn show(&self, is_down: bool) {
        let lock = if is_down { RangeLock::Shared } else { RangeLock::Unlocked };
        // If it fails, only sysfs is wrong.
        let _ = try_lock_range(&self.folder, lock, byte(self.device, Says::IsDown));
    }
}

/// Whether a rule leaves the port down or up as soon as a NIC is given it.
fn leaves_down(rule: &Rule, identity: Identity) -> Option<bool> {
    let is_ours = rule.parties.iter().all(|party| party.includes(identity));
    match rule.effect {
        _ if !is_ours || rule.on.is_some() || !rule.after.is_zero() => None,
        Effect::Device(Condition::PortDown | Condition::Fatal) => Some(true),
        Effect::Device(Condition::PortUp) => Some(false),
        _ => None,
    }
}

/// Whether a device's port is down in any process of the run or, while none has it open, would be
/// in one that opened it now.
pub fn is_port_down(
    faults: &Faults,
    outputs: &Outputs,
    fabric: &Fabric,
    identity: Identity,
) -> bool {
    let folder = open_folder(outputs, fabric).ok();
    let holds = |says| {
        let lock = |folder| conflicting_lock(folder, byte(identity.device, says)).ok()?;
        folder.as_ref().and_then(lock).is_some()
    };
    if holds(Says::HasRules) {
        return holds(Says::IsDown);
    }
    faults.rules.iter().rev().find_map(|rule| leaves_down(rule, identity)) == Some(true)
}
