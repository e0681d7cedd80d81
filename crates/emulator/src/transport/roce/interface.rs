//! The device's address, and the network interface that has it.

use bnxt_re_backend::{Error, Gid, Mtu, OsContext, Result, gid_of};
use bnxt_re_os::interface_mtu;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};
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
        // Loopback answers to all of 127.0.0.0/8.
        let Some(entry) =
            listed.or((address.is_ipv4() && address.is_loopback()).then_some(loopback))
        else {
            let known: Vec<_> =
                all.iter().filter_map(address_of).map(|it| it.to_string()).collect();
            return invalid(format!(
                "it is not an address of this host, which has {}",
                known.join(", ")
            ));
        };
        // An address may be labelled as an alias, such as eth0:1.
        let name = entry.interface_name.split(':').next().unwrap_or_default().to_owned();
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

    /// The address as a GID.
    pub fn gid(&self) -> Gid {
        gid_of(self.address)
    }
}
