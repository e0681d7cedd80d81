//! What the two ends of a window tell each other, besides operations and their results.

use crate::comm::WindowFault;
use serde::{Deserialize, Serialize};

/// How a rank's part of a window is locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lock {
    /// Other origins may hold it shared too.
    Shared,
    /// No other origin holds it.
    Exclusive,
}

/// A notice about a window. `fragments` counts all that the origin has sent to that target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Notice {
    /// Asks for the lock.
    Lock(Lock),
    /// Gives it.
    Granted,
    /// Asks for `Done`, and perhaps gives up the lock.
    Flush { fragments: u32, unlock: bool },
    /// All before a `Flush` has been applied.
    Done,
    /// The origin waits for a post. Only a window that has been dropped answers.
    Start,
    /// The target has opened its window to this origin.
    Post,
    /// The origin has finished what that allowed.
    Complete { fragments: u32 },
    /// The origin asks to use RDMA on the window.
    RdmaRequest,
    /// It may. The memory stays open until the window is freed, or the origin has said `Gone`.
    RdmaGrant,
    /// The window has been dropped, and its memory is kept only for this origin's RDMA.
    RdmaRevoke,
    /// That has all been carried out, and no more will come.
    RdmaStopped,
    /// A put has landed by RDMA WRITE.
    Wrote,
    /// A get has been served by RDMA READ.
    Read,
    /// The target turns down all that the origin asks.
    Fault(WindowFault),
}
