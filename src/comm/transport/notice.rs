//! Control messages between the origin and the target of a window.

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

/// A control message about a window. `fragments` counts all that the origin has sent to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Notice {
    /// The origin requests the lock.
    Lock(Lock),
    /// The target grants the lock.
    Granted,
    /// The origin requests a `Done`, and releases the lock if `unlock` is set.
    Flush { fragments: u32, unlock: bool },
    /// The target has applied every operation before the `Flush`.
    Done,
    /// The origin has called `start`. The target replies only if it has dropped the window.
    Start,
    /// The target has called `post` for this origin.
    Post,
    /// The origin has called `complete`.
    Complete { fragments: u32 },
    /// The origin asks to use RDMA on the window.
    RdmaRequest,
    /// The target permits RDMA. Its memory stays registered until the window is freed, or the
    /// origin has sent `RdmaStopped`.
    RdmaGrant,
    /// The target has dropped the window, and keeps its memory only for this origin's outstanding
    /// RDMA.
    RdmaRevoke,
    /// The origin's RDMA has finished, and no more will come.
    RdmaStopped,
    /// A put by RDMA WRITE has finished. This is for the target's counters.
    Wrote,
    /// A get by RDMA READ has finished. This is for the target's counters.
    Read,
    /// The target rejects all of the origin's requests.
    Fault(WindowFault),
}
