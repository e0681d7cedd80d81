//! Awaiting completions in tokio.
//!
//! Whichever task polls a CQ leaves each completion in a `mailbox`, and wakes only the tasks that want
//! it. A task takes its completion in the poll in which its future ends, so dropping a future loses
//! none. One task for each CQ, the `watcher`, waits on the descriptor.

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
