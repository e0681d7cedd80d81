//! The emulated NIC. It learns of requests from ring bytes and doorbell words alone.
//!
//! A [`Nic`] has a few *engines*. Each owns some QPs, with their lanes and the device's side of
//! their CQs, under one lock. Locks are taken in this order: a driver's, the NIC's object
//! table, one engine, a CQ or SRQ that several engines share, the key table, the fault rules,
//! the journal.
//!
//! The files here are the data path and what it works on. `calls` serves the control calls, `cm`
//! is the connection manager, `wire` adds what a lossy link needs, and `aids` is for debugging.

mod aids;
mod background;
mod bells;
mod calls;
mod channels;
pub mod cm;
mod common;
mod context;
mod cq;
mod crowding;
mod datagram;
mod direct;
mod disguise;
mod engine;
mod express;
mod handles;
mod hogs;
mod inlets;
mod key_cache;
mod keys;
mod lag;
mod lanes;
mod lease;
mod link_failures;
mod moving;
mod nic;
mod payoff;
mod pinning;
mod placed;
mod port;
mod qp;
mod receives;
mod requester;
mod responder;
mod retries;
mod revocation;
mod scatter;
mod serving;
mod source;
mod states;
pub(crate) mod threads;
mod timers;
mod upkeep;
mod vigil;
mod wire;
mod wqe;

pub use aids::Aids;
pub use aids::check::{Capability, Finding, Mistake, Report, Severity, check_port, read_reports};
pub use aids::explain::{CallInProgress, Explanation, Journal, Summary, Used, explain_inherited};
pub use aids::faults::{FaultError, Faults, fired_rules, is_port_down};
pub use aids::inquiry::{Answer, Inquirer, Inquiry, Reply, inquire};
pub use aids::observer::Object;
pub use aids::resources::{CqResource, QpResource, RegionResource, Resources};
pub use aids::snapshot::{CqSnapshot, Odometer, QpSnapshot, Snapshot};
pub use aids::tally::sum_counters;
pub use aids::trace::{Trace, TraceOptions, TraceSummary};
pub use background::RunningNic;
pub use common::Incident;
#[cfg(loom)]
pub use cq::CqWriter;
pub use nic::{Nic, NicConfig};
pub use port::{GID_ADVICE, GidEntry, GidType, Limits, is_this_host};
pub use threads::block_signals;
pub use vigil::Vigil;
