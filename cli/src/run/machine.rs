//! The devices that a program will see, and the variables that give them to it.

use super::{library, openshmem};
use crate::arguments::{self, profile};
use anyhow::Result;
use bnxt_re::{Device, Fabric, Profile};
use bnxt_re_emulator::transport::roce::{Addresses, Interface, UdpHost};
use clap::{Args, ValueEnum};
use std::ffi::OsString;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

pub type Variables = Vec<(&'static str, OsString)>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Driver {
    /// This project's driver
    Native,
    /// Broadcom's provider from the installed rdma-core, unmodified
    Stock,
}

/// The devices that the program will see.
#[derive(Args)]
pub struct Machine {
    /// Join this fabric, by name or by path, and not the user's default one
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
    /// Speak RoCEv2 to other hosts from this IPv4 or IPv6 address. Repeat it for one NIC each
    #[arg(long, value_name = "IP", value_parser = Interface::parse, value_delimiter = ',')]
    address: Vec<IpAddr>,
    /// How many NICs there are [env: BNXT_RE_DEVICES] [default: 1, or one for each address]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    devices: Option<u8>,
    /// The chip: thor or thor2
    #[arg(long, env = Device::PROFILE_VARIABLE, default_value = "thor", value_parser = profile)]
    profile: Profile,
    /// What writes the WQEs and reads the CQEs
    #[arg(long, env = "BNXT_RE_DRIVER", default_value = "native")]
    driver: Driver,
}

/// A sanitizer's options variable, with one option prepended. The user's options take precedence.
fn sanitizer_options(variable: &'static str, ours: &str) -> (&'static str, OsString) {
    let mut options = OsString::from(format!("{ours}:"));
    options.push(std::env::var_os(variable).unwrap_or_default());
    (variable, options)
}

impl Machine {
    pub(super) fn fabric(&self) -> Result<Fabric> {
        arguments::fabric(self.fabric.as_deref())
    }

    pub(super) fn has_nic_options(&self) -> bool {
        !self.address.is_empty() || self.devices.is_some()
    }

    pub(super) fn has_chip_options(&self) -> bool {
        self.driver != Driver::Native || self.profile != Profile::default()
    }

    pub(super) fn addresses(&self) -> Result<Addresses> {
        Ok(match self.address[..] {
            [] => Addresses::from_env()?,
            _ => Addresses::new(self.address.clone())?,
        })
    }

    /// How many NICs there are. A cluster ignores the addresses in the environment.
    pub(super) fn devices(&self, is_cluster: bool) -> Result<u8> {
        let asked = match self.devices {
            // Several `--address` options override the variable, as `--devices` does.
            None if self.address.len() < 2 => Addresses::devices_from_env()?,
            given => given.map(usize::from),
        };
        let addresses = if is_cluster { Addresses::default() } else { self.addresses()? };
        Ok(addresses.device_count(asked)? as u8)
    }

    /// The settings that are the same on every host.
    pub(super) fn shared_variables(&self, devices: u8) -> Result<Variables> {
        let driver = if self.driver == Driver::Stock { "stock" } else { "native" };
        let mut variables = vec![
            ("LD_PRELOAD", library::preload_list(&library::unpack()?)),
            (Device::PROFILE_VARIABLE, self.profile.name().into()),
            (Addresses::DEVICES_VARIABLE, devices.to_string().into()),
            ("BNXT_RE_DRIVER", driver.into()),
            // AddressSanitizer would refuse to start after a preloaded library.
            sanitizer_options("ASAN_OPTIONS", "verify_asan_link_order=0"),
            // ThreadSanitizer would kill a `fork` child that opens a device, which starts a thread.
            sanitizer_options("TSAN_OPTIONS", "die_after_fork=0"),
        ];
        variables.extend(openshmem::defaults());
        Ok(variables)
    }

    /// The settings that put the devices on a fabric and a network. A cluster has its own.
    pub(super) fn placement(&self, fabric: &Fabric) -> Result<Variables> {
        let mut variables = vec![(Fabric::VARIABLE, fabric.path().into())];
        let addresses = self.addresses()?;
        if !addresses.all().is_empty() {
            // Check here, since most programs would report only that the device did not open.
            addresses.all().iter().try_for_each(|&address| UdpHost::check(fabric, address))?;
            variables.push((Addresses::VARIABLE, addresses.to_string().into()));
        }
        Ok(variables)
    }
}

/// Prints the settings as commands for a shell.
pub fn print_environment(machine: &Machine, out: &mut impl Write) -> Result<()> {
    let shared = machine.shared_variables(machine.devices(false)?)?;
    for (name, value) in [shared, machine.placement(&machine.fabric()?)?].concat() {
        let quoted = shlex::bytes::try_quote(value.as_bytes())?;
        out.write_all(&[b"export ", name.as_bytes(), b"=", &quoted, b"\n"].concat())?;
    }
    Ok(())
}
