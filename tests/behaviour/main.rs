//! The emulator's own rules, through the public API, on both chips. What is true of any device is
//! in `tests/backends`.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod acknowledging;
mod completion_queues;
mod datagrams;
mod explanations;
mod fast_paths;
mod protection;
mod recovery;
mod retries;
mod setup;
mod shared_receives;
mod shared_regions;
mod shm_ring;
mod states;
mod transfers;
