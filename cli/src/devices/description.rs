//! What `bnxt-re devices` says of one open device, as JSON or as text.

use anyhow::Result;
use bnxt_re::{Atomicity, Device, Features, Gid, GidType, Limits, LinkLayer, Profile};
use serde::Serialize;
use std::io::Write;

#[derive(Serialize)]
pub struct Description {
    name: String,
    emulated: bool,
    #[serde(flatten)]
    emulation: Option<Emulation>,
    port: Port,
    features: Features,
    limits: Limits,
}

#[derive(Serialize)]
struct Emulation {
    chip: &'static str,
    vendor_id: u32,
    part_id: u32,
    fabric: Fabric,
}

#[derive(Serialize)]
struct Fabric {
    path: String,
    other_devices: usize,
}

#[derive(Serialize)]
struct Port {
    number: u8,
    up: bool,
    link_layer: LinkLayer,
    lid: u16,
    mtu: u32,
    netdev: Option<String>,
    /// The GID that the device gives to its peers.
    gid_index: u8,
    gids: Vec<Slot>,
}

#[derive(Serialize)]
struct Slot {
    index: u8,
    gid: Gid,
    #[serde(rename = "type")]
    protocol: &'static str,
}

fn protocol(kind: GidType) -> &'static str {
    match kind {
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
        _ => "InfiniBand",
    }
}

/// The interface of a real device's GID.
fn netdev_in_sysfs(device: &Device) -> Option<String> {
    let (name, port, index) = (device.name(), device.port(), device.gid_index());
    let path = format!("/sys/class/infiniband/{name}/ports/{port}/gid_attrs/ndevs/{index}");
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

impl Emulation {
    fn of(device: &Device) -> Result<Self> {
        let (chip, path) = (device.profile()?, device.fabric()?.path().display().to_string());
        Ok(Self {
            chip: chip.name(),
            vendor_id: Profile::VENDOR_ID.into(),
            part_id: chip.part_id().into(),
            fabric: Fabric { path, other_devices: device.neighbours()? },
        })
    }
}

impl Description {
    /// `netdev` is the interface of an emulated device's address.
    pub fn of(device: &Device, netdev: Option<String>) -> Result<Self> {
        let emulated = device.is_emulated();
        let used = (0..=u8::MAX).zip(device.gids()).filter(|(_, it)| !it.gid.is_unspecified());
        let gids = used.map(|(index, it)| Slot { index, gid: it.gid, protocol: protocol(it.kind) });
        Ok(Self {
            name: device.name().into(),
            emulated,
            emulation: emulated.then(|| Emulation::of(device)).transpose()?,
            port: Port {
                number: device.port(),
                up: device.is_port_up(),
                link_layer: device.link_layer(),
                lid: device.lid(),
                mtu: device.mtu().bytes(),
                netdev: if emulated { netdev } else { netdev_in_sysfs(device) },
                gid_index: device.gid_index(),
                gids: gids.collect(),
            },
            features: device.features(),
            limits: device.limits(),
        })
    }

    pub fn is_real_port(&self, name: &str, number: Option<u8>) -> bool {
        !self.emulated && self.name == name && Some(self.port.number) == number
    }

    pub fn print(&self, out: &mut impl Write) -> Result<()> {
        writeln!(out, "{}", self.name)?;
        match &self.emulation {
            None => writeln!(out, "  driver  libibverbs")?,
            Some(Emulation { chip, vendor_id, part_id, fabric }) => {
                writeln!(
                    out,
                    "  chip    {chip}, emulated (vendor {vendor_id:#x}, part {part_id:#x})"
                )?;
                writeln!(out, "  fabric  {}", fabric.path)?;
                writeln!(out, "          other devices open on it: {}", fabric.other_devices)?;
            }
        }
        self.port.print(out)?;
        writeln!(out, "  has     {}", self.services().join(", "))?;
        let limits = serde_json::to_value(self.limits)?;
        for (index, (limit, value)) in limits.as_object().into_iter().flatten().enumerate() {
            writeln!(out, "  {:<8}{limit:<15}{value}", if index == 0 { "limits" } else { "" })?;
        }
        Ok(())
    }

    fn services(&self) -> Vec<&'static str> {
        let Features { atomics, windows_1, windows_2, .. } = self.features;
        let all = [
            ("RC", true),
            ("UD", true),
            ("SRQs", self.limits.max_srq != 0),
            ("atomics within the device", atomics == Atomicity::Device),
            ("global atomics", atomics == Atomicity::Global),
            ("type 1 windows", windows_1),
            ("type 2 windows", windows_2),
        ];
        all.into_iter().filter_map(|(service, is_there)| is_there.then_some(service)).collect()
    }
}

impl Port {
    fn print(&self, out: &mut impl Write) -> Result<()> {
        let Self { number, link_layer, lid, mtu, .. } = self;
        let state = if self.up { "up" } else { "down" };
        let lid = if *link_layer == LinkLayer::InfiniBand {
            format!(", LID {lid:#x}")
        } else {
            String::new()
        };
        let on = self.netdev.as_ref().map(|name| format!(", on {name}")).unwrap_or_default();
        writeln!(out, "  port {number}  {link_layer}, {state}{lid}, MTU {mtu}{on}")?;
        for Slot { index, gid, protocol } in &self.gids {
            let mark = if *index == self.gid_index { "  (chosen)" } else { "" };
            writeln!(out, "          GID {index}  {protocol}  {gid}{mark}")?;
        }
        Ok(())
    }
}
