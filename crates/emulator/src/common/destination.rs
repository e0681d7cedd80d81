//! Where an address leads: to this fabric, across the network, or nowhere.

use super::Common;
use crate::port::{GID_ADVICE, GidEntry, GidType, check_ip_versions, is_this_host};
use crate::transport::roce::IpUdpFields;
use bnxt_re_backend::{Error, Gid, Path, QpNum, Result, within};

/// A path that has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub path: Path,
    pub source: GidEntry,
    /// Whether it leads to this fabric, or across the network. It may lead nowhere.
    pub is_local: bool,
    pub is_remote: bool,
}

impl Destination {
    pub fn resolve(path: Path, common: &Common) -> Result<Self> {
        within("the source GID's index", path.emulated_source(), GidEntry::TABLE.len() as u8 - 1)?;
        // The header has room for 20 bits, and UCX sets all 32.
        let path = Path { flow_label: path.flow_label & 0xf_ffff, ..path };
        within("the service level", path.service_level, 15_u8)?;
        let (gid, source) = (path.gid, common.gids[usize::from(path.emulated_source())]);
        if gid.is_unspecified() {
            return Err(Error::Invalid(format!("the destination GID is zero{GID_ADVICE}")));
        }
        if source.kind == GidType::RoceV2 {
            check_ip_versions(path, source)?;
        }
        let Some(host) = &common.host else {
            return Ok(Self { path, source, is_local: is_this_host(gid), is_remote: false });
        };
        let (own, is_v4) = (host.address(), |gid: Gid| gid.to_ipv4_mapped().is_some());
        let is_local = [own, GidEntry::LINK_LOCAL].contains(&gid) || host.is_neighbour(gid);
        let is_remote = !is_local && source.kind == GidType::RoceV2 && is_v4(gid) == is_v4(own);
        let source = if is_remote { GidEntry { gid: own, ..source } } else { source };
        Ok(Self { path, source, is_local, is_remote })
    }
}

/// Where a QP's packets go.
#[derive(Clone, Copy, Debug)]
pub struct PacketPath {
    pub envelope: IpUdpFields,
    pub is_remote: bool,
}

impl PacketPath {
    pub fn new(destination: &Destination, from: QpNum) -> Self {
        let path = destination.path;
        let envelope = IpUdpFields {
            source_port: 0xc000 | from.0 as u16,
            // Linux sends no packet whose hop limit is zero.
            hop_limit: if path.hop_limit == 0 { 64 } else { path.hop_limit },
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            ..IpUdpFields::between(destination.source.gid, path.gid)
        };
        Self { envelope, is_remote: destination.is_remote }
    }
}
