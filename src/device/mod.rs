//! The emulated NIC. It learns of requests from ring bytes and doorbell words alone.
//!
//! A [`Nic`] has a few *engines*. Each owns some QPs, with their lanes and the device's side of
//! their CQs, under one lock. Locks are taken in this order: a driver's, the NIC's object
//! table, one engine, a CQ or SRQ that several engines share, the key table, the fault rules,
//! the journal.

mod aids;
mod background;
mod calls;
mod check;
pub mod cm;
mod common;
mod context;
mod cq;
mod datagram;
mod direct;
mod disguise;
mod engine;
mod explain;
mod express;
mod faults;
mod inquiry;
mod key_cache;
mod keys;
mod lanes;
mod lease;
mod nic;
mod objects;
mod observer;
mod placed;
mod port;
mod qp;
mod queues;
mod receives;
mod requester;
mod resources;
mod responder;
mod retries;
mod scatter;
mod snapshot;
mod states;
mod tally;
mod threads;
mod timers;
mod trace;
mod upkeep;
mod wire;
mod wqe;

pub use aids::Aids;
pub use background::RunningNic;
pub use check::{Finding, Mistake, Report, Severity, read_reports};
pub use common::Incident;
#[cfg(loom)]
pub use cq::CqWriter;
pub use explain::{
    CallInProgress, Explanation, Journal, Used, explain_inherited, read_explanations,
};
pub use faults::{FaultError, Faults, fired_rules};
pub use inquiry::{Answer, Inquirer, Inquiry, Reply, inquire};
pub use nic::{Nic, NicConfig};
pub use observer::Object;
pub use port::{GID_ADVICE, GidEntry, GidType, Limits, is_this_host};
pub use snapshot::{CqSnapshot, Odometer, QpSnapshot, Snapshot};
pub use tally::sum_counters;
pub use trace::{Trace, TraceOptions, TraceSummary};
