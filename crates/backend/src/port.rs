//! What a device reports of itself: its limits and features, and its port's addresses.

use super::Gid;
use bnxt_re_hw::{MAX_CQE, MAX_MESSAGE, MAX_SRQ_SGE, MAX_SRQ_WR, NetworkType, Profile};
use serde::Serialize;
use std::fmt;
use std::net::Ipv4Addr;
use std::ops::Range;

/// The most of each thing that a device takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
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
    pub const fn of(profile: Profile) -> Self {
        Self {
            max_qp: 1 << 17,
            max_qp_wr: profile.max_wr(),
            max_sge: profile.max_sge(),
            max_inline: profile.max_inline(),
            max_rd_atomic: 126,
            max_message: MAX_MESSAGE,
            max_cq: 1 << 17,
            max_cqe: MAX_CQE,
            max_srq: 1 << 16,
            max_srq_wr: MAX_SRQ_WR,
            max_srq_sge: MAX_SRQ_SGE,
            max_pd: 1 << 16,
            max_keys: 1 << 20,
            max_ah: 1 << 20,
        }
    }
}

/// What a device can do beyond RC and UD with SEND, WRITE and READ. A device with no SRQs has a
/// [`Limits::max_srq`] of 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Features {
    /// Compare-and-swap and fetch-and-add.
    pub atomics: Atomicity,
    /// Type 1 memory windows.
    pub windows_1: bool,
    /// Type 2 memory windows.
    pub windows_2: bool,
    /// Whether a WRITE to this device stores its last word last, and is in memory by the time that it
    /// completes. Verbs promises neither, so no real device is taken to have this.
    pub ordered_writes: bool,
}

impl Features {
    /// The features of an emulated NIC.
    pub const EMULATED: Self =
        Self { atomics: Atomicity::Global, windows_1: true, windows_2: true, ordered_writes: true };
}

/// What a device's atomics are atomic with, as in `ibv_atomic_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Atomicity {
    /// The device has no atomics.
    #[default]
    None,
    /// Only the other atomics that this device serves.
    Device,
    /// The processor's atomics too, and those of other devices.
    Global,
}

/// A port's link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    /// RoCE, where a GID addresses a port.
    Ethernet,
    /// InfiniBand, where a LID addresses a port within its subnet.
    InfiniBand,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Ethernet { "Ethernet" } else { "InfiniBand" })
    }
}

/// The protocol that a GID is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidType {
    /// InfiniBand.
    InfiniBand,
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
    /// The link-local address of every emulated NIC.
    pub const LINK_LOCAL: Gid = Gid::new(0xfe80, 0, 0, 0, 0x0200, 0x00ff, 0xfe00, 0);
    const LOOPBACK: Gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped();

    /// The table, as Linux would fill it for the loopback interface. Every emulated NIC has it.
    pub const TABLE: [Self; 4] = [
        Self { gid: Self::LINK_LOCAL, kind: GidType::RoceV1 },
        Self { gid: Self::LINK_LOCAL, kind: GidType::RoceV2 },
        Self { gid: Self::LOOPBACK, kind: GidType::RoceV1 },
        Self { gid: Self::LOOPBACK, kind: GidType::RoceV2 },
    ];

    /// The indices of the entries that hold an emulated NIC's address.
    pub const OF_ADDRESS: Range<usize> = 2..4;

    /// The table of an emulated NIC. Its address, if it has one, takes the place of loopback.
    pub fn table(address: Option<Gid>) -> [Self; 4] {
        let own = |gid| address.filter(|_| gid == Self::LOOPBACK).unwrap_or(gid);
        Self::TABLE.map(|entry| Self { gid: own(entry.gid), ..entry })
    }

    /// The kind of header that packets from this GID have.
    pub fn network(self) -> NetworkType {
        match (self.kind, self.gid.to_ipv4_mapped()) {
            (GidType::InfiniBand | GidType::RoceV1, _) => NetworkType::ROCE_V1,
            (GidType::RoceV2, Some(_)) => NetworkType::IPV4,
            (GidType::RoceV2, None) => NetworkType::IPV6,
        }
    }
}
