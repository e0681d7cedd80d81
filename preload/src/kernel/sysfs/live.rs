//! The files of a port that change: its counters and its state. Each is worked out when opened.

use super::tree;
use crate::identity;
use crate::settings::settings;
use bnxt_re::internals::device::{Aids, is_port_down, sum_counters};
use bnxt_re::{Counters, Fabric, Identity};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

type Reading = fn(&Counters) -> u64;

/// Each counter's file, from the port's folder.
pub const COUNTERS: [(&str, Reading); 15] = [
    // These two count words of four bytes.
    ("counters/port_xmit_data", |c| c.requested.bytes / 4),
    ("counters/port_rcv_data", |c| c.served.bytes / 4),
    ("counters/port_xmit_packets", |c| messages(c.requested)),
    ("counters/port_rcv_packets", |c| messages(c.served)),
    ("hw_counters/tx_send_req", |c| c.requested.sends),
    ("hw_counters/tx_write_req", |c| c.requested.writes),
    ("hw_counters/tx_read_req", |c| c.requested.reads),
    ("hw_counters/tx_atomic_req", |c| c.requested.atomics),
    ("hw_counters/rx_send_req", |c| c.served.sends),
    ("hw_counters/rx_write_requests", |c| c.served.writes),
    ("hw_counters/rx_read_requests", |c| c.served.reads),
    ("hw_counters/rx_atomic_requests", |c| c.served.atomics),
    ("hw_counters/rnr_naks_rcvd", |c| c.rnr_naks_received),
    ("hw_counters/to_retransmits", |c| c.retries),
    ("hw_counters/rx_roce_discards", |c| c.datagrams_dropped),
];

fn messages(traffic: bnxt_re::Traffic) -> u64 {
    traffic.sends + traffic.writes + traffic.reads + traffic.atomics
}

/// The files of a port's state, each with its line.
pub fn states(is_up: bool) -> [(&'static str, String); 2] {
    let (state, physical) = identity::port_states(is_up);
    let names = if is_up { ["ACTIVE", "LinkUp"] } else { ["DOWN", "Disabled"] };
    [
        ("state", format!("{state}: {}", names[0])),
        ("phys_state", format!("{physical}: {}", names[1])),
    ]
}

/// Whether a path ends in the name of one of these files. Every `open` asks, so it makes no call.
pub fn may_be_named_by(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let is_named = |file: &str| {
        file.as_bytes().strip_suffix(name).is_some_and(|folder| folder.ends_with(b"/"))
    };
    matches!(name, b"state" | b"phys_state") || COUNTERS.iter().any(|(file, _)| is_named(file))
}

/// What a file of a device's port says now, if it is one that changes.
fn line(device: usize, file: &str) -> Option<Result<String, Errno>> {
    if let Some((_, reading)) = COUNTERS.iter().find(|(name, _)| *name == file) {
        let counters = sum_counters(&settings().counters.as_ref()?.join(identity::name(device)));
        return Some(counters.map(|it| reading(&it).to_string()).map_err(|_| Errno::EIO));
    }
    let (aids, fabric) = (Aids::from_env().ok()?, Fabric::from_env().ok()?);
    let is_up = !is_port_down(&aids, &fabric, Identity::here(device as u8));
    states(is_up).into_iter().find(|(name, _)| *name == file).map(|(_, line)| Ok(line))
}

/// If a path leads to one of these files in a tree, a descriptor from which to read its line.
pub fn open(path: &Path) -> Option<Result<OwnedFd, Errno>> {
    let path = may_be_named_by(path.as_os_str().as_bytes()).then(|| path.canonicalize().ok())??;
    let path = path.to_string_lossy();
    let (nic, file) = path.rsplit_once(tree::PREFIX)?.1.split_once("/ports/1/")?;
    let device = (0..settings().devices).find(|&it| nic.ends_with(&identity::name(it)))?;
    Some(line(device, file)?.and_then(|line| {
        let file = memfd_create(c"bnxt-re sysfs", MFdFlags::MFD_CLOEXEC)?;
        nix::sys::uio::pwrite(&file, format!("{line}\n").as_bytes(), 0)?;
        Ok(file)
    }))
}
