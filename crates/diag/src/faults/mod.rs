//! Fault injection: parsing rules, and applying rules and chaos mode to a NIC.

mod chaos;
mod cluster;
mod injector;
mod port_state;
mod rule;
mod rule_set;
mod values;

pub use cluster::{ClusterAction, ClusterRule};
pub use injector::{Injector, fired_rules};
pub use port_state::is_port_down;
pub use rule::FaultError;
pub use rule_set::Faults;
pub use values::duration as parse_duration;
