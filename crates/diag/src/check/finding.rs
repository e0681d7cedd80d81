//! The public description of a bug that the checker has found.

use serde::{Deserialize, Serialize};
use std::fmt;

/// How certain it is that a [`Finding`] is a bug.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// The program works only by luck, if at all.
    Error,
    /// Often a bug, but also seen in some correct programs.
    Warning,
}

/// The kind of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mistake {
    /// A send buffer changed before its completion.
    BufferChanged,
    /// A region was deregistered while a request used it.
    Deregistered,
    /// Memory was unmapped while a request used it.
    Unmapped,
    /// Two outstanding receives overlap.
    OverlappingReceives,
    /// A CQ is too small for its outstanding work requests.
    CqTooSmall,
    /// The ends of a connection have different path MTUs.
    MtuMismatch,
    /// A QP may have more READs and atomics outstanding than its peer's `max_dest_rd_atomic`.
    ReadDepthMismatch,
    /// Objects were left at exit, or when their device was closed.
    Leak,
    /// Events were read and never acknowledged.
    UnacknowledgedEvents,
    /// A WQE or a doorbell breaks the format.
    MalformedWqe,
    /// A doorbell's epoch does not start at 0 and flip at each wrap of the ring.
    WrongEpoch,
    /// An entry of a PSN or MSN table does not describe its WQE.
    WrongTableEntry,
    /// More memory is pinned than `RLIMIT_MEMLOCK` would let this process pin.
    MemlockLimit,
    /// A QP has a Q_Key that only a privileged process may set.
    ControlledQKey,
    /// An rdma_cm id has a port that only a privileged process may bind.
    PrivilegedPort,
    /// A request uses a region's pages after the program has unmapped them.
    StaleRegion,
    /// The buffer of a receive was freed while it was posted.
    Freed,
}

/// A mistake that the checker has seen a program make.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Error or warning.
    pub severity: Severity,
    /// The kind of bug.
    pub mistake: Mistake,
    /// A description of the first occurrence, and the fix.
    pub message: String,
    /// The backtrace that the message refers to, innermost frame first. May be empty.
    pub stack: Vec<String>,
    /// The backtrace of the call that unmapped or freed the memory. May be empty.
    pub release_stack: Vec<String>,
    /// The number of occurrences.
    pub count: u64,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Error { "error" } else { "warning" })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.severity, self.message)?;
        if self.count > 1 {
            write!(f, " ({} times)", self.count)?;
        }
        self.stack.iter().try_for_each(|frame| write!(f, "\n    {frame}"))?;
        if !self.release_stack.is_empty() {
            f.write_str("\n  The memory was released at:")?;
        }
        self.release_stack.iter().try_for_each(|frame| write!(f, "\n    {frame}"))
    }
}
