//! The packet link: what a lossy network needs beyond the one requester and the one responder.
//!
//! Packets go to another host through a [`Port`](crate::transport::roce::Port). Those that are only
//! to be captured or damaged go to a QP of this fabric through a lane.

mod answers;
mod arrivals;
mod capturing;
mod congestion;
mod exchange;
mod outbox;
mod reads;
mod send_window;
mod sending;
mod turns;

pub use arrivals::Arrivals;
pub use congestion::Congestion;
pub use outbox::{Outbox, Way, Wire};
pub use send_window::SendWindow;
