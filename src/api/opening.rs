//! Choosing how a device is opened.

use super::{Device, Pcap};
use bnxt_re_backend::{Identity, Result};
use bnxt_re_diag::{Diagnostics, Faults, Trace};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::{Host, UdpHost};
use bnxt_re_emulator::{NicConfig, Outputs};
use bnxt_re_hw::Profile;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

/// Settings for opening a [`Device`]. What is not set comes from the environment, as
/// `bnxt-re run` leaves it.
#[derive(Clone, Debug, Default)]
#[must_use = "call `open`"]
pub struct DeviceBuilder {
    fabric: Option<Fabric>,
    profile: Option<Profile>,
    number: u8,
    rank: Option<u32>,
    faults: Option<Faults>,
    trace: Option<PathBuf>,
    pcap: Option<PathBuf>,
    check: bool,
    network: Network,
}

/// How a device reaches other hosts.
#[derive(Clone, Debug, Default)]
enum Network {
    #[default]
    FromEnv,
    Absent,
    At(IpAddr),
    Given(Arc<dyn Host>),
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

    /// Injects these faults from the start.
    pub fn faults(self, faults: Faults) -> Self {
        Self { faults: Some(faults), ..self }
    }

    /// Has it look for bugs that pass by luck, which [`Device::findings`] gives.
    pub fn check(self) -> Self {
        Self { check: true, ..self }
    }

    /// Records its WQEs, doorbells and CQEs in this trace.
    pub fn trace(self, trace: &Trace) -> Self {
        Self { trace: Some(trace.recording().into()), ..self }
    }

    /// Adds its packets to this file. Requests within the fabric then travel as packets too.
    pub fn pcap(self, pcap: &Pcap) -> Self {
        Self { pcap: Some(pcap.path().into()), ..self }
    }

    /// Gives it one of this host's addresses, where it speaks RoCEv2 on UDP port 4791. By default
    /// it has the one in `BNXT_RE_ADDRESS`, and without that nothing listens.
    ///
    /// The devices of one fabric may share an address. RoCE has no authentication, so the network
    /// must be one that you trust.
    pub fn address(self, address: impl Into<IpAddr>) -> Self {
        Self { network: Network::At(address.into()), ..self }
    }

    pub(super) fn without_address(self) -> Self {
        Self { network: Network::Absent, ..self }
    }

    /// Puts it on a network of a test's own making.
    #[doc(hidden)]
    pub fn host(self, host: Arc<dyn Host>) -> Self {
        Self { network: Network::Given(host), ..self }
    }

    /// Opens it.
    pub fn open(self) -> Result<Device> {
        let (mut diagnostics, mut identity) =
            (Diagnostics::from_env()?, Identity::here(self.number));
        identity.rank = self.rank.or(identity.rank);
        diagnostics.check |= self.check;
        if let Some(faults) = self.faults {
            diagnostics.faults = faults;
        }
        diagnostics.trace = self.trace.or(diagnostics.trace);
        let mut outputs = Outputs::from_env();
        outputs.pcap = self.pcap.or(outputs.pcap);
        let fabric = self.fabric.map_or_else(Fabric::from_env, Ok)?;
        let host = match self.network {
            Network::FromEnv => UdpHost::from_env(&fabric)?,
            Network::Absent => None,
            Network::At(address) => Some(UdpHost::start(&fabric, address)?),
            Network::Given(host) => Some(host),
        };
        let config = NicConfig {
            fabric,
            profile: self.profile.map_or_else(Device::profile_from_env, Ok)?,
            identity,
            outputs,
            host,
        };
        diagnostics.open(config).map(Device::of)
    }
}
