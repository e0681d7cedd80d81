//! Lets the other processes of a run see that a port is down.
//!
//! Each NIC has its own rules, and sysfs is read by processes that have no NIC. So a NIC with rules
//! locks bytes of a folder that the run shares, and the kernel takes the locks away at its death.

use super::rule::{Condition, Effect, Rule};
use crate::Diagnostics;
use crate::fabric::{Fabric, range_lock};
use bnxt_re_backend::Identity;
use bnxt_re_os::{Uninherited, uncancelled};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, flock};
use std::fs::File;
use std::io;

/// What a lock says of a device.
#[derive(Clone, Copy)]
enum Says {
    HasRules,
    IsDown,
}

fn lock_on(device: u8, says: Says, kind: i32) -> flock {
    let at = 2 * u64::from(device) + says as u64;
    range_lock(kind, at..at + 1)
}

/// Without a launcher there is no run, and the fabric stands in.
fn open_folder(diagnostics: &Diagnostics, fabric: &Fabric) -> io::Result<File> {
    File::open(diagnostics.counters.as_deref().unwrap_or(fabric.path()))
}

/// One NIC's locks.
pub struct PortNotice {
    folder: Uninherited<File>,
    device: u8,
}

impl PortNotice {
    pub fn post(diagnostics: &Diagnostics, fabric: &Fabric, device: u8) -> io::Result<Self> {
        let folder = uncancelled(|| Uninherited::open(|| open_folder(diagnostics, fabric)))?;
        fcntl(&*folder, FcntlArg::F_OFD_SETLK(&lock_on(device, Says::HasRules, F_RDLCK)))?;
        Ok(Self { folder, device })
    }

    pub fn show(&self, is_down: bool) {
        let lock = lock_on(self.device, Says::IsDown, if is_down { F_RDLCK } else { F_UNLCK });
        // If it fails, only sysfs is wrong.
        let _ = fcntl(&*self.folder, FcntlArg::F_OFD_SETLK(&lock));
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
pub fn is_port_down(diagnostics: &Diagnostics, fabric: &Fabric, identity: Identity) -> bool {
    let folder = open_folder(diagnostics, fabric).ok();
    let holds = |says| {
        let mut found = lock_on(identity.device, says, F_WRLCK);
        folder.as_ref().is_some_and(|it| fcntl(it, FcntlArg::F_OFD_GETLK(&mut found)).is_ok())
            && i32::from(found.l_type) != F_UNLCK
    };
    if holds(Says::HasRules) {
        return holds(Says::IsDown);
    }
    diagnostics.faults.rules.iter().rev().find_map(|rule| leaves_down(rule, identity)) == Some(true)
}
