//! The device's rules, through the public API, on both chips.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod acknowledging;
mod completion_queues;
mod datagrams;
mod explanations;
mod fast_paths;
mod misuse;
mod posting;
mod protection;
mod raw_memory;
mod recovery;
mod retries;
mod setup;
mod shared_receives;
mod shared_regions;
mod shm_ring;
mod states;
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
