//! Explanations of failed calls and failed connections, for the journal.

use crate::ids::{EventKind, IdEntry, check_source};
use crate::protocol::{PortSpace, RejectReason, State};
use bnxt_re_backend::Attempt;
use bnxt_re_emulator::Journal;
use nix::errno::Errno;
use std::net::SocketAddr;

const NO_IPOIB: &str = "a RoCE port has no IPoIB port space. Use RDMA_PS_UDP";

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
            (_, Errno::ENETUNREACH, _) => {
                "no route leads to the destination, and none ever does to an IPv4-mapped one".into()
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
    match (errno, check_source(at, None)) {
        (Errno::EINVAL, Err(Errno::EINVAL)) => format!("{ip} is link-local, and needs a scope id"),
        (Errno::EINVAL, _) => NO_IPOIB.into(),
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
        State::AddressResolved => "has resolved its address",
        State::RouteResolved => "has resolved its route",
        State::ReqSent => "is connecting",
        State::ReqReceived => "came with a connect request",
        State::RepSent => "has accepted",
        State::RepReceived => "has been accepted",
        State::Established => "is connected",
        State::DreqSent | State::DreqReceived | State::Timewait => "has been disconnected",
        State::Closed => "is finished",
    }
}

/// Explains an event, if it reports a failure.
pub fn explain_event(event: &EventKind, entry: &IdEntry, journal: &Journal) {
    let peer = || entry.destination.map_or("the other end".into(), |at| at.to_string());
    let (name, reason) = match event {
        EventKind::AddressError(Errno::EINVAL) if entry.space == PortSpace::Ipoib => {
            ("ADDR_ERROR", NO_IPOIB.into())
        }
        EventKind::AddressError(Errno::EINVAL) => {
            ("ADDR_ERROR", format!("the service at {} does not use rdma_cm's Q_Key", peer()))
        }
        EventKind::AddressError(_) => (
            "ADDR_ERROR",
            match entry.host {
                Some(own) => format!(
                    "only {} reaches other hosts, and only single addresses of its IP version",
                    own.to_canonical()
                ),
                None => "the destination is not an address of this host. To reach others, \
                    give the device an address with --address"
                    .into(),
            },
        ),
        EventKind::TimedOut => (
            "UNREACHABLE",
            format!(
                "nothing answered from {}. Check that the program there is running, and that \
                 UDP port 4791 is open both ways",
                peer()
            ),
        ),
        EventKind::Rejected(RejectReason::INVALID_MTU, _) => (
            "REJECTED",
            format!(
                "the port at {} cannot take an MTU of {}. Give both interfaces the same MTU",
                peer(),
                entry.path_params.mtu.bytes()
            ),
        ),
        EventKind::Rejected(RejectReason::INVALID_SERVICE_ID, _) if entry.is_remote => {
            ("REJECTED", format!("nothing listens at {}. Start the server first", peer()))
        }
        EventKind::Rejected(RejectReason::INVALID_SERVICE_ID, _) => (
            "REJECTED",
            format!("nothing listens at {}. Start the server first, on the same fabric", peer()),
        ),
        EventKind::Rejected(RejectReason::NO_RESOURCES, _) if !entry.is_remote => (
            "REJECTED",
            format!("the program at {} has too many open files. Raise its ulimit -n", peer()),
        ),
        EventKind::Rejected(RejectReason::TIMEOUT, _) => {
            ("REJECTED", format!("the other end at {} gave up before it was answered", peer()))
        }
        EventKind::Rejected(RejectReason::CONSUMER | RejectReason::VENDOR_OPTION, _) => (
            "REJECTED",
            format!(
                "the program at {} refused, destroyed its id or died, or listens on that port \
                 at another address only",
                peer()
            ),
        ),
        EventKind::Rejected(RejectReason::STALE, _) if !entry.is_remote => (
            "REJECTED",
            "a QP's number is already in another connection. Give each connection a QP of its own"
                .into(),
        ),
        EventKind::Rejected(RejectReason(code), _) => {
            ("REJECTED", format!("the host at {} refused, with InfiniBand's reason {code}", peer()))
        }
        EventKind::Unreachable(..) => {
            ("UNREACHABLE", format!("no datagram service at {} accepted the request", peer()))
        }
        EventKind::Disconnected(Some(_)) => (
            "DISCONNECTED",
            format!("the program at {} did not disconnect in its turn, in time", peer()),
        ),
        _ => return,
    };
    journal.record(&reason, || format!("A connection got the event {name}: {reason}"));
}
