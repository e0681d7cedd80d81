//! What the two ends of a window tell each other, besides operations and their results.

use crate::comm::WindowFault;
use serde::{Deserialize, Serialize};

/// How a lock is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Claim {
    Exclusive,
    Shared,
    /// Shared, and ahead of those who wait. `lock_all` takes its locks in no fixed order, so
    /// waiting behind an exclusive claim could deadlock.
    Everywhere,
}

/// A notice about a window. `fragments` counts all that the origin has sent to that target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Notice {
    /// Asks for the lock.
    Lock(Claim),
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
    /// A put has landed by RDMA WRITE.
    Wrote,
    /// A get has been served by RDMA READ.
    Read,
    /// The target turns down all that the origin asks.
    Fault(WindowFault),
}
