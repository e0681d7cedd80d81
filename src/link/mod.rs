//! Moves requests and their answers between devices: on one host, or as [packets](roce).
//!
//! A *lane* carries one engine's requests to another and brings the answers back in place. It
//! is a sealed memfd, with a socket beside it that hands it over and shows the peer's death.

mod channel;
mod door;
mod fabric;
mod fragment;
mod gather;
mod grant;
mod home;
mod inlet;
mod lane;
mod member;
mod ports;
mod presence;
mod requests;
pub mod roce;
mod serving;
mod survey;
mod switchboard;
mod thread_state;

pub use channel::{BROKER_NAME, Channel, Message, Received};
pub use fabric::Fabric;
pub use fragment::{Fragment, Route, Tag};
pub use gather::ExitNotice;
pub use grant::{GrantIssuer, GrantOffer, Pass, Ticket};
pub use inlet::{InletKeeper, InletOffer, InletRequest, InletWriter};
pub use lane::{FRAGMENT_BYTES, Lane, MAX_FRAGMENT_BYTES, SLOT_PAYLOAD};
pub use member::{BLOCK_SIZE, Member, Place};
pub(crate) use ports::range_lock;
pub use ports::{Claim, Ports};
pub use presence::Presence;
pub use requests::{Answer, RequestRing};
pub use serving::ServingRing;
pub use survey::{Surveyed, survey};
pub use switchboard::{Heard, LineId, Ringer, Switchboard};
pub(crate) use thread_state::has_no_runnable_thread;
