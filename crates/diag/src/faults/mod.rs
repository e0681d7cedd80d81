//! Fault injection: parsing rules, and applying rules and chaos mode to a NIC.
//!
//! Each open context has an [`Injector`] with its own rules. The rules that belong to a NIC as a
//! whole are files in the fabric, which every injector there follows: see [`shared`].

mod chaos;
mod cluster;
mod device_state;
mod injector;
mod live;
mod rule;
mod rule_set;
mod shared;
mod timeline;
mod values;

pub use cluster::{ClusterRule, HostFabric};
pub use device_state::{is_port_down, removed_devices};
pub use injector::{Injector, RemovalObserver, fired_rules};
pub use live::LiveFaults;
pub use rule::{ClusterAction, FaultError};
pub use rule_set::Faults;
pub use shared::{Run, SharedRules};
pub use values::duration as parse_duration;
