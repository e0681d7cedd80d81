//! `bnxt-re devices`: what a program gets when it opens each device.

mod description;

use crate::arguments::Nics;
use anyhow::Result;
use bnxt_re::{Device, DeviceInfo};
use bnxt_re_emulator::transport::roce::{Addresses, Interface};
use description::Description;
use serde_json::{Value, json};
use std::io::Write;

/// Which devices to describe, and how.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    nics: Nics,
    /// Also describe every other port of the machine's real NICs
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A port of a real NIC. Its number is unknown if this process cannot open the NIC.
struct RealPort {
    name: String,
    number: Option<u8>,
}

impl RealPort {
    /// Those of the machine. It has none if it lacks libibverbs.
    fn all() -> Vec<Self> {
        let ports = |DeviceInfo { name, ports, .. }| {
            let numbers = ports.iter().map(|port| Some(port.number));
            let numbers = numbers.chain(ports.is_empty().then_some(None));
            numbers.map(|number| Self { name: name.clone(), number }).collect::<Vec<_>>()
        };
        Device::list().unwrap_or_default().into_iter().flat_map(ports).collect()
    }

    /// As `BNXT_RE_NIC` takes it.
    fn setting(&self) -> String {
        self.number.map_or(self.name.clone(), |number| format!("{}:{number}", self.name))
    }
}

fn open_real(setting: &str) -> Result<Description> {
    Description::of(&Device::builder().nic(setting).open()?, None)
}

/// Opens each device on the user's fabric in turn.
fn emulated() -> Result<Vec<Description>> {
    let addresses = Addresses::from_env()?;
    let describe = |number| {
        let device = Device::builder().number(number as u8).open()?;
        let interface = addresses.of_device(number)?.map(Interface::with).transpose()?;
        Description::of(&device, interface.map(|interface| interface.name))
    };
    (0..Device::count_from_env()?).map(describe).collect()
}

/// Describes the devices that are chosen, and then names or describes the machine's others.
pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let chosen = match &options.nics.names()?[..] {
        [] => emulated()?,
        names => names.iter().map(|name| open_real(name)).collect::<Result<_>>()?,
    };
    let mut others = if options.all || !options.json { RealPort::all() } else { Vec::new() };
    others.retain(|other| !chosen.iter().any(|it| it.is_real_port(&other.name, other.number)));
    let described = others.iter().filter(|_| options.all).map(|it| (it, open_real(&it.setting())));
    if options.json {
        let others = described.map(|(port, description)| match description {
            Ok(description) => json!(description),
            Err(error) => json!({
                "name": port.name,
                "emulated": false,
                "port": { "number": port.number },
                "error": format!("{error:#}"),
            }),
        });
        let all: Value = chosen.iter().map(|it| json!(it)).chain(others).collect();
        return Ok(writeln!(out, "{all:#}")?);
    }
    chosen.iter().try_for_each(|description| description.print(out))?;
    for (port, description) in described {
        match description {
            Ok(description) => description.print(out)?,
            Err(error) => writeln!(out, "{}\n  unusable: {error:#}", port.setting())?,
        }
    }
    if !options.all && !others.is_empty() {
        let settings: Vec<_> = others.iter().map(RealPort::setting).collect();
        writeln!(out, "\nThis machine also has {}.", settings.join(", "))?;
        writeln!(out, "--all describes each port, and BNXT_RE_NIC chooses one.")?;
    }
    Ok(())
}
