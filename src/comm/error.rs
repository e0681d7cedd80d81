//! The errors of `comm`.

use super::peers::{ExchangeError, PairingsError, Unreachable};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call, or a failure of something that was pending.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum Error {
    #[error("there is no rank {rank} in a job of {size}")]
    NoSuchRank { rank: usize, size: usize },
    #[error("rank {rank} is unreachable: {reason}")]
    Unreachable { rank: usize, reason: Unreachable },
    #[error("the endpoint to rank {rank} has failed: {cause}")]
    Peer { rank: usize, cause: Failure },
    #[error("the queue to rank {rank} is full; room comes back as that rank receives")]
    Full { rank: usize },
    #[error("every other rank has gone, so no message can come")]
    Alone,
    #[error("this rank has left the job")]
    Left,
    #[error("the wait timed out after {0:?}")]
    TimedOut(Duration),
    #[error("the counter's errors have moved to {errors}{}", because(cause.as_deref()))]
    Counted { errors: u64, cause: Option<Box<Error>> },
    #[error("the collective call failed at rank {rank}: {reason}")]
    Collective { rank: usize, reason: String },
    #[error(
        "{count} element(s) at index {index} are outside rank {rank}'s window, which has {length}"
    )]
    OutOfBounds { rank: usize, index: usize, count: usize, length: usize },
    #[error("no epoch covers rank {rank}; call fence, start, lock or lock_all first")]
    NoEpoch { rank: usize },
    #[error("`{call}` is not possible now: {reason}")]
    Epoch { call: &'static str, reason: &'static str },
    #[error("rank {rank}'s window cannot be used: {fault}")]
    Window { rank: usize, fault: WindowFault },
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Exchange(#[from] ExchangeError),
    #[error("{0}")]
    Pairings(Arc<PairingsError>),
    #[error("{0}")]
    Device(Arc<crate::Error>),
}

impl Error {
    /// Whether a rank could not be connected to for lack of descriptors or memory.
    pub(super) fn is_shortage(&self) -> bool {
        matches!(self, Self::Peer { cause: Failure::NoLink(_), .. })
    }
}

fn because(cause: Option<&Error>) -> String {
    cause.map(|cause| format!(": {cause}")).unwrap_or_default()
}

/// Why an endpoint has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum Failure {
    /// A request or a call failed. A peer that dies while it is connected gives this.
    #[error("{0}")]
    Device(Arc<crate::Error>),
    #[error("it cannot be found: {0}")]
    Gone(crate::Refusal),
    #[error("it has left the job")]
    Left,
    #[error("something was sent to it while it was being released")]
    Released,
    #[error("it refuses to connect: {0}")]
    Refused(&'static str),
    #[error("it did not answer a connection request in {0:?}")]
    Silent(Duration),
    /// This process or the peer's is short of descriptors or memory.
    #[error("{0}")]
    NoLink(crate::Refusal),
    #[error("there is no memory for a message of {0} bytes")]
    NoMemory(u64),
    #[error("it broke the protocol with {0}")]
    Protocol(&'static str),
}

/// Why a target turned down an origin's use of its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum WindowFault {
    #[error("it has been dropped; `free` waits until every rank has finished")]
    Dropped,
    #[error("rank {0} failed while it held the exclusive lock, so its update may be half done")]
    HolderFailed(usize),
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Device(Arc::new(error))
    }
}

impl From<crate::Error> for Failure {
    #[cold]
    fn from(error: crate::Error) -> Self {
        Self::Device(Arc::new(error))
    }
}

impl From<PairingsError> for Error {
    fn from(error: PairingsError) -> Self {
        Self::Pairings(Arc::new(error))
    }
}

/// The same as `Display`, since `unwrap` and `main` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
