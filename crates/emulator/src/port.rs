//! The port: its addresses, and the device's limits.

use bnxt_re_backend::{Error, Gid, Path, Result};
use bnxt_re_hw::{MAX_CQE, MAX_MESSAGE, MAX_SRQ_SGE, MAX_SRQ_WR, NetworkType, Profile};
use std::net::Ipv4Addr;
use std::ops::Range;

pub const MAX_QP: usize = 1 << 17;
pub const MAX_CQ: usize = 1 << 17;
pub const MAX_SRQ: usize = 1 << 16;
pub const MAX_PD: usize = 1 << 16;
pub const MAX_AH: usize = 1 << 20;
pub const MAX_KEYS: usize = 1 << 20;
pub const MAX_RD_ATOMIC: u8 = 126;

/// The advice that ends the error for an address with no GID.
pub const GID_ADVICE: &str = ", and RoCE needs one. Set is_global, and put the peer's GID in \
    grh.dgid: for the pingpongs, pass -g 3 at both ends";

/// The most of each thing that a device takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub max_qp: u32,
    /// Requests in one send or receive queue.
    pub max_qp_wr: u32,
    /// Scatter entries in one request.
    pub max_sge: u32,
    /// Inline bytes in one request.
    pub max_inline: u32,
    /// Outstanding reads and atomics on one QP.
    pub max_rd_atomic: u32,
    /// Bytes in one message.
    pub max_message: u32,
    /// Completion queues.
    pub max_cq: u32,
    /// Completions in one queue.
    pub max_cqe: u32,
    /// Shared receive queues.
    pub max_srq: u32,
    /// Receives in one SRQ.
    pub max_srq_wr: u32,
    /// Scatter entries in one SRQ receive.
    pub max_srq_sge: u32,
    /// Protection domains.
    pub max_pd: u32,
    /// Regions and windows together.
    pub max_keys: u32,
    /// Address handles.
    pub max_ah: u32,
}

impl Limits {
    /// The limits of a chip.
    pub fn of(profile: Profile) -> Self {
        Self {
            max_qp: MAX_QP as u32,
            max_qp_wr: profile.max_wr(),
            max_sge: profile.max_sge(),
            max_inline: profile.max_inline(),
            max_rd_atomic: MAX_RD_ATOMIC.into(),
            max_message: MAX_MESSAGE,
            max_cq: MAX_CQ as u32,
            max_cqe: MAX_CQE,
            max_srq: MAX_SRQ as u32,
            max_srq_wr: MAX_SRQ_WR,
            max_srq_sge: MAX_SRQ_SGE,
            max_pd: MAX_PD as u32,
            max_keys: MAX_KEYS as u32,
            max_ah: MAX_AH as u32,
        }
    }
}

/// The protocol that a GID is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidType {
    /// RoCE v1.
    RoceV1,
    /// RoCE v2.
    RoceV2,
}

/// An entry of the port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidType,
}

impl GidEntry {
    pub(crate) const LINK_LOCAL: Gid = Gid::new(0xfe80, 0, 0, 0, 0x0200, 0x00ff, 0xfe00, 0);
    const LOOPBACK: Gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped();

    /// The table, as Linux would fill it for the loopback interface. Every device has the same.
    pub const TABLE: [Self; 4] = [
        Self { gid: Self::LINK_LOCAL, kind: GidType::RoceV1 },
        Self { gid: Self::LINK_LOCAL, kind: GidType::RoceV2 },
        Self { gid: Self::LOOPBACK, kind: GidType::RoceV1 },
        Self { gid: Self::LOOPBACK, kind: GidType::RoceV2 },
    ];

    /// The indices of the entries that hold a device's address.
    pub const OF_ADDRESS: Range<usize> = 2..4;

    /// The table of a device. Its address, if it has one, takes the place of loopback.
    pub fn table(address: Option<Gid>) -> [Self; 4] {
        let own = |gid| address.filter(|_| gid == Self::LOOPBACK).unwrap_or(gid);
        Self::TABLE.map(|entry| Self { gid: own(entry.gid), ..entry })
    }

    pub(crate) fn network(self) -> NetworkType {
        match (self.kind, self.gid.to_ipv4_mapped()) {
            (GidType::RoceV1, _) => NetworkType::ROCE_V1,
            (GidType::RoceV2, Some(_)) => NetworkType::IPV4,
            (GidType::RoceV2, None) => NetworkType::IPV6,
        }
    }
}

/// Refuses a path whose ends are of different IP versions.
pub fn check_ip_versions(path: Path, source: GidEntry) -> Result<()> {
    if source.gid.to_ipv4_mapped().is_some() == path.gid.to_ipv4_mapped().is_some() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the destination {} and GID {} ({}) are of different IP versions. \
         Use the same GID index at both ends",
        path.gid, path.source_index, source.gid
    )))
}

/// Whether an address belongs to this host.
pub fn is_this_host(gid: Gid) -> bool {
    gid == GidEntry::LINK_LOCAL
        || gid.to_canonical().is_loopback()
        || nix::ifaddrs::getifaddrs()
            .into_iter()
            .flatten()
            .filter_map(|interface| interface.address)
            .any(|address| {
                address.as_sockaddr_in().is_some_and(|v4| v4.ip().to_ipv6_mapped() == gid)
                    || address.as_sockaddr_in6().is_some_and(|v6| v6.ip() == gid)
            })
}
