//! The packet link: what a lossy network needs beyond the one requester and the one responder.
//!
//! Packets go to another host through a [`Port`](crate::link::roce::Port). Those that are only
//! to be captured or damaged go to a QP of this fabric through a lane.

mod answers;
mod arrivals;
mod capturing;
mod congestion;
mod exchange;
mod flight;
mod outbox;
mod reads;
mod sending;
mod turns;

pub use arrivals::Arrivals;
pub use congestion::Congestion;
pub use flight::Flight;
pub use outbox::{Outbox, Way, Wire};
