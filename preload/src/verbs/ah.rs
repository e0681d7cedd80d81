//! Address handles, including those made from a UD completion.

use super::abi::attributes::{AhAttr, GlobalRoute};
use super::abi::objects::Ah;
use super::abi::work::Wc;
use super::context::Context;
use super::ownership::to_program;
use super::pd::Domain;
use super::reply::{Failure, NULL, Result, invalid, require};
use crate::device::codes::RawPath;
use bnxt_re::{AhId, Gid, GidEntry, GidType};
use bnxt_re_backend::Backend;
use bnxt_re_driver::CompletionFlags;
use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};
use nix::errno::Errno;
use std::ffi::c_int;
use zerocopy::transmute;

/// The start of a UD receive: an IPv6 header or a GRH, or an IPv4 header in its second half.
pub type HeaderArea = [u8; 40];

const NO_HEADER: Failure =
    invalid("grh holds no network header. Pass the first 40 bytes of the receive's buffer");

impl From<AhAttr> for RawPath {
    fn from(AhAttr { grh, sl, is_global, port_num, .. }: AhAttr) -> Self {
        let rest = Self { dgid: transmute!(grh.dgid), sl, is_global, port_num, ..Self::default() };
        copy_fields!(grh => Self { ..rest } flow_label sgid_index hop_limit traffic_class)
    }
}

impl From<RawPath> for AhAttr {
    fn from(path: RawPath) -> Self {
        let RawPath { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = path;
        let dgid = transmute!(dgid);
        let grh = GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        copy_fields!(path => Self { grh, ..Self::default() } sl is_global port_num)
    }
}

pub fn create(pd: &Domain, attr: &AhAttr) -> Result<*mut Ah> {
    let nic = &pd.context().nic;
    let AhId(handle) = nic.create_ah(pd.id(), nic.resolve_path(RawPath::from(*attr).decode()?)?)?;
    Ok(to_program(Ah { context: pd.context().raw(), pd: pd.raw(), handle }))
}

/// # Safety
/// The handle's context must be open.
pub unsafe fn release(ah: &Ah) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Context::of(ah.context) }.nic.destroy_ah(AhId(ah.handle))?)
}

/// The route to a datagram's sender, and the local GID that received the datagram.
fn reverse(area: &HeaderArea) -> Result<(GlobalRoute, GidEntry)> {
    // The end of an IPv6 header can look like an IPv4 header, but for its checksum.
    let v4 = Ipv4HeaderSlice::from_slice(&area[20..]).ok().filter(|header| {
        area[0] >> 4 != 6 || header.to_header().calc_header_checksum() == header.header_checksum()
    });
    let route = |from: Gid, hop_limit, traffic_class, flow_label| GlobalRoute {
        dgid: transmute!(from.octets()),
        flow_label,
        sgid_index: 0,
        hop_limit,
        traffic_class,
    };
    if let Some(v4) = v4 {
        let ours = GidEntry { gid: v4.destination_addr().to_ipv6_mapped(), kind: GidType::RoceV2 };
        return Ok((route(v4.source_addr().to_ipv6_mapped(), v4.ttl(), area[21], 0), ours));
    }
    let v6 = Ipv6HeaderSlice::from_slice(area).map_err(|_| NO_HEADER)?;
    let kind = if v6.next_header() == IpNumber::UDP { GidType::RoceV2 } else { GidType::RoceV1 };
    let back = route(v6.source_addr(), v6.hop_limit(), v6.traffic_class(), v6.flow_label().value());
    Ok((back, GidEntry { gid: v6.destination_addr(), kind }))
}

pub fn to_sender(
    context: &Context,
    port_num: u8,
    wc: &Wc,
    area: Option<&HeaderArea>,
) -> Result<AhAttr> {
    let mut attr = AhAttr { sl: wc.sl, port_num, ..AhAttr::default() };
    if wc.wc_flags & u32::from(CompletionFlags::GRH.bits()) != 0 {
        require(port_num == 1, invalid("the device has only port 1"))?;
        let (route, ours) = reverse(area.ok_or(NULL)?)?;
        // Any address of this host reaches the device, which answers from its GID of that family.
        let is_v4 = |gid: Gid| gid.to_ipv4_mapped().is_some();
        let is_alike = |it: &GidEntry| it.kind == ours.kind && is_v4(it.gid) == is_v4(ours.gid);
        let gids = context.nic.gids();
        let exact = gids.iter().position(|&entry| entry == ours);
        let index = exact.or_else(|| gids.iter().position(is_alike));
        attr.grh = GlobalRoute { sgid_index: index.ok_or(NO_HEADER)? as u8, ..route };
        attr.is_global = 1;
    }
    Ok(attr)
}

/// Returns an all-zero MAC address: packets go through the kernel's UDP stack, which needs none.
pub fn resolve_mac(
    context: &Context,
    attr: &AhAttr,
    mac: &mut [u8; 6],
    vlan: Option<&mut u16>,
) -> c_int {
    const NO_VLAN: u16 = 0xffff;
    // libibverbs does not look at `is_global`.
    let path = RawPath { is_global: 1, ..RawPath::from(*attr) }.decode();
    if path.and_then(|path| context.nic.resolve_path(path)).is_err() {
        return -Failure::from(Errno::EHOSTUNREACH).report();
    }
    *mac = [0; 6];
    if let Some(vlan) = vlan {
        *vlan = NO_VLAN;
    }
    0
}
