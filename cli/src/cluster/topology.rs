//! The names and addresses of a cluster's hosts and NICs.

use anyhow::{Result, anyhow};
pub use bnxt_re_backend::host_name;
use std::net::Ipv4Addr;

/// RFC 2544 sets 198.18.0.0/15 aside for testing networks.
const NETWORK: [u8; 2] = [198, 18];

/// How many hosts there are, and how many NICs each has.
#[derive(Clone, Copy)]
pub struct Topology {
    pub hosts: usize,
    pub devices: u8,
}

/// One NIC of one host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nic {
    pub host: usize,
    pub device: u8,
}

/// The host that has this address, in a cluster that is large enough.
pub fn host_at(address: Ipv4Addr) -> Option<usize> {
    let [network @ .., _, last] = address.octets();
    usize::from(last).checked_sub(1).filter(|_| network == NETWORK)
}

impl Nic {
    pub const PREFIX_LENGTH: u8 = 24;

    /// The router's interface on a switch, which has the subnet's last address.
    pub fn gateway(device: u8) -> Self {
        Self { host: 253, device }
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(NETWORK[0], NETWORK[1], self.device, self.host as u8 + 1)
    }

    /// A locally administered address that ends with the IP address, as in a capture.
    pub fn mac(self) -> Vec<u8> {
        [&[2, 0][..], &self.address().octets()].concat()
    }

    pub fn interface(self) -> String {
        format!("eth{}", self.device)
    }

    /// The names that resolve to its address. A host's own name is that of its first NIC.
    pub fn names(self) -> impl Iterator<Item = String> {
        let host = host_name(self.host);
        let own = format!("{host}-{}", self.interface());
        (self.device == 0).then_some(host).into_iter().chain([own])
    }
}

impl Topology {
    /// The prefix that covers every switch.
    pub const PREFIX_LENGTH: u8 = 16;

    pub fn has_router(self) -> bool {
        self.devices > 1
    }

    pub fn nics_of(self, host: usize) -> impl Iterator<Item = Nic> + Clone {
        (0..self.devices).map(move |device| Nic { host, device })
    }

    pub fn nics(self) -> impl Iterator<Item = Nic> {
        (0..self.hosts).flat_map(move |host| self.nics_of(host))
    }

    /// The other NICs on the same switch.
    pub fn neighbours(self, nic: Nic) -> impl Iterator<Item = Nic> {
        (0..self.hosts).filter(move |&host| host != nic.host).map(move |host| Nic { host, ..nic })
    }

    /// The host that has this name or address.
    pub fn find(self, word: &str) -> Result<usize> {
        let is_named =
            |nic: &Nic| nic.names().any(|name| name == word) || word.parse() == Ok(nic.address());
        self.nics().find(is_named).map(|nic| nic.host).ok_or_else(|| {
            anyhow!("there is no host {word:?}; the cluster has {}", range(self.hosts, host_name))
        })
    }
}

/// "only host0", or "host0 to host2".
pub fn range(count: usize, name: impl Fn(usize) -> String) -> String {
    match count {
        1 => format!("only {}", name(0)),
        _ => format!("{} to {}", name(0), name(count - 1)),
    }
}
