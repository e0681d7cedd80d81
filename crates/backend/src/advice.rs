//! The likely fix for each mistake, unless the error message already gives one.

use super::{Access, AttributeMask, Cause, Error, KeyFault, QpState, Refusal, WqeFault};
use std::fmt;

/// A suggested fix, to append to a message. It prints as ". " and a sentence, or as nothing.
#[derive(Default)]
pub struct Advice(String);

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { write!(f, ". {}", self.0) }
    }
}

macro_rules! advise {
    ($($text:tt)*) => { Advice(format!($($text)*)) };
}

/// Flags as a C program spells them.
fn c_flags<'a>(prefix: &str, names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("IBV_{prefix}_{name}")).collect::<Vec<_>>().join(" | ")
}

fn attributes(mask: AttributeMask) -> String {
    c_flags("QP", mask.iter_names().map(|(name, _)| name))
}

fn rights(access: Access) -> String {
    c_flags("ACCESS", access.iter_names().map(|(name, _)| name)).replace("WINDOW_BIND", "MW_BIND")
}

impl Error {
    /// The likely fix for this error.
    pub fn advice(&self) -> Advice {
        match *self {
            Self::Opcode { .. } => advise!("UD takes only SEND, with or without an immediate"),
            Self::TooManySges { given, .. } => {
                advise!("Create the queue for {given} scatter entries, or join the pieces")
            }
            Self::TooLong { .. } => advise!("Split the message"),
            Self::InlineTooLong { length, .. } => advise!(
                "Create the QP with a max_inline_data of {length}, or leave out IBV_SEND_INLINE"
            ),
            Self::SendQueueFull { .. } => advise!("Poll the send CQ, or raise max_send_wr"),
            Self::ReceiveQueueFull { outstanding: 0 } => {
                advise!("It was created for no receives: raise max_recv_wr")
            }
            Self::ReceiveQueueFull { .. } => advise!("Post fewer, or create it for more"),
            Self::NotReady { needed, .. } => advise!("Move it to {needed} first"),
            Self::Transition { from: QpState::Error, .. } => {
                advise!("A QP that has failed must go to RESET, and be connected again")
            }
            Self::Transition { .. } => {
                advise!("A QP goes through RESET, INIT, RTR and RTS, one call for each step")
            }
            Self::MissingAttributes { missing, .. } => {
                advise!("Add {} to the mask, with a value", attributes(missing))
            }
            Self::ForeignAttributes { foreign, .. } => {
                advise!("Take {} out of the mask", attributes(foreign))
            }
            Self::Limit { limit, .. } => advise!("Ask for {limit} at most"),
            Self::Exhausted { .. } => advise!("Destroy those that are no longer needed"),
            Self::Busy { .. } | Self::InUse { .. } => advise!("Destroy what uses it first"),
            Self::NotFound { .. } => {
                advise!("Leave an object's handle as it was made, and destroy the object only once")
            }
            Self::RegionTooLarge { .. } => advise!("Register it in parts"),
            Self::EmptyGidSlot(_) => advise!("Indices 0 to 3 hold GIDs"),
            Self::Unreachable(_) => advise!(
                "Use the GID that ibv_query_gid gives the peer. For another host, run with an \
                 --address that has a route to it"
            ),
            _ => Advice::default(),
        }
    }
}

impl Cause {
    /// The likely fix for this failure.
    pub fn advice(&self) -> Advice {
        match *self {
            Self::LocalKey(refusal) => refusal.fault.advice("lkey"),
            Self::Window(refusal) => refusal.fault.advice("key"),
            Self::TooLong { .. } => advise!("Split the message"),
            Self::Malformed { fault: WqeFault::AddressHandle(_), .. } => {
                advise!("Create the handle in that domain, and keep it until the send completes")
            }
            Self::Dropped { refusal: Refusal::ReceiveTooShort { length, .. }, .. } => {
                advise!("Post receives of {length} bytes: the first 40 hold the network header")
            }
            Self::Dropped { refusal: Refusal::NoSuchQp, .. } => {
                advise!("Check remote_qpn, and that the peer has not destroyed its QP")
            }
            Self::RefusedByPeer { refusal, .. }
            | Self::RetriesExceeded { last: refusal, .. }
            | Self::RefusedRequest { refusal, .. }
            | Self::Dropped { refusal, .. } => refusal.advice(),
            _ => Advice::default(),
        }
    }
}

impl Refusal {
    /// The likely fix for this refusal.
    pub fn advice(self) -> Advice {
        match self {
            Self::NotReady { .. } => advise!("Post the receive before the peer sends"),
            Self::NoSuchQp => advise!(
                "Check dest_qp_num, that the peer has not destroyed its QP, and that both ends \
                 are on one fabric"
            ),
            Self::PeerGone => advise!("Keep the peer running until its last request has come"),
            Self::Congested => advise!("See whether the receiving process is stopped"),
            Self::NoRoute(_) => advise!(
                "Use the GID that ibv_query_gid gives the peer. For another host, run with --address"
            ),
            Self::Nak { .. } => advise!("Look for the cause at the peer"),
            Self::Unanswered(_) => advise!(
                "Check that the peer's QP is in RTR with this one's number, GID and PSN, and that \
                 UDP port 4791 is open both ways"
            ),
            Self::Lost => advise!("Check that the path_mtu fits every link on the way"),
            Self::LinkFailed { .. } => advise!("Check the limits on open files and on memory"),
            Self::LinkDeclined { .. } => {
                advise!("Check that process's limits on open files and on memory")
            }
            Self::State(QpState::Error) => advise!("Look for the failure that stopped the peer"),
            Self::State(_) => advise!("Send only once the peer has said that it is in RTR"),
            Self::Transport(_) => advise!("Give both ends the same QP type"),
            Self::OtherPeer(_) => advise!("Give each end the other's number as its dest_qp_num"),
            Self::QKey { expected, .. } => advise!("Send with a remote_qkey of {expected:#x}"),
            Self::Mtu { .. } => advise!("Give both ends the same path_mtu"),
            Self::QpAccess(needed) => {
                advise!("Add {} to the responder's qp_access_flags", rights(needed))
            }
            Self::NoReadDepth => advise!("Raise it in the responder's move to RTR"),
            Self::Misaligned { .. } => advise!("Align the word"),
            Self::Key(refusal) | Self::Invalidate(refusal) => refusal.fault.advice("rkey"),
            Self::ReceiveKey(refusal) => refusal.fault.advice("lkey"),
            Self::ReceiveTooShort { length, .. } => {
                advise!("Post receives of at least {length} bytes, or send less")
            }
            _ => Advice::default(),
        }
    }
}

impl KeyFault {
    fn advice(self, key: &str) -> Advice {
        match self {
            Self::Unknown => advise!("Use the {key} that registration gave, in host byte order"),
            Self::Revoked => advise!("Keep a key valid until its last request has completed"),
            Self::NotCurrent | Self::NeverBound => {
                advise!("Use the key of the window's last bind, once that bind has completed")
            }
            Self::EmptyBind => advise!("Unbind a type 2 window by invalidating its key"),
            Self::OtherDomain { .. } => advise!("Register the memory in the QP's domain"),
            Self::OtherQp(_) => advise!("Use a type 2 window only through the QP that bound it"),
            Self::Rights { needed, granted } => {
                advise!("Register or bind it with {}", rights(needed - granted))
            }
            Self::Bounds { .. } => advise!("Check the address and the length, or register more"),
            Self::Unmapped => advise!("Deregister memory before freeing it"),
            _ => Advice::default(),
        }
    }
}
