//! The three paths that a fragment can take to a peer.

use crate::comm::Limits;

/// A SEND on the eager or the maximum-size connection, or a WRITE to the peer's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendPath {
    Eager,
    Max,
    Ring,
}

impl SendPath {
    pub const CONNECTIONS: [Self; 2] = [Self::Eager, Self::Max];
    pub const ALL: [Self; 3] = [Self::Eager, Self::Max, Self::Ring];

    /// How many fragments may be outstanding on this path.
    pub fn credits(self, limits: &Limits) -> u8 {
        [limits.eager_credits, limits.max_credits, limits.ring_credits][self as usize]
    }

    /// The receives that a connection keeps posted. The eager one has spares for credit updates,
    /// which use no credit. An update is sent only once half of a path's credits are owed, so at
    /// most two for each path are in flight.
    pub fn receives(self, limits: &Limits) -> u32 {
        u32::from(self.credits(limits)) + if self == Self::Eager { 2 * 3 } else { 0 }
    }

    /// The size of a connection's fragments.
    pub fn bytes(self, limits: &Limits) -> usize {
        if self == Self::Eager { limits.eager_bytes } else { limits.max_bytes }
    }
}
