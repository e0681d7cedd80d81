//! The device's address, and the network interface that has it.

use bnxt_re_backend::{Error, Gid, Mtu, OsContext, Result, gid_of};
use bnxt_re_os::interface_mtu;
use nix::errno::Errno;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_indextoname, if_nametoindex};
use std::ffi::CString;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

/// What Linux sets aside for a RoCE packet's headers, so that both choose the same MTU.
const HEADER_ROOM: u32 = 96;

/// An address of this host, and the interface that has it.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The address.
    pub address: IpAddr,
    /// The interface's name.
    pub name: String,
    /// The interface's index.
    pub index: u32,
    /// The largest path MTU whose packets fit the interface.
    pub mtu: Mtu,
}

/// What can change about a device's interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InterfaceState {
    /// `IFF_UP`.
    pub is_enabled: bool,
    /// `IFF_LOWER_UP`.
    pub has_carrier: bool,
    /// Whether it has the device's address.
    pub has_address: bool,
    /// Its MAC address.
    pub mac: [u8; 6],
    /// For a bond, how many failovers its monitor has seen.
    pub failovers: u64,
}

impl InterfaceState {
    /// The state of a device that has no interface to follow.
    pub const WORKING: Self =
        Self { is_enabled: true, has_carrier: true, has_address: true, mac: [0; 6], failovers: 0 };

    pub(super) fn with_flags(self, flags: InterfaceFlags) -> Self {
        let has_carrier = flags.contains(InterfaceFlags::IFF_LOWER_UP);
        Self { is_enabled: flags.contains(InterfaceFlags::IFF_UP), has_carrier, ..self }
    }

    /// Whether the port on it is active.
    pub fn is_up(self) -> bool {
        self.is_enabled && self.has_carrier
    }
}

/// An address may be labelled as an alias, such as eth0:1.
fn name_of(entry: &InterfaceAddress) -> &str {
    entry.interface_name.split(':').next().unwrap_or_default()
}

/// Loopback answers to all of 127.0.0.0/8.
fn is_implicit(address: IpAddr) -> bool {
    address.is_ipv4() && address.is_loopback()
}

fn address_of(entry: &InterfaceAddress) -> Option<IpAddr> {
    let address = entry.address?;
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

impl Interface {
    /// Parses an IP address, which may be in brackets.
    pub fn parse(text: &str) -> Result<IpAddr> {
        let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
        bare.parse().map(|address: IpAddr| address.to_canonical()).map_err(|_| {
            Error::Invalid(format!(
                "{text:?} is not an IP address, such as 192.0.2.1 or 2001:db8::1"
            ))
        })
    }

    /// Finds the interface that has this address.
    pub fn with(address: IpAddr) -> Result<Self> {
        let address = address.to_canonical();
        let invalid = |why| Err(Error::Invalid(format!("the device cannot have {address}: {why}")));
        let all: Vec<_> = getifaddrs().in_order_to("list this host's addresses")?.collect();
        let working = InterfaceFlags::IFF_LOOPBACK | InterfaceFlags::IFF_UP;
        let Some(loopback) = all.iter().find(|entry| entry.flags.contains(working)) else {
            return invalid("the loopback interface is down, and processes share a port through it; run `ip link set lo up`".into());
        };
        let listed = all.iter().find(|entry| address_of(entry) == Some(address));
        let Some(entry) = listed.or(is_implicit(address).then_some(loopback)) else {
            let known: Vec<_> =
                all.iter().filter_map(address_of).map(|it| it.to_string()).collect();
            return invalid(format!(
                "it is not an address of this host, which has {}",
                known.join(", ")
            ));
        };
        let name = name_of(entry).to_owned();
        let ask = || -> std::io::Result<_> {
            let name = CString::new(&*name)?;
            Ok((if_nametoindex(&*name)?, interface_mtu(UnixDatagram::unbound()?.as_fd(), &name)?))
        };
        let (index, bytes) = ask().in_order_to(format_args!("inspect the interface {name}"))?;
        match Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() + HEADER_ROOM <= bytes) {
            Some(mtu) => Ok(Self { address, name, index, mtu }),
            None => invalid(format!(
                "the MTU of {name} is {bytes}, and RoCE needs {}",
                Mtu::B256.bytes() + HEADER_ROOM
            )),
        }
    }

    /// Asks the kernel for the present state. An interface that has been deleted is down.
    pub fn state(&self) -> std::io::Result<InterfaceState> {
        let mut state =
            InterfaceState { has_address: is_implicit(self.address), ..Default::default() };
        // It may have been renamed.
        let name = match if_indextoname(self.index) {
            Err(Errno::ENXIO | Errno::ENODEV) => return Ok(state),
            name => name?,
        };
        for entry in getifaddrs()?.filter(|entry| name_of(entry).as_bytes() == name.as_bytes()) {
            state = state.with_flags(entry.flags);
            state.has_address |= address_of(&entry) == Some(self.address);
            let mac = entry.address.and_then(|address| address.as_link_addr()?.addr());
            state.mac = mac.unwrap_or(state.mac);
        }
        Ok(state)
    }

    /// The address as a GID.
    pub fn gid(&self) -> Gid {
        gid_of(self.address)
    }
}
