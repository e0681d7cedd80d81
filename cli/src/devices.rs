//! `bnxt-re devices`: what a program gets when it opens the device.

use anyhow::Result;
use bnxt_re::{Device, GidType, Profile};
use bnxt_re_emulator::transport::roce::Interface;
use serde_json::json;
use std::io::Write;

const PORT: u8 = 1;

fn protocol(kind: GidType) -> &'static str {
    match kind {
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
    }
}

/// Opens the device on the user's fabric, and describes it.
pub fn run(as_json: bool, out: &mut impl Write) -> Result<()> {
    let device = Device::open()?;
    let (name, chip, fabric) = (device.name(), device.profile(), device.fabric().path().display());
    let (vendor, part, mtu) = (Profile::VENDOR_ID, chip.part_id(), device.mtu().bytes());
    let others = device.neighbours()?;
    let limits = serde_json::to_value(device.limits())?;
    let netdev = Interface::from_env()?.map(|interface| interface.name);
    let gids = device.gids().iter().enumerate();

    if as_json {
        let gids: Vec<_> = gids
            .map(|(index, entry)| {
                json!({ "index": index, "gid": entry.gid, "type": protocol(entry.kind) })
            })
            .collect();
        let description = json!({
            "name": name,
            "chip": chip.name(),
            "vendor_id": vendor,
            "part_id": part,
            "port": { "number": PORT, "mtu": mtu, "netdev": netdev, "gids": gids },
            "limits": limits,
            "fabric": { "path": fabric.to_string(), "other_devices": others },
        });
        return Ok(writeln!(out, "{:#}", json!([description]))?);
    }

    writeln!(out, "{name}")?;
    writeln!(out, "  chip    {chip}, emulated (vendor {vendor:#x}, part {part:#x})")?;
    writeln!(out, "  fabric  {fabric}")?;
    writeln!(out, "          other devices open on it: {others}")?;
    let on = netdev.map(|name| format!(", on {name}")).unwrap_or_default();
    writeln!(out, "  port {PORT}  RC and UD, MTU {mtu}{on}")?;
    for (index, entry) in gids {
        writeln!(out, "          GID {index}  {}  {}", protocol(entry.kind), entry.gid)?;
    }
    for (index, (limit, value)) in limits.as_object().into_iter().flatten().enumerate() {
        writeln!(out, "  {:<8}{limit:<15}{value}", if index == 0 { "limits" } else { "" })?;
    }
    Ok(())
}
