//! What connection managers send each other. Nothing here has state.

mod mad;
mod message;
mod resource;

pub use mad::{Body, Mad, MsgResponse, OptionalFields, RetryPolicy};
pub use message::*;
pub use resource::{IdResource, ResourceState};

use std::time::Duration;

/// The device's `local_ca_ack_delay`, as Linux's driver reports it: the exponent in 4.096 µs × 2ⁿ.
pub const ACK_DELAY: u8 = 16;

/// Converts one of InfiniBand's time exponents, 4.096 µs × 2ⁿ.
pub fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// The state of one end of a connection. The states before `ReqSent` are rdma_cm's, and the rest
/// are those of InfiniBand's CM. Code compares states by their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    #[default]
    Idle,
    Bound,
    Listening,
    /// The address would be resolved if the port were up.
    AddressQuery,
    AddressResolved,
    RouteResolved,
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    /// Final: the id can only be destroyed.
    Closed,
    /// Final too: its device has been removed.
    Removed,
}
