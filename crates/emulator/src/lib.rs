//! The emulated NIC. It learns of requests from ring bytes and doorbell words alone.
//!
//! A [`Nic`] has a few *engines*. Each owns some QPs, with their lanes and the device's side of
//! their CQs, under one lock. Locks are taken in this order: a driver's, the NIC's object
//! table, one engine, a CQ or SRQ that several engines share, the key table, the fault rules,
//! the journal.
//!
//! The files here are the data path and what it works on. `calls` serves the control calls, `cm`
//! is the connection manager, `wire` adds what a lossy link needs, and `diagnostics` is for debugging.

mod adaptive_backoff;
mod busy_poll;
mod calls;
mod channels;
mod common;
mod context;
mod control_path;
mod cpu_bound_neighbour;
mod cq;
mod cross_memory;
mod datagram;
mod deferred_notification;
mod diagnostics;
mod direct;
mod engine;
pub mod fabric;
mod fast_path;
mod handles;
mod key_cache;
mod keys;
mod lag;
mod link_failures;
mod links;
mod moving;
mod nic;
mod oversubscription;
mod pinning;
mod placed;
mod polling_mode;
mod port;
mod progress_thread;
mod qp;
mod receives;
mod requester;
mod responder;
mod retries;
mod revocation;
mod rkey_randomisation;
mod scatter;
mod serving;
mod source;
mod states;
pub mod threads;
mod timers;
pub mod transport;
mod wire;
mod wqe;

pub use busy_poll::BusyPoll;
pub use common::Incident;
#[cfg(loom)]
pub use cq::CqWriter;
pub use diagnostics::Diagnostics;
pub use diagnostics::check::{
    Capability, Finding, Mistake, Report, Severity, check_port, read_reports,
};
pub use diagnostics::explain::{
    CallInProgress, Explanation, Journal, Summary, Used, explain_inherited,
};
pub use diagnostics::faults::{FaultError, Faults, fired_rules, is_port_down};
pub use diagnostics::inquiry::{Answer, Inquirer, Inquiry, Reply, inquire};
pub use diagnostics::observer::Object;
pub use diagnostics::resources::{CqResource, QpResource, RegionResource, Resources};
pub use diagnostics::snapshot::{CqSnapshot, Odometer, QpSnapshot, Snapshot};
pub use diagnostics::tally::sum_counters;
pub use diagnostics::trace::{Trace, TraceOptions, TraceSummary};
pub use nic::{Nic, NicConfig};
pub use port::{GID_ADVICE, GidEntry, GidType, Limits, is_this_host};
pub use progress_thread::RunningNic;
pub use threads::block_signals;
