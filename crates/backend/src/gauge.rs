//! How full queues are.

use super::CqId;
use serde::{Deserialize, Serialize};

/// How much of a queue is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    /// The entries in use.
    pub used: u32,
    /// The entries that it has room for.
    pub size: u32,
}

/// A driver's own view of a QP's CQs, for inspection only. Its doorbells may be half a ring late.
pub trait Gauge: Send + Sync {
    /// The completions that the program has not taken, if the driver can say now.
    fn unread(&self, cq: CqId) -> Option<Fill>;
}
