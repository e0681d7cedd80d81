//! The transport within one host.
//!
//! A *link* carries one engine's requests to another, and the responses back in place. It is a
//! shared-memory ring in a sealed memfd, which is passed over a [`Connection`].
//! Two shortcuts bypass the ring: direct mappings and cross-memory writes.

mod channel;
mod connection;
mod cross_memory;
mod direct_mapping;
mod fragment;
mod need_wakeup;
mod requester;
mod responder;
mod ring;
mod thread_state;

pub use channel::Channel;
pub(crate) use connection::has_descriptor_headroom;
pub use connection::{Connection, LinkId, Message, Received};
pub use cross_memory::{
    CrossMemoryOffer, CrossMemoryRequest, CrossMemoryTarget, CrossMemoryWriter,
};
pub use direct_mapping::{MappingAccess, MappingHandle, MappingOffer, MappingTable};
pub use fragment::{Fragment, Route, Tag};
pub use need_wakeup::NeedWakeup;
pub use requester::{RequesterRing, Response};
pub use responder::ResponderRing;
pub use ring::{FRAGMENT_BYTES, MAX_FRAGMENT_BYTES, SLOT_PAYLOAD, ShmRing};
pub use thread_state::has_no_runnable_thread;
