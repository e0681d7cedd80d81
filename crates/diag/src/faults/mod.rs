//! Fault injection: parsing rules, and applying rules and chaos mode to a NIC.

mod chaos;
mod injector;
mod port_state;
mod rule;
mod rule_set;
mod values;

pub use injector::{Injector, fired_rules};
pub use port_state::is_port_down;
pub use rule::FaultError;
pub use rule_set::Faults;
