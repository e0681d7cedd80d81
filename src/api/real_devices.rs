//! The machine's RDMA devices, and the settings that choose one.

use super::Device;
use bnxt_re_backend::{Error, Result};
use bnxt_re_verbs::{Context, DeviceInfo, GidChoice};
use std::sync::Arc;

impl Device {
    /// The environment variable that selects real devices: a name such as `mlx5_0`, a name and a port
    /// such as `mlx5_0:2`, or several of those with commas between them.
    pub const NIC_VARIABLE: &str = "BNXT_RE_NIC";
    /// The environment variable that selects a real device's GID, by its index.
    pub const GID_INDEX_VARIABLE: &str = "BNXT_RE_GID_INDEX";

    /// The machine's RDMA devices, which [`DeviceBuilder::nic`](super::DeviceBuilder::nic) opens. The
    /// emulator is not among them. If libibverbs is not installed, the error says so.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        bnxt_re_verbs::list()
    }

    /// The entries of [`Self::NIC_VARIABLE`]. If there are none, [`Self::open`] opens the emulator.
    pub fn nics_from_env() -> Result<Vec<String>> {
        let list = variable(Self::NIC_VARIABLE);
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let checked = entries.map(|entry| split_port(entry).map(|_| entry.to_owned()));
        checked
            .collect::<Result<_>>()
            .map_err(|error| Error::Invalid(format!("in {}, {error}", Self::NIC_VARIABLE)))
    }
}

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}

fn split_port(nic: &str) -> Result<(&str, Option<u8>)> {
    match nic.split_once(':').map(|(name, port)| (name, port.parse())) {
        None => Ok((nic, None)),
        Some((name, Ok(port))) => Ok((name, Some(port))),
        Some(_) => Err(Error::Invalid(format!(
            "{nic:?} is not a device's name, or a name and a port such as mlx5_0:1"
        ))),
    }
}

/// What a builder's calls have said about a real device.
#[derive(Clone, Debug, Default)]
pub(super) struct RealOptions {
    pub nic: Option<String>,
    pub port: Option<u8>,
    pub gid: Option<GidChoice>,
}

impl RealOptions {
    /// The device that the environment lists for this number, if it lists any.
    pub fn nic_from_env(number: u8) -> Result<Option<String>> {
        let nics = Device::nics_from_env()?;
        match nics.get(usize::from(number)) {
            None if !nics.is_empty() => Err(Error::Invalid(format!(
                "{} lists {} device(s), so there is no device number {number}",
                Device::NIC_VARIABLE,
                nics.len()
            ))),
            nic => Ok(nic.cloned()),
        }
    }

    pub fn open(&self, nic: &str) -> Result<Arc<Context>> {
        let (name, port) = split_port(nic)?;
        Context::open(name, self.port.or(port), self.gid.map_or_else(gid_from_env, Ok)?)
    }
}

fn gid_from_env() -> Result<GidChoice> {
    match variable(Device::GID_INDEX_VARIABLE).as_str() {
        "" => Ok(GidChoice::Best),
        text => text.parse().map(GidChoice::Index).map_err(|_| {
            let name = Device::GID_INDEX_VARIABLE;
            Error::Invalid(format!("{name} is {text:?}, and must be a number from 0 to 255"))
        }),
    }
}
