//! The transport within one host.
//!
//! A *link* carries one engine's requests to another, and the responses back in place. It is a
//! shared-memory ring in a sealed memfd, and a Unix socket that passes the memfd and shows the
//! peer's death. Two shortcuts bypass the ring: direct mappings and cross-memory writes.

mod channel;
mod cross_memory;
mod direct_mapping;
mod fragment;
mod need_wakeup;
mod requests;
mod ring;
mod serving;
mod thread_state;

pub use channel::{Channel, Message, Received};
pub use cross_memory::{
    CrossMemoryOffer, CrossMemoryRequest, CrossMemoryTarget, CrossMemoryWriter,
};
pub use direct_mapping::{MappingIssuer, MappingOffer, Pass, Ticket};
pub use fragment::{Fragment, Route, Tag};
pub use need_wakeup::NeedWakeup;
pub use requests::{Answer, RequestRing};
pub use ring::{FRAGMENT_BYTES, MAX_FRAGMENT_BYTES, SLOT_PAYLOAD, ShmRing};
pub use serving::ServingRing;
pub use thread_state::has_no_runnable_thread;
