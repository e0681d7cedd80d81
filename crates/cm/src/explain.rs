//! Explanations of failed calls and failed connections, for the journal.

use crate::ids::{EventKind, IdEntry, check_source};
use crate::protocol::{PortSpace, RejectReason, State};
use bnxt_re_backend::{Attempt, device_name};
use bnxt_re_emulator::Journal;
use nix::errno::Errno;
use std::net::SocketAddr;

const NO_IPOIB: &str = "a RoCE port has no IPoIB port space. Use RDMA_PS_UDP";
const REMOVED: &str = "a fault rule has removed the device";

/// A call on an id, with the arguments that its explanation needs.
#[derive(Clone, Copy)]
pub enum Call {
    Bind(SocketAddr),
    Listen,
    /// With the source address, if it has the destination's IP version.
    ResolveAddress(Option<SocketAddr>),
    ResolveRoute,
    /// This and the next two have the length of the private data.
    Connect(usize),
    Accept(usize),
    Reject(usize),
    Establish,
    Destroy,
    Other(&'static str),
}

impl Call {
    /// The call's name in librdmacm, and the states in which it is valid.
    fn name_and_states(self) -> (&'static str, &'static [State]) {
        use State::*;
        match self {
            Self::Bind(_) => ("rdma_bind_addr", &[Idle]),
            Self::Listen => ("rdma_listen", &[Bound]),
            Self::ResolveAddress(_) => ("rdma_resolve_addr", &[Idle, Bound]),
            Self::ResolveRoute => ("rdma_resolve_route", &[AddressResolved]),
            Self::Connect(_) => ("rdma_connect", &[RouteResolved]),
            Self::Accept(_) => ("rdma_accept", &[ReqReceived]),
            Self::Reject(_) => ("rdma_reject", &[ReqReceived, ReqSent, RepSent, RepReceived]),
            Self::Establish => ("rdma_establish", &[RepReceived]),
            Self::Destroy => ("rdma_destroy_id", &[]),
            Self::Other(name) => (name, &[]),
        }
    }

    /// Programs search for a free port or a usable address, so a success makes earlier
    /// failures of the same call incidental.
    pub fn note_success(self, journal: &Journal) {
        if matches!(self, Self::Bind(_) | Self::Listen | Self::ResolveAddress(_)) {
            journal.note_success(Attempt::of(self.name_and_states().0));
        }
    }

    /// Explains a failure. `state` is the id's before the call, or `None` for an invalid id.
    pub fn explain(self, errno: Errno, state: Option<State>, journal: &Journal) {
        let (name, valid_in) = self.name_and_states();
        let reason = match (self, errno, state) {
            // The RTU came before `rdma_notify`, which is no mistake.
            (_, Errno::EISCONN, _) => return,
            (.., None) => "the id has been destroyed, or is on another channel".into(),
            (.., Some(State::Removed)) => format!("{REMOVED}, so the id can only be destroyed"),
            (_, Errno::ENETUNREACH, _) => {
                "no route leads to the destination. None does from an interface that is down, or \
                 to an IPv4-mapped address"
                    .into()
            }
            (Self::Bind(at) | Self::ResolveAddress(Some(at)), _, Some(State::Idle)) => {
                why_not_bound(at, errno)
            }
            (Self::Listen, Errno::EADDRINUSE | Errno::EADDRNOTAVAIL, Some(State::Bound)) => {
                "another id shares its port by REUSEADDR, and a listener must have it alone".into()
            }
            (Self::ResolveRoute, Errno::EINVAL, Some(State::AddressResolved)) => {
                "its timeout is 0, which Linux refuses".into()
            }
            (_, Errno::EINVAL, Some(state))
                if !valid_in.is_empty() && !valid_in.contains(&state) =>
            {
                format!(
                    "the id {}, and the call needs one that {}",
                    describe(state),
                    describe(valid_in[0])
                )
            }
            (
                Self::Connect(n @ 1..) | Self::Accept(n @ 1..) | Self::Reject(n @ 1..),
                Errno::EINVAL,
                _,
            ) => {
                format!("its message has no room for {n} bytes of private data. Send fewer")
            }
            (Self::ResolveAddress(_), Errno::EINVAL, _) => {
                "the source and the destination are of different IP versions".into()
            }
            (.., Some(state)) => format!("{}, for an id that {}", errno.desc(), describe(state)),
        };
        journal.misuse(Attempt::of(name), errno as i32, &reason);
    }
}

fn why_not_bound(at: SocketAddr, errno: Errno) -> String {
    let ip = at.ip();
    match (errno, check_source(at, false)) {
        (Errno::EINVAL, Err(Errno::EINVAL)) => format!("{ip} is link-local, and needs a scope id"),
        (Errno::EINVAL, _) => NO_IPOIB.into(),
        (Errno::ENODEV, Ok(()) | Err(Errno::EADDRNOTAVAIL)) => format!("{REMOVED} that has {ip}"),
        (Errno::ENODEV, _) => format!("{ip} is not an address of the interface that is its scope"),
        (Errno::EADDRNOTAVAIL, Err(_)) if ip != ip.to_canonical() => {
            format!("{ip} is IPv4-mapped, which Linux refuses. Use {}", ip.to_canonical())
        }
        (Errno::EADDRNOTAVAIL, Err(_)) => {
            format!("{ip} is not an address of this host. Use 127.0.0.1")
        }
        (Errno::EADDRNOTAVAIL, _) if at.port() == 0 => "every ephemeral port is taken".into(),
        (Errno::EADDRINUSE | Errno::EADDRNOTAVAIL, _) => format!(
            "another id on this fabric holds a port that conflicts with {at}. Choose another \
             port, or another fabric"
        ),
        _ => errno.desc().into(),
    }
}

fn describe(state: State) -> &'static str {
    match state {
        State::Idle => "is new",
        State::Bound => "is bound",
        State::Listening => "is listening",
        State::AddressQuery => "is resolving its address",
        State::AddressResolved => "has resolved its address",
        State::RouteResolved => "has resolved its route",
        State::ReqSent => "is connecting",
        State::ReqReceived => "came with a connect request",
        State::RepSent => "has accepted",
        State::RepReceived => "has been accepted",
        State::Established => "is connected",
        State::DreqSent | State::DreqReceived | State::Timewait => "has been disconnected",
        State::Closed => "is finished",
        State::Removed => "has lost its device",
    }
}

/// Explains an event, if it reports a failure.
pub fn explain_event(event: &EventKind, entry: &IdEntry, journal: &Journal) {
    use {EventKind::*, RejectReason as Reason};
    let name = match event {
        AddressError(_) => "ADDR_ERROR",
        TimedOut | Unreachable(..) => "UNREACHABLE",
        Rejected(..) => "REJECTED",
        Disconnected(Some(_)) => "DISCONNECTED",
        DeviceRemoved => "DEVICE_REMOVAL",
        _ => return,
    };
    let peer = entry.destination.map_or("the other end".into(), |at| at.to_string());
    let reason = match event {
        AddressError(Errno::EINVAL) if entry.space == PortSpace::Ipoib => NO_IPOIB.into(),
        AddressError(Errno::EINVAL) => {
            format!("the service at {peer} does not use rdma_cm's Q_Key")
        }
        DeviceRemoved => format!("{REMOVED} {}", device_name(entry.nic.device.into())),
        AddressError(Errno::ENODEV) => format!("{REMOVED} that leads to the destination"),
        AddressError(Errno::ETIMEDOUT) => format!(
            "the port of {} is down, by a fault rule or for lack of a carrier",
            device_name(entry.nic.device.into())
        ),
        AddressError(_) => match entry.nic.address {
            Some(own) => format!(
                "only a NIC's address, such as {}, reaches other hosts, and only single addresses \
                 of its IP version",
                own.to_canonical()
            ),
            None => "the destination is not an address of this host. To reach others, give the \
                device an address with --address"
                .into(),
        },
        TimedOut => format!(
            "nothing answered from {peer}. Check that the program there is running, that both \
             ports are up, and that UDP port 4791 is open both ways"
        ),
        Rejected(Reason::INVALID_MTU, _) => format!(
            "the port at {peer} cannot take an MTU of {}. Give both interfaces the same MTU",
            entry.path_params.mtu.bytes()
        ),
        Rejected(Reason::INVALID_SERVICE_ID, _) => {
            let place = if entry.is_remote { "" } else { ", on the same fabric" };
            format!("nothing listens at {peer}. Start the server first{place}")
        }
        Rejected(Reason::NO_RESOURCES, _) if !entry.is_remote => {
            format!("the program at {peer} has too many open files. Raise its ulimit -n")
        }
        Rejected(Reason::TIMEOUT, _) => {
            format!("the other end at {peer} gave up before it was answered")
        }
        Rejected(Reason::CONSUMER | Reason::VENDOR_OPTION, _) => format!(
            "the program at {peer} refused, destroyed its id or died, or listens on that port at \
             another address only"
        ),
        Rejected(Reason::STALE, _) if !entry.is_remote => {
            "a QP's number is already in another connection. Give each connection a QP of its own"
                .into()
        }
        Rejected(Reason(code), _) => {
            format!("the host at {peer} refused, with InfiniBand's reason {code}")
        }
        Unreachable(..) => format!("no datagram service at {peer} accepted the request"),
        _ => format!("the program at {peer} did not disconnect in its turn, in time"),
    };
    journal.record(&reason, || format!("A connection got the event {name}: {reason}"));
}
