//! The safe API, on whichever device `BNXT_RE_NIC` names, or else on the emulator.
//!
//! `tests/clients/backends` runs this program on libibverbs, and lists the tests that each device
//! fails. No test skips itself.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

mod backend;
#[path = "../support/mod.rs"]
mod support;

mod completion_queues;
mod connections;
mod datagrams;
mod drop_order;
mod events;
mod foreign;
mod forks;
mod misuse;
mod opening;
mod ownership;
mod posting;
mod protection;
mod raw_memory;
mod retries;
mod shared_receives;
mod states;
mod tasks;
mod transfers;
mod waiting;
mod windows;

static_assertions::assert_impl_all!(bnxt_re::QueuePair: Send);
static_assertions::assert_impl_all!(bnxt_re::Buffer: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::Completion: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::CompletionQueue: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::SharedReceiveQueue: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::Region: Send, Sync);
static_assertions::assert_impl_all!(bnxt_re::Error: Send, Sync);
