//! Opens UDP sockets on an interface, with the options that RoCEv2 needs.

use super::steering::Program;
use crate::transport::roce::{Interface, UDP_PORT};
use bnxt_re_backend::{Gid, gid_of};
use bnxt_re_os::{CloseOnFork, Setting, set_option};
use nix::errno::Errno;
use nix::libc::{self, IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, connect, socket};
use std::io;
use std::net::{SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

pub type Socket = CloseOnFork<UdpSocket>;

pub const GSO: Setting = (SOL_UDP, libc::UDP_SEGMENT);
pub const GRO: Setting = (SOL_UDP, libc::UDP_GRO);
pub const FLOW_INFO: Setting = (IPPROTO_IPV6, libc::IPV6_FLOWINFO);
/// The hop limit of a packet that has no control message for it.
pub const DEFAULT_HOP_LIMIT: u8 = 64;
/// The kernel caps this at `net.core.rmem_max` or `wmem_max`, and allocates none of it up front.
const BUFFER_BYTES: i32 = 16 << 20;

/// The socket options and control messages of one IP version.
pub struct Family {
    domain: AddressFamily,
    pub hop_limit: Setting,
    pub traffic_class: Setting,
    receiving: &'static [(Setting, i32)],
    sending: &'static [(Setting, i32)],
}

const IPV4: Family = Family {
    domain: AddressFamily::Inet,
    hop_limit: (IPPROTO_IP, libc::IP_TTL),
    traffic_class: (IPPROTO_IP, libc::IP_TOS),
    receiving: &[((IPPROTO_IP, libc::IP_RECVTTL), 1), ((IPPROTO_IP, libc::IP_RECVTOS), 1)],
    sending: &[
        // With this, and while the socket is not connected, IP identifications count from zero.
        ((IPPROTO_IP, libc::IP_MTU_DISCOVER), libc::IP_PMTUDISC_DO),
        ((IPPROTO_IP, libc::IP_TTL), DEFAULT_HOP_LIMIT as i32),
    ],
};

const IPV6: Family = Family {
    domain: AddressFamily::Inet6,
    hop_limit: (IPPROTO_IPV6, libc::IPV6_HOPLIMIT),
    traffic_class: (IPPROTO_IPV6, libc::IPV6_TCLASS),
    receiving: &[
        ((IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT), 1),
        ((IPPROTO_IPV6, libc::IPV6_RECVTCLASS), 1),
        (FLOW_INFO, 1),
        // Other RoCE devices leave the checksum out, as the ICRC covers the packet.
        ((SOL_UDP, libc::UDP_NO_CHECK6_RX), 1),
    ],
    sending: &[
        ((IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER), libc::IPV6_PMTUDISC_DO),
        ((IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS), DEFAULT_HOP_LIMIT as i32),
        ((IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL), 0),
    ],
};

type PortBinder = fn(&Interface, is_first: bool) -> Option<io::Result<OwnedFd>>;

static PORT_BINDER: OnceLock<PortBinder> = OnceLock::new();

impl Interface {
    pub(super) fn family(&self) -> &'static Family {
        if self.address.is_ipv4() { &IPV4 } else { &IPV6 }
    }

    /// The socket address of a port at a GID. A link-local GID gets this interface as its scope.
    pub(super) fn socket_address(&self, gid: Gid, port: u16) -> SocketAddr {
        match gid.to_ipv4_mapped() {
            Some(address) => (address, port).into(),
            None => SocketAddrV6::new(gid, port, 0, self.index).into(),
        }
    }

    fn socket(&self, options: [&[(Setting, i32)]; 2]) -> io::Result<OwnedFd> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(self.family().domain, SockType::Datagram, flags, None)?;
        for &(setting, value) in options.into_iter().flatten() {
            set_option(socket.as_fd(), setting, value)?;
        }
        Ok(socket)
    }

    fn bind(&self, socket: OwnedFd, port: u16) -> io::Result<OwnedFd> {
        // An engine may open its port while the address has been removed.
        let _ = set_option(socket.as_fd(), (IPPROTO_IP, libc::IP_FREEBIND), 1);
        bind(socket.as_raw_fd(), &SockaddrStorage::from(self.socket_address(self.gid(), port)))?;
        Ok(socket)
    }

    /// Makes a socket that shares UDP port 4791 on this address. It does not allocate.
    ///
    /// `is_first` says that the fabric has no such socket yet. The call then fails with
    /// `EADDRINUSE` if any other socket has the port, such as this user's on another fabric.
    pub fn bind_roce_port(&self, is_first: bool) -> io::Result<OwnedFd> {
        let shared =
            [((SOL_SOCKET, libc::SO_REUSEPORT), 1), ((SOL_SOCKET, libc::SO_RCVBUF), BUFFER_BYTES)];
        let socket = self.socket([&shared, self.family().receiving])?;
        // A kernel without UDP GRO delivers packets one by one.
        let _ = set_option(socket.as_fd(), GRO, 1);
        if is_first {
            Program::attach_placeholder(&socket)?;
        }
        self.bind(socket, UDP_PORT)
    }

    /// From now on, calls `binder` in place of [`Self::bind_roce_port`], unless it returns `None`.
    ///
    /// Linux lets only one user's sockets share a port, so a process that changes its user must get
    /// them from one that has not. Only the first call has an effect.
    pub fn delegate_roce_port(binder: PortBinder) {
        PORT_BINDER.get_or_init(|| binder);
    }

    pub(super) fn receiving_socket(&self, is_first: bool) -> io::Result<Socket> {
        CloseOnFork::open(|| {
            let delegated = PORT_BINDER.get().and_then(|binder| binder(self, is_first));
            Ok(delegated.unwrap_or_else(|| self.bind_roce_port(is_first))?.into())
        })
    }

    /// Connecting a UDP socket looks up the route, and sends nothing.
    pub(super) fn has_route(&self, to: Gid) -> bool {
        let to = SockaddrStorage::from(self.socket_address(to, UDP_PORT));
        // If no socket can be opened, a missing route shows up as packet loss instead.
        let Ok(socket) = self.sending_socket() else { return true };
        !matches!(connect(socket.as_raw_fd(), &to), Err(Errno::ENETUNREACH | Errno::EHOSTUNREACH))
    }

    /// The source address of the kernel's route to a GID of this IP version.
    pub(super) fn route_source(&self, to: Gid) -> Option<Gid> {
        let socket = UdpSocket::from(self.socket([&[], &[]]).ok()?);
        socket.connect(self.socket_address(to, UDP_PORT)).ok()?;
        Some(gid_of(socket.local_addr().ok()?.ip()))
    }

    /// A socket on an ephemeral port. It is never read, so its receive buffer is minimal.
    pub(super) fn sending_socket(&self) -> io::Result<Socket> {
        let buffers =
            [((SOL_SOCKET, libc::SO_SNDBUF), BUFFER_BYTES), ((SOL_SOCKET, libc::SO_RCVBUF), 0)];
        let options = [&buffers, self.family().sending];
        CloseOnFork::open(|| Ok(self.bind(self.socket(options)?, 0)?.into()))
    }
}
