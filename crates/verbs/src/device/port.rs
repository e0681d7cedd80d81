//! A port: its attributes, the choice of its GID, and the addresses of its peers.

use super::handle::Handle;
use crate::abi::attributes::{self as raw, AhAttr, DeviceAttr, PortAttr};
use crate::codes;
use bnxt_re_backend::{Error, Gid, GidEntry, GidType, LinkLayer, Mtu, Path, Result};

/// A port, as it was when it was queried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it is active.
    pub is_up: bool,
    /// Ethernet or InfiniBand.
    pub link_layer: LinkLayer,
    /// Its LID, which is 0 on Ethernet.
    pub lid: u16,
    /// Its active MTU.
    pub mtu: Mtu,
    /// Its GID table, up to the last slot in use. An empty slot has a GID of zero.
    pub gids: Vec<GidEntry>,
    pub(super) max_message: u32,
    needs_grh: bool,
}

pub fn is_active(attributes: &PortAttr) -> bool {
    const ACTIVE: u32 = 4;
    attributes.state == ACTIVE
}

impl PortInfo {
    pub(super) fn all(device: &Handle, attributes: &DeviceAttr) -> Result<Vec<Self>> {
        let ports = (1..=attributes.phys_port_cnt).map(|number| device.query_port(number));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let gids = device.query_gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
        Ok((1..).zip(&ports).map(|(number, port)| Self::new(number, port, &gids)).collect())
    }

    fn new(number: u8, attributes: &PortAttr, entries: &[raw::GidEntry]) -> Self {
        const ETHERNET: u8 = 2;
        const GRH_REQUIRED: u8 = 1;
        let mut gids = Vec::new();
        // An address vector has one byte for the index.
        for entry in entries.iter().filter(|it| it.port_num == number.into() && it.gid_index < 256)
        {
            let kind = match entry.gid_type {
                0 => GidType::InfiniBand,
                1 => GidType::RoceV1,
                _ => GidType::RoceV2,
            };
            let index = entry.gid_index as usize;
            gids.resize(gids.len().max(index + 1), GidEntry { gid: Gid::UNSPECIFIED, kind });
            gids[index] = GidEntry { gid: codes::gid(entry.gid), kind };
        }
        Self {
            number,
            is_up: is_active(attributes),
            link_layer: match attributes.link_layer {
                ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            lid: attributes.lid,
            // A port that is down may report none.
            mtu: codes::mtu(attributes.active_mtu).unwrap_or(Mtu::B256),
            gids,
            max_message: attributes.max_msg_sz,
            needs_grh: attributes.flags & GRH_REQUIRED != 0,
        }
    }

    /// The index of the GID that a device takes unless it is told otherwise: RoCE v2 before v1, and
    /// IPv4 before IPv6 before a link-local address.
    pub fn default_gid_index(&self) -> Option<u8> {
        self.best_gid(|_| true)
    }

    fn best_gid(&self, suits: impl Fn(Gid) -> bool) -> Option<u8> {
        let entries = (0..=u8::MAX).zip(&self.gids);
        let entries = entries.filter(|(_, it)| !it.gid.is_unspecified() && suits(it.gid));
        entries.min_by_key(|(_, it)| (it.kind == GidType::RoceV1, Scope::of(it.gid))).map(|it| it.0)
    }
}

/// The kinds of address, best first. Both ends of a path need the same kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Ipv4,
    Ipv6,
    Ipv4LinkLocal,
    Ipv6LinkLocal,
}

impl Scope {
    fn of(gid: Gid) -> Self {
        match gid.to_ipv4_mapped() {
            Some(address) if address.is_link_local() => Self::Ipv4LinkLocal,
            Some(_) => Self::Ipv4,
            None if gid.is_unicast_link_local() => Self::Ipv6LinkLocal,
            None => Self::Ipv6,
        }
    }
}

/// Which of a port's GIDs a device gives to its peers.
#[derive(Clone, Copy, Debug, Default)]
pub enum GidChoice {
    /// See [`PortInfo::default_gid_index`].
    #[default]
    Best,
    /// The one in this slot.
    Index(u8),
    /// This one, with RoCE v2 if the port has that.
    Address(Gid),
}

/// The port that a device was opened on, with the GID that was chosen.
#[derive(Debug)]
pub struct Port {
    info: PortInfo,
    gid_index: u8,
}

impl Port {
    /// Takes the port that has this number, or else the first that is active.
    pub(super) fn choose(
        device: &str,
        ports: Vec<PortInfo>,
        number: Option<u8>,
        gid: GidChoice,
    ) -> Result<Self> {
        let count = ports.len();
        let candidates = ports.into_iter().filter(|it| number.is_none_or(|n| it.number == n));
        let Some(info) = candidates.min_by_key(|port| !port.is_up) else {
            let number = number.unwrap_or(1);
            return Err(Error::Invalid(format!(
                "{device} has {count} port(s), and no port {number}"
            )));
        };
        let (found, wanted) = match gid {
            GidChoice::Best => (info.default_gid_index(), "GID".into()),
            GidChoice::Index(index) => (
                info.gids
                    .get(usize::from(index))
                    .filter(|it| !it.gid.is_unspecified())
                    .and(Some(index)),
                format!("GID at index {index}"),
            ),
            GidChoice::Address(gid) => {
                (info.best_gid(|own| own == gid), format!("GID for {}", gid.to_canonical()))
            }
        };
        let Some(gid_index) = found else {
            let used = info.gids.iter().enumerate().filter(|(_, it)| !it.gid.is_unspecified());
            let used: Vec<_> =
                used.map(|(at, it)| format!("{at} ({})", it.gid.to_canonical())).collect();
            let has = match used.is_empty() {
                true => "Bring its interface up, and give that an address".into(),
                false => format!("It has {}", used.join(", ")),
            };
            let number = info.number;
            return Err(Error::Invalid(format!(
                "port {number} of {device} has no {wanted}. {has}"
            )));
        };
        Ok(Self { info, gid_index })
    }

    /// Its attributes when the device was opened.
    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    /// The GID to give to peers.
    pub fn gid(&self) -> Gid {
        self.info.gids[usize::from(self.gid_index)].gid
    }

    /// That GID's index.
    pub fn gid_index(&self) -> u8 {
        self.gid_index
    }

    /// The address vector of an RC QP. Its peer expects the GID that it was given, so no other will do.
    pub(crate) fn connected_address(&self, path: Path) -> Result<AhAttr> {
        let (own, is_v4) = (self.gid(), |gid: Gid| gid.to_ipv4_mapped().is_some());
        let is_roce = self.info.link_layer == LinkLayer::Ethernet && !path.gid.is_unspecified();
        if is_roce && path.source_index.is_none() && is_v4(own) != is_v4(path.gid) {
            return Err(Error::Invalid(format!(
                "the peer's GID {} and this device's {} are of different IP versions. Choose another \
                 at one end, with BNXT_RE_GID_INDEX",
                path.gid.to_canonical(),
                own.to_canonical()
            )));
        }
        self.address(Path { source_index: path.source_index.or(Some(self.gid_index)), ..path })
    }

    /// The address vector of a path from this port.
    pub(crate) fn address(&self, path: Path) -> Result<AhAttr> {
        let (PortInfo { number, needs_grh, .. }, own) = (&self.info, self.gid());
        if self.info.link_layer == LinkLayer::InfiniBand {
            if path.lid == 0 {
                let reason = "InfiniBand needs the peer's LID: take the path from its `Endpoint`";
                return Err(Error::Invalid(reason.into()));
            }
            let is_routed =
                !path.gid.is_unspecified() && path.gid.octets()[..8] != own.octets()[..8];
            let global = AhAttr::global(path, *number, path.source_index.unwrap_or(self.gid_index));
            return Ok(AhAttr { is_global: (is_routed || *needs_grh).into(), ..global });
        }
        if path.gid.is_unspecified() {
            return Err(Error::Invalid("the destination GID is zero, and RoCE needs one".into()));
        }
        let suits = |gid| Scope::of(gid) == Scope::of(path.gid);
        let other = || self.info.best_gid(suits).filter(|_| !suits(own));
        Ok(AhAttr::global(
            path,
            *number,
            path.source_index.or_else(other).unwrap_or(self.gid_index),
        ))
    }

    /// Describes an address vector, for the error of a call that took it.
    pub(crate) fn describe(&self, address: &AhAttr) -> String {
        let (path, index) = (address.decode(), address.grh.sgid_index);
        if self.info.link_layer == LinkLayer::InfiniBand {
            return format!("LID {:#x}", path.lid);
        }
        let source = self.info.gids.get(usize::from(index)).filter(|it| !it.gid.is_unspecified());
        let source = source.map_or("an empty slot".into(), |it| it.gid.to_canonical().to_string());
        format!("{} from GID {index} ({source})", path.gid.to_canonical())
    }
}
