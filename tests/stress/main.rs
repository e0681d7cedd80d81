//! Long runs: traffic among processes that are killed at random, and cycles that must not leak.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[allow(dead_code)]
#[path = "../processes/peer.rs"]
mod peer;
#[path = "../support/mod.rs"]
mod support;

mod board;
mod cycles;
mod requester;
mod responder;
mod script;
mod session;
mod stall;
mod supervisor;
mod usage;
mod worker;

/// The number in an environment variable, if that is set.
fn setting(name: &str, default: u64) -> u64 {
    let number =
        |text: String| text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}"));
    std::env::var(name).map_or(default, number)
}
