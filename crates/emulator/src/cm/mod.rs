//! The connection manager: what the kernel's rdma_cm does for librdmacm.
//!
//! It tells each side of a connection the other's QP, and the attributes for its own. It never
//! touches a QP: the program makes those moves. Calls fail with the kernel's error numbers.
//!
//! The `Agent` holds the rules, and has neither sockets nor a clock. The [`ConnectionManager`]
//! puts one on a fabric, and on a network if the device has an address.

mod addresses;
mod agent;
mod attributes;
mod conversation;
mod datagrams;
mod events;
mod exchange;
mod explain;
mod gateway;
mod links;
mod listing;
mod mad;
mod manager;
mod message;
mod network;
mod sysctl;

pub use addresses::{Route, Setting};
pub use agent::Id;
pub use attributes::{ACK_DELAY, PathTerms};
pub use events::{Event, EventKind};
pub use links::Uplink;
pub use listing::{IdResource, ListedState, list_ids};
pub use mad::{Body, Extras, Mad, Patience, Subject};
pub use manager::{ConnectionManager, EventChannel};
pub use message::{Message, Offer, PortSpace, RejectReason, Request, SidrStatus, UDP_QKEY};
