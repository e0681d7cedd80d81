//! Awaiting completions in tokio.
//!
//! No task is spawned. Whichever task is waiting polls the CQ for all of them, and leaves each
//! completion in a `mailbox` until its own task takes it. A future holds nothing while it is
//! pending, so dropping one loses nothing.

mod cq;
mod dispatcher;
mod mailbox;
mod qp;
mod reactor;

pub use cq::AsyncCompletionQueue;
pub(super) use cq::Registration;
pub use qp::{AsyncQueuePair, SendPermit};
