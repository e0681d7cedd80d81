//! The guarantees that hold between real processes.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod cross_memory;
mod cross_memory_protocol;
mod exactly_once;
mod exits;
mod footprint;
mod forks;
mod isolation;
mod ordering;
mod peer;
mod progress;
mod revocation;
