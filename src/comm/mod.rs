//! Messages, counters and one-sided windows between the ranks of a job, in safe Rust.
//!
//! Start a program with `bnxt-re run --ranks N -- PROGRAM`, or under `mpirun` or `srun`. On its
//! own it is a job of one rank.
//!
//! ```
//! use bnxt_re::comm::{Job, Op};
//!
//! let job = Job::join()?;
//! let next = (job.rank() + 1) % job.size();
//!
//! job.send(next, b"hello")?;
//! assert_eq!(&*job.recv()?, b"hello");
//!
//! let mut window = job.allocate_window::<u64>(8)?;
//! window.fence()?;
//! window.accumulate(next, 3, &[5], Op::Sum)?;
//! window.fence()?;
//! assert_eq!(window.free()?[3], 5);
//! # Ok::<(), bnxt_re::comm::Error>(())
//! ```
//!
//! - A [`Job`] knows its ranks, and finds the [`Peer`] of each on first use.
//! - An [`Endpoint`] carries [`Message`]s to one rank, once and in order. It connects at the
//!   first send.
//! - A [`Counter`] counts completions of the [`Kinds`] that it is bound to.
//! - A [`Window`] is memory on every rank that the others put to, get from and accumulate into.
//!
//! `docs/guide/comm.md` is the guide.

#![forbid(unsafe_code)]

mod collective;
mod counter;
mod endpoint;
mod engine;
mod error;
mod exit;
mod job;
mod limits;
mod message;
mod peers;
mod progress;
mod tally;
mod transport;
mod waiting;
mod window;

pub use counter::Counter;
pub use endpoint::Endpoint;
pub use error::{Error, Failure, Result, WindowFault};
pub use job::{Job, JobBuilder};
pub use limits::Limits;
pub use message::{Message, SendBuffer};
#[doc(hidden)]
pub use peers::Directory;
pub use peers::{
    Exchange, ExchangeError, FabricExchange, Pairings, PairingsError, Peer, Record, Route,
    Unreachable,
};
pub use tally::Kinds;
pub use transport::State;
pub use window::{Element, Fetch, Integer, Lock, Op, Window};

/// What loom and the fuzzers drive. Nothing here is stable.
#[doc(hidden)]
pub mod internals {
    pub use super::tally::Count;
    pub use super::transport::wire;
    pub use super::waiting::{Attempt, Signal};
    pub use super::window::{FreeList, Operation, Staging, Verb, apply};
}

static_assertions::assert_impl_all!(Job: Send, Sync);
static_assertions::assert_impl_all!(Window<f64>: Send, Sync);
static_assertions::assert_impl_all!(Message: Send, Sync);
static_assertions::assert_impl_all!(Error: Send, Sync);
