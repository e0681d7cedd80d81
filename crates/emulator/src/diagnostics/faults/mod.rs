//! Injected faults, and chaos: the rules, and what they do to calls, requests and completions.

mod chaos;
mod injector;
mod packets;
mod plan;
mod port_notice;
mod requests;
mod rule;
mod words;

pub use chaos::HeldCompletions;
pub use injector::{Injector, fired_rules};
pub use plan::{FaultError, Faults};
pub use port_notice::is_port_down;
pub use requests::FaultState;
