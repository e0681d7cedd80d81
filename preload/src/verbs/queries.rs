//! The verbs that query the device, its port, and the port's GID and P_Key tables.

use super::abi::attributes::{self as raw, DeviceAttr, ExtendedDeviceAttr, PortAttr, Values};
use super::context::Context;
use super::device::c_text;
use super::extended_cq::{CLOCK, CLOCK_KHZ};
use super::reply::{Result, invalid, require};
use crate::device::failure::check_port;
use crate::device::identity;
use crate::device::settings::netdev;
use bnxt_re::{Call, GidEntry, GidType};
use bnxt_re_backend::Backend;
use nix::errno::Errno;
use std::ffi::c_int;

/// The exported `ibv_query_port` fills only the fields that the first versions had.
pub const OLDEST_PORT_ATTR: usize = std::mem::offset_of!(PortAttr, port_cap_flags2);

/// Fills a struct whose size depends on the program's headers, by truncating or zero-padding it.
///
/// # Safety
/// `to` must have room for `size` bytes.
unsafe fn fill<T>(to: *mut T, size: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
}

pub fn device(context: &Context) -> Result<DeviceAttr> {
    context.nic.admit(Call::QueryDevice)?;
    let guid = identity::guid(context.device.index).to_be();
    Ok(identity::device_attributes!(
        DeviceAttr { fw_ver: c_text(identity::FIRMWARE), node_guid: guid, sys_image_guid: guid },
        context.nic.profile()
    ))
}

/// # Safety
/// As for [`fill`].
pub unsafe fn extended_device(
    context: &Context,
    comp_mask: Option<&u32>,
    to: *mut ExtendedDeviceAttr,
    size: usize,
) -> Result<()> {
    require(
        comp_mask.is_none_or(|&mask| mask == 0) && size >= size_of::<DeviceAttr>(),
        invalid("comp_mask must be 0, and the struct whole"),
    )?;
    let attr = ExtendedDeviceAttr {
        orig_attr: device(context)?,
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: CLOCK_KHZ,
        device_cap_flags_ex: identity::DEVICE_CAPS.into(),
        phys_port_cnt_ex: 1,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe { fill(to, size, attr) };
    Ok(())
}

pub fn clock(values: &mut Values) -> Result<()> {
    const RAW_CLOCK: u32 = 1;
    require(values.comp_mask & !RAW_CLOCK == 0, invalid("only the raw clock can be read"))?;
    // A raw clock is a count of ticks, which verbs puts in `tv_nsec` whole.
    let now = CLOCK.now()?;
    values.raw_clock.tv_sec = 0;
    values.raw_clock.tv_nsec = now.tv_sec() * 1_000_000_000 + now.tv_nsec();
    Ok(())
}

/// # Safety
/// As for [`fill`].
pub unsafe fn port(context: &Context, port: u8, to: *mut PortAttr, size: usize) -> Result<()> {
    check_port(port)?;
    context.nic.admit(Call::QueryPort)?;
    let speed = identity::SPEED_EDR.into();
    let attr = identity::port_attributes!(PortAttr { active_speed_ex: speed }, context.nic);
    // SAFETY: the caller's promise.
    unsafe { fill(to, size, attr) };
    Ok(())
}

/// Four lanes of 25 Gb/s, in units of 100 Mb/s.
pub fn port_speed(port: u32, speed: &mut u64) -> Result<()> {
    check_port(port).map(|()| *speed = 1000)
}

pub fn pkey(port: u8, index: c_int, pkey: &mut u16) -> Result<c_int> {
    check_port(port).and(require(index == 0, invalid("the only P_Key index is 0")))?;
    *pkey = identity::DEFAULT_PKEY.to_be();
    Ok(0)
}

pub fn pkey_index(port: u8, pkey: u16) -> Result<c_int> {
    check_port(port)
        .and(require(pkey == identity::DEFAULT_PKEY.to_be(), invalid("the only P_Key is 0xffff")))
        .map(|()| 0)
}

/// What a slot of the GID table holds, if anything.
fn entry(context: &Context, port: u32, index: u32) -> Result<Option<GidEntry>> {
    check_port(port).and(require(
        index < identity::GID_SLOTS,
        invalid("the GID index is past the table. Indices 0 to 3 hold GIDs"),
    ))?;
    Ok(context.nic.gids().get(index as usize).copied())
}

pub fn gid(context: &Context, port: u8, index: u32, gid: &mut [u8; 16]) -> Result<c_int> {
    *gid = entry(context, port.into(), index)?.map_or([0; 16], |entry| entry.gid.octets());
    Ok(0)
}

/// `ibv_query_gid_type` is private to rdma-core, and numbers the types unlike `ibv_gid_entry`.
pub fn gid_type(context: &Context, port: u8, index: u32, kind: &mut u32) -> Result<c_int> {
    *kind = entry(context, port.into(), index)?
        .is_some_and(|entry| entry.kind == GidType::RoceV2)
        .into();
    Ok(0)
}

/// # Safety
/// As for [`fill`].
pub unsafe fn gid_entry(
    context: &Context,
    port_num: u32,
    gid_index: u32,
    to: *mut raw::GidEntry,
    flags: u32,
    size: usize,
) -> Result<()> {
    require(
        flags == 0 && size >= size_of::<raw::GidEntry>(),
        invalid("flags must be 0, and the entry whole"),
    )?;
    let GidEntry { gid, kind } = entry(context, port_num, gid_index)?.ok_or(Errno::ENODATA)?;
    let entry = raw::GidEntry {
        gid: zerocopy::transmute!(gid.octets()),
        gid_index,
        port_num,
        gid_type: if kind == GidType::RoceV2 { 2 } else { 1 },
        ndev_ifindex: netdev(context.device.index).1,
    };
    // SAFETY: the caller's promise.
    unsafe { fill(to, size, entry) };
    Ok(())
}

/// Gives the number of entries, or a negated `errno`.
///
/// # Safety
/// `to` must have room for `room` entries of `size` bytes.
pub unsafe fn gid_table(
    context: &Context,
    to: *mut raw::GidEntry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = context.nic.gids().len();
    // SAFETY: the caller's promise.
    let write = |at: usize| unsafe {
        gid_entry(context, 1, at as u32, to.byte_add(at * size), flags, size)
    };
    let written = require(room >= count, invalid("the table has 4 entries"))
        .and_then(|()| (0..count).try_for_each(write));
    written.map_or_else(|failure| -failure.report() as isize, |()| count as isize)
}
