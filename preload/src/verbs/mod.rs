//! libibverbs over our driver.
//!
//! Each object starts with its public C struct, so a pointer to one is a pointer to the other.
//! Pointers from the program are trusted as far as libibverbs trusts them.
#![allow(unsafe_code)]

pub mod abi;
mod addresses;
mod builder;
mod context;
mod cq;
mod data_path;
mod entry;
mod events;
mod exports;
mod extended_cq;
mod faults;
mod forks;
mod held;
mod inherited;
mod memory;
mod qp;
mod queries;
mod reply;
mod shielded;
mod srq;
