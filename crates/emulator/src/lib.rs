//! An emulated Broadcom bnxt_re NIC. It learns of requests from ring bytes and doorbell words alone,
//! and reports to its driver with CQEs.
//!
//! [`Nic`] implements the driver's backend trait. [`hooks`] is where diagnostics attach.
//!
//! # Layout
//!
//! Each folder uses only those above it.
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `transport/`, `fabric/` | Shared-memory rings, RoCEv2 packets, and how NICs find each other |
//! | `memory/` | Keys, regions, windows and the access check |
//! | `cq/` | CQE writing, arming and events |
//! | `journal/` | The explanations of failures |
//! | `common/` | The state that all engines share |
//! | `links/` | An engine's connections to its peers, on either transport |
//! | `qp/` | The state machine, the requester and the responder |
//! | `engine/` | The loop between some QPs and their links, under one lock |
//! | `progress/` | Who runs an engine, and who sleeps |
//! | `control/` | The NIC itself, and its control calls |
//!
//! Locks are taken in this order: a driver's, the NIC's object table, one engine, a CQ or SRQ that
//! several engines share, the key table, a hook's, the journal.

mod backoff;
mod common;
mod control;
mod cq;
mod engine;
pub mod fabric;
pub mod hooks;
mod journal;
mod links;
mod memory;
pub mod outputs;
mod port;
mod progress;
mod qp;
pub mod threads;
mod timers;
pub mod transport;
mod wqe;

pub use bnxt_re_backend::{GidEntry, GidType, Limits};
pub use common::{GRH_BYTES, Incident};
pub use control::{
    CqResource, Nic, NicConfig, QpResource, RegionResource, Resources, RunningNic, Snapshot,
    sum_counters,
};
pub use cq::CqSnapshot;
#[cfg(loom)]
pub use cq::CqWriter;
pub use hooks::Object;
pub use journal::{CallInProgress, Explanation, Journal, Summary, explain_inherited};
pub use outputs::Outputs;
pub use port::{GID_ADVICE, is_this_host};
pub use progress::{Waiter, Wakeups};
pub use qp::{PacketCount, QpSnapshot};
pub use threads::block_signals;
