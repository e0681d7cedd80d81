//! The stated limits, large numbers of objects, and processes that are short of something.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../processes/peer.rs"]
#[allow(dead_code)]
mod peer;
#[path = "../support/sandbox.rs"]
mod sandbox;
#[path = "../support/stated.rs"]
mod stated;
#[path = "../support/mod.rs"]
mod support;

mod exhaustion;
mod fabrics;
mod process;
mod sandboxed;
mod scale;
mod table;
