//! Endpoints, counters and windows. Ranks are threads on a private fabric, except for one that is
//! to be stopped or killed.
//!
//! `PROPTEST_CASES` raises the number of random cases, and `PROPTEST_RNG_SEED` picks other ones.
//! `BNXT_RE_NIC` puts the ranks on that device, where the tests that need the emulator fail.

#[path = "../processes/peer.rs"]
#[allow(dead_code, unused_must_use)] // Its helpers for bare QPs.
mod peer;
#[path = "../limits/process.rs"]
#[allow(dead_code, unused_must_use)] // Its other limits.
mod process;
#[path = "../support/mod.rs"]
mod support;

mod cases;
mod collectives;
mod connecting;
mod counters;
mod deaths;
mod epochs;
mod exits;
mod faults;
mod flow;
mod message_model;
mod misuse;
mod operations;
mod ranks;
mod shortages;
mod targets;
mod window_model;
mod window_script;

static_assertions::assert_impl_all!(bnxt_re::comm::Job: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::comm::Window<f64>: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::comm::Message: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::comm::Error: Send, Sync);
