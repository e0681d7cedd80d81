//! A port's counter files, whose values are added up when they are opened.

use crate::settings::settings;
use bnxt_re::Counters;
use bnxt_re::internals::device::sum_counters;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::os::fd::OwnedFd;
use std::path::Path;

type Reading = fn(&Counters) -> u64;

/// Each file, from the port's folder.
pub const FILES: [(&str, Reading); 15] = [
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

/// If a path in the tree is a counter's, a descriptor from which to read its present value.
pub fn open(path: &Path) -> Option<Result<OwnedFd, Errno>> {
    let (_, reading) = FILES.iter().find(|(name, _)| path.ends_with(name))?;
    let path = path.canonicalize().ok()?;
    // It ends in DEVICE/ports/1/FOLDER/FILE.
    let folder = settings().counters.as_ref()?.join(path.ancestors().nth(4)?.file_name()?);
    Some(sum_counters(&folder).map_err(|_| Errno::EIO).and_then(|counters| {
        let file = memfd_create(c"bnxt-re counter", MFdFlags::MFD_CLOEXEC)?;
        nix::sys::uio::pwrite(&file, format!("{}\n", reading(&counters)).as_bytes(), 0)?;
        Ok(file)
    }))
}
