//! The guarantees that hold between real processes.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod exactly_once;
mod exits;
mod footprint;
mod forks;
mod inlet_ends;
mod inlets;
mod isolation;
mod ordering;
mod peer;
mod progress;
mod revocation;
