//! Choosing how a device is opened.

use super::Device;
use bnxt_re_backend::{Identity, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::{Addresses, UdpHost};
use bnxt_re_emulator::{NicConfig, Outputs};
use bnxt_re_hw::Profile;
use std::path::PathBuf;

/// Settings for opening a [`Device`]. What is not set comes from the environment, as
/// `bnxt-re run` leaves it.
#[derive(Clone, Debug, Default)]
#[must_use = "call `open`"]
pub struct DeviceBuilder {
    fabric: Option<Fabric>,
    profile: Option<Profile>,
    number: u8,
    rank: Option<u32>,
    pcap: Option<PathBuf>,
    #[cfg(feature = "diag")]
    pub(super) diagnostics: super::diagnostics::DiagnosticOptions,
    network: Network,
}

/// How a device reaches other hosts.
#[derive(Clone, Debug, Default)]
enum Network {
    #[default]
    FromEnv,
    Absent,
    #[cfg(feature = "roce")]
    At(std::net::IpAddr),
    #[cfg(feature = "test-support")]
    Given(super::test_support::SharedHost),
}

impl Device {
    /// How many NICs the environment gives: `BNXT_RE_DEVICES`, or else one for each address in
    /// `BNXT_RE_ADDRESS`, or else one. [`DeviceBuilder::number`] chooses among them.
    pub fn count_from_env() -> Result<usize> {
        Addresses::from_env()?.device_count(Addresses::devices_from_env()?)
    }
}

impl DeviceBuilder {
    /// Opens it on this fabric.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Makes it this chip.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Names it `bnxt_re` and this number, for fault rules and reports. It is 0 by default.
    pub fn number(self, number: u8) -> Self {
        Self { number, ..self }
    }

    /// Says which rank of a job it belongs to, for the same.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Adds its packets to this file. Requests within the fabric then travel as packets too.
    #[cfg(feature = "roce")]
    pub fn pcap(self, pcap: &super::Pcap) -> Self {
        Self { pcap: Some(pcap.path().into()), ..self }
    }

    /// Gives it one of this host's addresses, where it speaks RoCEv2 on UDP port 4791. By default
    /// it has the one that `BNXT_RE_ADDRESS` lists for its [number](Self::number), and without that
    /// variable nothing listens.
    ///
    /// The devices of one fabric may share an address. RoCE has no authentication, so the network
    /// must be one that you trust.
    #[cfg(feature = "roce")]
    pub fn address(self, address: impl Into<std::net::IpAddr>) -> Self {
        Self { network: Network::At(address.into()), ..self }
    }

    pub(super) fn without_address(self) -> Self {
        Self { network: Network::Absent, ..self }
    }

    /// Puts it on a simulated network.
    #[cfg(feature = "test-support")]
    pub fn host(self, host: super::test_support::SharedHost) -> Self {
        Self { network: Network::Given(host), ..self }
    }

    /// Opens it.
    pub fn open(self) -> Result<Device> {
        #[cfg(feature = "diag")]
        let diagnostics = self.diagnostics.or_from_env()?;
        #[cfg(not(feature = "diag"))]
        refuse_diagnostics_in_env()?;
        let mut identity = Identity::here(self.number);
        identity.rank = self.rank.or(identity.rank);
        let mut outputs = Outputs::from_env();
        outputs.pcap = self.pcap.or(outputs.pcap);
        let fabric = self.fabric.map_or_else(Fabric::from_env, Ok)?;
        let host = match self.network {
            Network::FromEnv => UdpHost::from_env(&fabric, self.number.into())?,
            Network::Absent => None,
            #[cfg(feature = "roce")]
            Network::At(address) => Some(UdpHost::start(&fabric, address)?),
            #[cfg(feature = "test-support")]
            Network::Given(host) => Some(host),
        };
        let config = NicConfig {
            fabric,
            profile: self.profile.map_or_else(Device::profile_from_env, Ok)?,
            identity,
            outputs,
            host,
            // Nothing tells a library of `_exit` or `exec`.
            delays_acks: false,
        };
        #[cfg(feature = "diag")]
        let nic = diagnostics.open(config);
        #[cfg(not(feature = "diag"))]
        let nic = bnxt_re_emulator::Nic::new(config).and_then(bnxt_re_emulator::RunningNic::start);
        nic.map(Device::of)
    }
}

/// Fails if the environment asks for diagnostics, since a run without them would seem to pass.
#[cfg(not(feature = "diag"))]
fn refuse_diagnostics_in_env() -> Result<()> {
    use bnxt_re_emulator::outputs::{env_path, env_switch};
    let check = Some("BNXT_RE_CHECK").filter(|name| env_switch(name));
    let other =
        ["BNXT_RE_FAULTS", "BNXT_RE_TRACE"].into_iter().find(|name| env_path(name).is_some());
    check.or(other).map_or(Ok(()), |name| {
        let reason = format!("{name} is set, but bnxt-re was built without the `diag` feature");
        Err(crate::Error::Invalid(reason))
    })
}
