//! Choosing how a device is opened.

use super::Device;
use super::real_devices::RealOptions;
use bnxt_re_backend::{Error, Identity, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::outputs::{env_path, env_switch};
use bnxt_re_emulator::transport::roce::{Addresses, UdpHost};
use bnxt_re_emulator::{NicConfig, Outputs};
use bnxt_re_hw::Profile;
use bnxt_re_verbs::GidChoice;
use std::path::PathBuf;

/// Settings for opening a [`Device`]. What is not set comes from the environment, as
/// `bnxt-re run` leaves it.
///
/// It opens a real device if [`Self::nic`] names one. So it does if [`Device::NIC_VARIABLE`] names one,
/// unless it has been given a fabric or a profile. Otherwise it opens the emulator.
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
    real: RealOptions,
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
    /// How many NICs the environment gives: those in `BNXT_RE_NIC`, or else `BNXT_RE_DEVICES`, or else one
    /// for each address in `BNXT_RE_ADDRESS`, or else one. [`DeviceBuilder::number`] chooses among them.
    pub fn count_from_env() -> Result<usize> {
        match Self::nics_from_env()?.len() {
            0 => Addresses::from_env()?.device_count(Addresses::devices_from_env()?),
            count => Ok(count),
        }
    }
}

impl DeviceBuilder {
    /// Opens the real device that has this name in [`Device::list`]. The name may end in a port, as in
    /// `mlx5_0:2`.
    pub fn nic(mut self, name: impl Into<String>) -> Self {
        self.real.nic = Some(name.into());
        self
    }

    /// Opens a real device on this port. By default it takes the first that is active.
    pub fn port(mut self, port: u8) -> Self {
        self.real.port = Some(port);
        self
    }

    /// Gives a real device the GID at this index of its port's table. By default it takes the one that
    /// [`Device::GID_INDEX_VARIABLE`] gives, or else RoCE v2 on an IP address. The emulator ignores it.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.real.gid = Some(GidChoice::Index(index));
        self
    }

    /// Opens the emulator, on this fabric.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Opens the emulator, as this chip.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Takes this entry of [`Device::NIC_VARIABLE`], or names the emulator `bnxt_re` and this number, for
    /// fault rules and reports. It is 0 by default.
    pub fn number(self, number: u8) -> Self {
        Self { number, ..self }
    }

    /// Says which rank of a job it belongs to, for fault rules and reports.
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
    ///
    /// A real device takes the GID that holds this address.
    #[cfg(feature = "roce")]
    pub fn address(mut self, address: impl Into<std::net::IpAddr>) -> Self {
        let address = address.into();
        self.real.gid = Some(GidChoice::Address(bnxt_re_backend::gid_of(address)));
        Self { network: Network::At(address), ..self }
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
        let nic = match self.real.nic.clone() {
            None if self.emulator_setting().is_none() => RealOptions::nic_from_env(self.number)?,
            given => given,
        };
        match nic {
            Some(nic) => self.open_real(&nic),
            None => self.open_emulated(),
        }
    }

    fn emulator_setting(&self) -> Option<&'static str> {
        self.fabric.as_ref().and(Some("a fabric")).or(self.profile.and(Some("a profile")))
    }

    /// Refuses the diagnostics, since a run without them would seem to pass.
    fn open_real(self, nic: &str) -> Result<Device> {
        let asked = self.emulator_setting().or(self.pcap.as_ref().and(Some("packet capture")));
        #[cfg(feature = "diag")]
        let asked = asked.or(self.diagnostics.first_chosen());
        // Under `bnxt-re run`, libibverbs leads to the emulator, which obeys the variables itself.
        let is_preloaded = nic.starts_with("bnxt_re") && env_path("BNXT_RE_DRIVER").is_some();
        let capture = Some("BNXT_RE_PCAP").filter(|name| env_path(name).is_some());
        match asked.or(diagnostic_variable().or(capture).filter(|_| !is_preloaded)) {
            Some(what) => Err(Error::EmulatorOnly(what)),
            None => self.real.open(nic).map(Device::real),
        }
    }

    fn open_emulated(self) -> Result<Device> {
        if let Some(port) = self.real.port.filter(|&port| port != 1) {
            return Err(Error::Invalid(format!("the emulator has one port, and no port {port}")));
        }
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
        nic.map(Device::emulated)
    }
}

/// A variable that asks for the checker, faults or a trace.
fn diagnostic_variable() -> Option<&'static str> {
    let check = Some("BNXT_RE_CHECK").filter(|name| env_switch(name));
    check.or(["BNXT_RE_FAULTS", "BNXT_RE_TRACE"].into_iter().find(|name| env_path(name).is_some()))
}

/// Fails if the environment asks for diagnostics, since a run without them would seem to pass.
#[cfg(not(feature = "diag"))]
fn refuse_diagnostics_in_env() -> Result<()> {
    diagnostic_variable().map_or(Ok(()), |name| {
        Err(Error::Invalid(format!(
            "{name} is set, but bnxt-re was built without the `diag` feature"
        )))
    })
}
