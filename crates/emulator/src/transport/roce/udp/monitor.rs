//! Follows a network interface through rtnetlink's notifications.

use crate::transport::roce::{Interface, InterfaceMonitor, InterfaceState};
use bnxt_re_os::{CloseOnFork, uncancelled};
use netlink_packet_core::{NetlinkBuffer, NlasIterator, parse_u32};
use nix::errno::Errno;
use nix::libc::{
    AF_UNSPEC, IFA_ADDRESS, IFA_LOCAL, IFLA_ADDRESS, IFLA_EVENT, RTM_DELADDR, RTM_DELLINK,
    RTM_NEWADDR, RTM_NEWLINK, RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR, RTMGRP_LINK,
};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use zerocopy::FromBytes;

const IFLA_EVENT_BONDING_FAILOVER: u32 = 3;
/// Each notification is a datagram of its own. A link's has about 1.5 kB.
const MESSAGE_BYTES: usize = 8192;

/// `struct ifinfomsg`.
#[derive(FromBytes)]
#[repr(C)]
struct LinkHeader {
    family: u8,
    _kind: [u8; 3],
    index: u32,
    flags: i32,
    _changed: u32,
}

/// `struct ifaddrmsg`.
#[derive(FromBytes)]
#[repr(C)]
struct AddressHeader {
    _family_to_scope: [u8; 4],
    index: u32,
}

pub struct Rtnetlink {
    socket: CloseOnFork<OwnedFd>,
    interface: Interface,
    state: InterfaceState,
    message: Vec<u8>,
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    Some(NlasIterator::new(attributes).ok()?.find(|it| it.kind_bare() == kind)?.value())
}

impl Rtnetlink {
    pub fn open(interface: &Interface) -> io::Result<Self> {
        let (flags, route) =
            (SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, SockProtocol::NetlinkRoute);
        let socket =
            CloseOnFork::open(|| Ok(socket(AddressFamily::Netlink, SockType::Raw, flags, route)?))?;
        let addresses =
            if interface.address.is_ipv4() { RTMGRP_IPV4_IFADDR } else { RTMGRP_IPV6_IFADDR };
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, (RTMGRP_LINK | addresses) as u32))?;
        // The state is read after subscribing, so that no change is missed.
        let (state, message) = (interface.state()?, vec![0; MESSAGE_BYTES]);
        Ok(Self { socket, interface: interface.clone(), state, message })
    }

    /// The state after a notification, or `None` if that is about something else.
    fn after(&self, message: &[u8]) -> Option<InterfaceState> {
        let message = NetlinkBuffer::new(message).ok()?;
        match message.message_type() {
            RTM_NEWLINK | RTM_DELLINK => self.after_link(message.payload()),
            kind @ (RTM_NEWADDR | RTM_DELADDR) => (self.is_own_address(message.payload())?)
                .then_some(InterfaceState { has_address: kind == RTM_NEWADDR, ..self.state }),
            _ => None,
        }
    }

    fn after_link(&self, payload: &[u8]) -> Option<InterfaceState> {
        let (header, attributes) = LinkHeader::read_from_prefix(payload).ok()?;
        // A bridge reports on its ports under its own family.
        if header.index != self.interface.index || i32::from(header.family) != AF_UNSPEC {
            return None;
        }
        let mut state = self.state.with_flags(InterfaceFlags::from_bits_truncate(header.flags));
        let mac = attribute(attributes, IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
        state.mac = mac.unwrap_or(state.mac);
        let event = attribute(attributes, IFLA_EVENT).and_then(|event| parse_u32(event).ok());
        state.failovers += u64::from(event == Some(IFLA_EVENT_BONDING_FAILOVER));
        // Disabling an interface removes its IPv6 addresses. Linux reports the GID's change before
        // the port's, but notifies of the link first.
        if self.state.is_enabled && !state.is_enabled && self.interface.address.is_ipv6() {
            state.has_address &= self.interface.state().map_or(true, |now| now.has_address);
        }
        Some(state)
    }

    fn is_own_address(&self, payload: &[u8]) -> Option<bool> {
        let (header, attributes) = AddressHeader::read_from_prefix(payload).ok()?;
        let local = attribute(attributes, IFA_LOCAL).or(attribute(attributes, IFA_ADDRESS))?;
        let is_same = match self.interface.address {
            IpAddr::V4(own) => local == own.octets(),
            IpAddr::V6(own) => local == own.octets(),
        };
        Some(is_same && header.index == self.interface.index)
    }

    /// Reads the state afresh, after notifications were lost. Those that are left are older.
    fn resynchronise(&mut self) -> Option<InterfaceState> {
        while recv(self.socket.as_raw_fd(), &mut [], MsgFlags::empty()).is_ok() {}
        Some(InterfaceState { failovers: self.state.failovers, ..self.interface.state().ok()? })
    }
}

impl InterfaceMonitor for Rtnetlink {
    fn state(&self) -> InterfaceState {
        self.state
    }

    fn next_change(&mut self) -> Option<InterfaceState> {
        uncancelled(|| {
            loop {
                let socket = self.socket.as_raw_fd();
                let next = match recv(socket, &mut self.message, MsgFlags::MSG_TRUNC) {
                    Ok(length @ ..=MESSAGE_BYTES) => self.after(&self.message[..length]),
                    Ok(_) | Err(Errno::ENOBUFS) => self.resynchronise(),
                    Err(_) => return None,
                };
                if let Some(next) = next.filter(|&next| next != self.state) {
                    self.state = next;
                    return Some(next);
                }
            }
        })
    }
}

impl AsFd for Rtnetlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
