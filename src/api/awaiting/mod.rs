//! Awaiting completions in tokio.
//!
//! Whichever task polls a CQ leaves each completion in a `mailbox`, and wakes only the tasks that want
//! it. A task takes its completion in the poll in which its future ends, so dropping a future loses
//! none. One task for each CQ, the `watcher`, waits on the descriptor.
//!
//! | File | Job |
//! | --- | --- |
//! | `cq`, `qp` | The public types |
//! | `dispatcher`, `watcher` | Who polls and arms a CQ, and when a task sleeps |
//! | `routing`, `mailbox` | Where each completion waits, and which tasks it wakes |
//! | `unclaimed` | Discarding the completions of a QP that has no mailbox, when it is reset or destroyed |

mod cq;
mod dispatcher;
mod mailbox;
mod qp;
mod routing;
mod unclaimed;
mod watcher;

pub use cq::AsyncCompletionQueue;
pub(super) use cq::Registration;
pub use qp::{AsyncQueuePair, SendPermit};
pub(super) use unclaimed::UnclaimedCompletions;
