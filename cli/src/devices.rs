//! `bnxt-re devices`: what a program gets when it opens each device.

use anyhow::Result;
use bnxt_re::{Device, GidType, Profile};
use bnxt_re_emulator::transport::roce::{Addresses, Interface};
use serde_json::{Value, json};
use std::io::Write;

const PORT: u8 = 1;

fn protocol(kind: GidType) -> &'static str {
    match kind {
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
        _ => "InfiniBand",
    }
}

/// Opens each device on the user's fabric in turn, and describes it.
pub fn run(as_json: bool, out: &mut impl Write) -> Result<()> {
    let (addresses, mut described) = (Addresses::from_env()?, Vec::new());
    for number in 0..Device::count_from_env()? {
        let device = Device::builder().number(number as u8).open()?;
        let interface = addresses.of_device(number)?.map(Interface::with).transpose()?;
        let netdev = interface.map(|interface| interface.name);
        match as_json {
            true => described.push(to_json(&device, netdev)?),
            false => print(&device, netdev, out)?,
        }
    }
    if as_json {
        writeln!(out, "{:#}", Value::from(described))?;
    }
    Ok(())
}

fn to_json(device: &Device, netdev: Option<String>) -> Result<Value> {
    let gids: Vec<_> = (device.gids().iter().enumerate())
        .map(|(index, entry)| json!({ "index": index, "gid": entry.gid, "type": protocol(entry.kind) }))
        .collect();
    let (chip, fabric) = (device.profile()?, device.fabric()?.path().display().to_string());
    Ok(json!({
        "name": device.name(),
        "chip": chip.name(),
        "vendor_id": Profile::VENDOR_ID,
        "part_id": chip.part_id(),
        "port": { "number": PORT, "mtu": device.mtu().bytes(), "netdev": netdev, "gids": gids },
        "limits": device.limits(),
        "fabric": { "path": fabric, "other_devices": device.neighbours()? },
    }))
}

fn print(device: &Device, netdev: Option<String>, out: &mut impl Write) -> Result<()> {
    let (name, chip, fabric) =
        (device.name(), device.profile()?, device.fabric()?.path().display());
    let (vendor, part, mtu) = (Profile::VENDOR_ID, chip.part_id(), device.mtu().bytes());
    writeln!(out, "{name}")?;
    writeln!(out, "  chip    {chip}, emulated (vendor {vendor:#x}, part {part:#x})")?;
    writeln!(out, "  fabric  {fabric}")?;
    writeln!(out, "          other devices open on it: {}", device.neighbours()?)?;
    let on = netdev.map(|name| format!(", on {name}")).unwrap_or_default();
    writeln!(out, "  port {PORT}  RC and UD, MTU {mtu}{on}")?;
    for (index, entry) in device.gids().iter().enumerate() {
        writeln!(out, "          GID {index}  {}  {}", protocol(entry.kind), entry.gid)?;
    }
    let limits = serde_json::to_value(device.limits())?;
    for (index, (limit, value)) in limits.as_object().into_iter().flatten().enumerate() {
        writeln!(out, "  {:<8}{limit:<15}{value}", if index == 0 { "limits" } else { "" })?;
    }
    Ok(())
}
