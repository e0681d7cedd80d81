//! Fault rules and chaos: how they are written, and when they fire.

mod chaos;
mod injector;
mod plan;
mod port_notice;
mod rule;
mod words;

pub use injector::{Injector, fired_rules};
pub use plan::{FaultError, Faults};
pub use port_notice::is_port_down;
