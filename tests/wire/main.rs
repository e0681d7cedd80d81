//! The packet link: on virtual time, against made-up packets, and within a fabric.
//!
//! `BNXT_RE_SEEDS` says how many seeds of loss to try.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod congestion;
mod harm;
mod loss;
mod network;
mod recorded;
mod strangers;
