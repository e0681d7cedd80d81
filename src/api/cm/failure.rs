//! Why a listener or a connection was not made, or has ended.

use crate::Device;
use bnxt_re_backend::Error;
use bnxt_re_cm::RejectReason;
use nix::errno::Errno;
use std::net::SocketAddr;

#[derive(Clone, Debug)]
pub enum Failure {
    /// This call of rdma_cm has failed.
    Call(&'static str, Errno),
    /// The QP has refused the path or the other attributes of this handshake, with this message.
    Modify(Errno, String),
    Unbound(Errno),
    Unresolved(Errno),
    /// The address belongs to this other device and port.
    OtherDevice(String, u8),
    Rejected(RejectReason, Vec<u8>),
    Unanswered,
    /// The other end has given up in the middle of the handshake.
    Withdrawn,
    Disconnected,
    DeviceRemoved,
}

/// What the program was doing, and with which address.
#[derive(Clone, Copy)]
pub enum Action {
    Listen(SocketAddr),
    Connect(SocketAddr),
    Accept(SocketAddr),
}

impl Failure {
    /// How far the attempt came. Of several addresses, the one that came furthest is reported.
    pub fn progress(&self) -> u8 {
        match self {
            Self::Rejected(RejectReason::CONSUMER, _) => 4,
            Self::Rejected(..) | Self::Withdrawn | Self::Unbound(Errno::EADDRINUSE) => 3,
            Self::Unanswered => 2,
            Self::OtherDevice(..) => 1,
            _ => 0,
        }
    }

    pub fn into_error(self, action: Action, device: &Device) -> Error {
        let (errno, cause) = match (self, action) {
            (Self::Rejected(RejectReason::CONSUMER, private_data), Action::Connect(peer)) => {
                return Error::Rejected { peer: peer.into(), private_data };
            }
            (Self::Rejected(..), Action::Accept(_)) => Self::Withdrawn.explain(device),
            (Self::Unbound(errno), Action::Connect(_)) => {
                (errno, format!("the source cannot be bound: {}", why_unbound(errno, device)))
            }
            (failure, _) => failure.explain(device),
        };
        let reason = match action {
            Action::Listen(address) => format!("cannot listen at {address}: {cause}"),
            Action::Connect(peer) => format!("cannot connect to {peer}: {cause}"),
            Action::Accept(peer) => format!("cannot accept {peer}: {cause}"),
        };
        Error::Connection { errno: errno as i32, reason }
    }

    fn explain(self, device: &Device) -> (Errno, String) {
        let (name, own) = (device.name(), device.gid().to_canonical());
        match self {
            Self::Call(call, errno) => (errno, format!("{call} failed: {}", errno.desc())),
            Self::Modify(errno, message) => (errno, message),
            Self::Unbound(errno) => (errno, why_unbound(errno, device)),
            Self::Unresolved(errno @ Errno::ETIMEDOUT) => (
                errno,
                format!(
                    "its address was not resolved in time. That host, or {name}'s port, is down"
                ),
            ),
            Self::Unresolved(errno) => {
                let advice = match device.is_emulated() && own.is_loopback() {
                    true => ". To reach other hosts, give the device an address in BNXT_RE_ADDRESS",
                    false => "",
                };
                (errno, format!("no route leads there from {name}, which is at {own}{advice}"))
            }
            Self::OtherDevice(other, port) => (
                Errno::ENODEV,
                format!(
                    "that address leads to port {port} of {other}, but the program has opened port \
                     {} of {name}, which is at {own}",
                    device.port()
                ),
            ),
            Self::Rejected(reason, _) => (Errno::ECONNREFUSED, why_rejected(reason, device)),
            Self::Unanswered => (
                Errno::ETIMEDOUT,
                "it did not answer in time. Its program is stopped, busy or not running, or the \
                 network drops RDMA packets"
                    .into(),
            ),
            Self::Withdrawn => (Errno::ECONNABORTED, "it has given up, or exited".into()),
            Self::Disconnected => (Errno::ENOTCONN, "the connection has ended".into()),
            Self::DeviceRemoved => (Errno::ENODEV, format!("{name} has been removed")),
        }
    }
}

fn why_unbound(errno: Errno, device: &Device) -> String {
    match errno {
        Errno::EADDRINUSE => "another rdma_cm listener or connection has the port".into(),
        Errno::EACCES => "a port below 1024 needs CAP_NET_BIND_SERVICE".into(),
        Errno::EADDRNOTAVAIL | Errno::ENODEV => format!(
            "no RDMA device of this host has that address. {} is at {}",
            device.name(),
            device.gid().to_canonical()
        ),
        _ => errno.desc().into(),
    }
}

fn why_rejected(reason: RejectReason, device: &Device) -> String {
    match reason {
        RejectReason::INVALID_SERVICE_ID => {
            let place =
                if device.is_emulated() { ", on the same fabric if it is local" } else { "" };
            format!("nobody listens on that rdma_cm port. Start the server first{place}")
        }
        RejectReason::INVALID_MTU => format!(
            "its port cannot take an MTU of {}. Give both interfaces the same MTU",
            device.mtu().bytes()
        ),
        RejectReason::NO_RESOURCES => "it is short of memory or descriptors".into(),
        RejectReason::STALE => "it still has an earlier connection with this QP's number".into(),
        RejectReason(code) => format!("its host refused, with InfiniBand's reason {code}"),
    }
}
