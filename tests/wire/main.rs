//! The RoCEv2 transport: on a simulated network, against injected packets, and within a fabric.
//!
//! `BNXT_RE_SEEDS` says how many seeds of loss to try.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod congestion;
mod faults;
mod injected;
mod loss;
mod network;
mod recorded;
