//! The device's side of completion queues.

pub mod notification;
mod writer;

pub use writer::{CqSnapshot, CqWriter};

use crate::backoff::AdaptiveBackoff;
use bnxt_re_os::sync::Mutex;
use std::sync::atomic::AtomicU32;

/// The history of the busy-poll waits on one completion channel.
#[derive(Debug, Default)]
pub struct BusyPoll {
    /// A bit for each engine of the CQs that have been armed.
    pub(crate) engines: AtomicU32,
    /// Arming leaves the engines in polling mode while this is one more than the number of times
    /// that the NIC's polling mode has expired.
    pub(crate) trusted_until: AtomicU32,
    pub(crate) backoff: Mutex<AdaptiveBackoff>,
    /// Kept apart, since a spin that may not yield fails for other reasons.
    pub(crate) backoff_beside_neighbour: Mutex<AdaptiveBackoff>,
}
