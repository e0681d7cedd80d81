//! A peer, and the route to it.

use super::record::{Record, VERSION};

/// A rank of the job, and the route to it.
#[derive(Debug)]
pub struct Peer {
    pub(super) rank: usize,
    pub(super) route: Result<Route, Unreachable>,
}

impl Peer {
    /// Its rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The devices that talk to each other, or why none can.
    pub fn route(&self) -> Result<&Route, &Unreachable> {
        self.route.as_ref()
    }
}

/// A local device and the peer's device that it talks to. The peer picks the same two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The local device, as an index into this rank's records.
    pub local: usize,
    /// The peer's device.
    pub remote: Record,
}

/// Why there is no route to a peer. The other peers are not affected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unreachable {
    /// None of its devices can be paired with one of this rank's.
    #[error("no device here matches one of its own ({} on {host}): {why}", devices.join(", "))]
    NoMatchingDevice {
        /// The peer's host.
        host: String,
        /// The peer's devices.
        devices: Vec<String>,
        /// What a match would require.
        why: &'static str,
    },
    /// It published no record.
    #[error("it published no device")]
    Empty,
    /// What it published cannot be read.
    #[error("its records are malformed: {0}")]
    Malformed(&'static str),
    /// Its records have this version, which this build does not read.
    #[error("its records have version {0}, and this build reads version {VERSION}")]
    OtherVersion(u16),
}
