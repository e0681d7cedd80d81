//! libibverbs' API, implemented over the driver.
//!
//! Each object starts with its public C struct, so a pointer to one is a pointer to the other.
//! Pointers from the program are trusted as far as libibverbs trusts them.
//!
//! `exports` has the entry points, and `data_path` the posts and polls that a context's table leads
//! to. Each kind of object has a file of its name.
#![allow(unsafe_code)]

mod ah;
mod async_events;
mod call;
mod comp_channel;
mod context;
mod cq;
mod data_path;
mod device;
mod events;
mod exports;
mod extended_cq;
mod extended_qp;
mod forks;
mod mr;
mod mw;
mod open;
mod ownership;
mod pd;
mod qp;
mod queries;
mod reply;
mod split_lock;
mod srq;
mod wrapped_ops;

use bnxt_re_verbs::abi;
