//! The error type.

use super::{AttributeMask, Call, Cause, Gid, QpNum, QpState, RuleNumber, Transport};
use bnxt_re_os::{exhausted_map_count, uncancelled};
use nix::libc;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call or a failed request. [`Error::errno`] gives the code that verbs would.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum Error {
    #[error("there is no opcode {opcode} on {transport} QPs")]
    Opcode { opcode: u32, transport: Transport },
    #[error("the request has {given} scatter entries, and the queue was created for {limit}")]
    TooManySges { given: usize, limit: u32 },
    #[error(
        "an atomic takes one 8-byte scatter entry, and this has {entries} of {length} bytes in all"
    )]
    AtomicShape { entries: usize, length: u64 },
    #[error("the message is {length} bytes, and the limit is {limit}")]
    TooLong { length: u64, limit: u32 },
    #[error("the request is malformed: {0}")]
    Malformed(&'static str),
    #[error("the request has {length} inline bytes, and the QP was created for {limit}")]
    InlineTooLong { length: u64, limit: u32 },
    #[error(
        "the send queue of QP {qp} is full with {outstanding} requests; room comes back when a signalled one's completion is polled"
    )]
    SendQueueFull { qp: QpNum, outstanding: usize },
    #[error(
        "the receive queue is full with {outstanding} requests; room comes back when a completion is polled"
    )]
    ReceiveQueueFull { outstanding: usize },
    #[error("QP {qp} is in {state}, and takes this request only from {needed} on")]
    NotReady { qp: QpNum, state: QpState, needed: QpState },
    #[error("a QP cannot move from {from} to {to}")]
    Transition { from: QpState, to: QpState },
    #[error("the move from {from} to {to} also needs {missing}")]
    MissingAttributes { from: QpState, to: QpState, missing: AttributeMask },
    #[error("the move from {from} to {to} on {transport} does not take {foreign}")]
    ForeignAttributes { from: QpState, to: QpState, transport: Transport, foreign: AttributeMask },
    #[error("{what} is {asked}, and the limit is {limit}")]
    Limit { what: &'static str, asked: u64, limit: u64 },
    #[error("{0}")]
    Invalid(String),
    #[error("all {limit} {what} are in use")]
    Exhausted { what: &'static str, limit: usize },
    #[error("the {what} is still used by {users} other object(s)")]
    Busy { what: &'static str, users: usize },
    #[error("{what} is still used by {users}")]
    InUse { what: String, users: String },
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    #[error("only the emulator has {0}, and this is a real device")]
    EmulatorOnly(&'static str),
    #[error("there is no RDMA device {name:?}; {}", others(available))]
    NoSuchDevice { name: String, available: Vec<String> },
    /// A server has rejected a connection. The wire has no length, so zeros follow its data.
    #[error("{peer} rejected the connection{}", rejection(private_data))]
    Rejected { peer: Box<SocketAddr>, private_data: Vec<u8> },
    /// Any other failure to listen, connect or accept.
    #[error("{reason}")]
    Connection { errno: i32, reason: String },
    /// An error completion.
    #[error("{summary}{}", cause.as_ref().map(|cause| format!(": {cause}{}", cause.advice())).unwrap_or_default())]
    Failed { summary: String, cause: Option<Arc<Cause>> },
    #[error("nothing completed in {0:?}")]
    TimedOut(Duration),
    #[error("this object was made before a fork and belongs to the parent; make a new one")]
    Inherited,
    #[error("{rule} injected {:?} into {call}", nix::Error::from_raw(*errno))]
    Injected { call: Call, errno: i32, rule: RuleNumber },
    #[error(
        "the device has had a fatal error, which {0} injected; close it, and open it once the rule has ended"
    )]
    DeviceFailed(RuleNumber),
    #[error("{rule} removed the device; open it afresh once it is back")]
    DeviceRemoved { call: Call, rule: RuleNumber },
    #[error("cannot {action}: {error}")]
    Os { action: String, error: io::Error },
    #[error("there is no {what} {handle:#x}")]
    NotFound { what: &'static str, handle: u32 },
    #[error("the region is {length} bytes, and the limit is {limit}")]
    RegionTooLarge { length: u64, limit: u64 },
    #[error("slot {0} of the GID table is empty")]
    EmptyGidSlot(u8),
    #[error("the device cannot reach {}", .0.to_canonical())]
    Unreachable(Gid),
}

impl Error {
    /// The refusal of a receive by a QP that is on an SRQ.
    pub const RECEIVES_FROM_SRQ: Self = Self::Malformed("this QP takes its receives from an SRQ");

    /// The refusal of a move from SQE to RTS while flushed sends still hold their places.
    pub fn unpolled_in_sqe(qp: QpNum, sends: usize) -> Self {
        Self::Invalid(format!(
            "QP {qp} cannot leave SQE until its {sends} flushed sends have been polled"
        ))
    }

    /// The positive `errno` that the same failure has in verbs.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Opcode { .. }
            | Self::TooManySges { .. }
            | Self::AtomicShape { .. }
            | Self::TooLong { .. }
            | Self::Malformed(_)
            | Self::NotReady { .. }
            | Self::Transition { .. }
            | Self::MissingAttributes { .. }
            | Self::ForeignAttributes { .. }
            | Self::Limit { .. }
            | Self::Invalid(_) => libc::EINVAL,
            Self::InlineTooLong { .. }
            | Self::SendQueueFull { .. }
            | Self::ReceiveQueueFull { .. }
            | Self::Exhausted { .. }
            | Self::RegionTooLarge { .. } => libc::ENOMEM,
            Self::NotFound { .. } => libc::ENOENT,
            Self::EmptyGidSlot(_) => libc::ENODATA,
            // Linux takes these to be on the link, so neighbour resolution times out.
            Self::Unreachable(gid)
                if gid.to_ipv4_mapped().is_some() || gid.is_unicast_link_local() =>
            {
                libc::ETIMEDOUT
            }
            Self::Unreachable(_) => libc::ENETUNREACH,
            Self::Busy { .. } | Self::InUse { .. } => libc::EBUSY,
            Self::NoSuchDevice { .. } => libc::ENODEV,
            Self::Unsupported(_) | Self::EmulatorOnly(_) => libc::EOPNOTSUPP,
            Self::DeviceRemoved { call: Call::OpenDevice, .. } => libc::ENODEV,
            Self::Failed { .. } | Self::DeviceFailed(_) | Self::DeviceRemoved { .. } => libc::EIO,
            Self::Injected { errno, .. } | Self::Connection { errno, .. } => *errno,
            Self::Rejected { .. } => libc::ECONNREFUSED,
            Self::TimedOut(_) => libc::ETIMEDOUT,
            Self::Inherited => libc::EACCES,
            Self::Os { error, .. } => os_errno(error).unwrap_or(libc::EIO),
        }
    }

    /// What the device recorded about a failed request or an overrun CQ.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Failed { cause, .. } => cause.as_deref(),
            _ => None,
        }
    }
}

fn rejection(private_data: &[u8]) -> String {
    match private_data.iter().rposition(|&byte| byte != 0) {
        Some(last) => format!(", and said \"{}\"", private_data[..=last].escape_ascii()),
        None => ". Its program refused or exited, has a full backlog, or listens on that port at \
                 another address or device"
            .into(),
    }
}

fn others(names: &[String]) -> String {
    match names {
        [] => "this machine has none".into(),
        _ => format!("this machine has {}", names.join(", ")),
    }
}

/// `tempfile` wraps a system error to add a path, which leaves the errno only in the text.
fn os_errno(error: &io::Error) -> Option<i32> {
    let from_text =
        || error.to_string().split_once("(os error ")?.1.split_once(')')?.0.parse().ok();
    error.raw_os_error().or_else(from_text)
}

/// `unwrap` and `main` print `Debug`, so it gives the whole message.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self} [{:?}]", nix::Error::from_raw(self.errno()))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

/// Refuses a value above its limit.
pub fn within(what: &'static str, asked: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
    let (asked, limit) = (asked.into(), limit.into());
    if asked <= limit { Ok(()) } else { Err(Error::Limit { what, asked, limit }) }
}

/// Adds context to a failed system call.
pub trait OsContext<T> {
    /// Turns a failure into an [`Error::Os`] that reads "cannot `action`".
    fn in_order_to(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> OsContext<T> for Result<T, E> {
    fn in_order_to(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| os_error(&action, error.into()))
    }
}

#[cold]
fn os_error(action: &dyn std::fmt::Display, error: io::Error) -> Error {
    let is_memory = error.kind() == io::ErrorKind::OutOfMemory;
    let action = match is_memory.then(|| uncancelled(exhausted_map_count)).flatten() {
        Some(most) => format!("{action} within the {most} mappings of vm.max_map_count"),
        None => action.to_string(),
    };
    Error::Os { action, error }
}
