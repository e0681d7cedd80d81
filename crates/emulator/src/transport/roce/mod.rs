//! RoCEv2: the packet format, and the [`Host`] and [`Port`] traits through which packets travel.
//!
//! The `roce` feature adds the real network ([`UdpHost`]) and pcap files ([`Capture`]). Without it
//! both types have no values, and their constructors fail with `Error::Unsupported`. The packet
//! format is always there, because fault rules on packets use it within a fabric.

mod addresses;
mod batch;
#[cfg(feature = "roce")]
mod capture;
#[cfg(not(feature = "roce"))]
mod disabled;
mod header;
pub mod icrc;
mod interface;
mod port;
#[cfg(feature = "roce")]
mod udp;

pub use addresses::Addresses;
pub use batch::{Batch, Entry, IpUdpFields};
#[cfg(not(feature = "roce"))]
pub use disabled::{Capture, UdpHost};
pub use header::{Header, Operation, Syndrome};
pub use interface::{Interface, InterfaceState};
pub use port::{DEFAULT_RECEIVE_BUFFER, Host, InterfaceMonitor, Port};
#[cfg(feature = "roce")]
pub use {capture::Capture, udp::Sender, udp::UdpHost};

use crate::fabric::Fabric;
use bnxt_re_backend::Result;
use std::sync::Arc;

/// RoCEv2's UDP destination port.
pub const UDP_PORT: u16 = 4791;

impl UdpHost {
    /// Takes the address that [`Addresses::VARIABLE`] gives a NIC, if that is set.
    pub fn from_env(fabric: &Fabric, device: usize) -> Result<Option<Arc<dyn Host>>> {
        let address = Addresses::from_env()?.of_device(device)?;
        address.map(|address| Self::start(fabric, address)).transpose()
    }
}
