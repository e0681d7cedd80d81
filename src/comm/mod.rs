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

// This module uses only the crate's public API and `bnxt-re-os`: tests/comm_boundary.rs compiles
// it from outside. Each layer uses those before it: `peers`, `transport`, `rma`, `progress`, `job`,
// `window`.

mod body;
mod counting;
mod error;
mod job;
mod limits;
mod message;
mod peers;
mod pmix;
mod pool;
mod progress;
mod rma;
mod transport;
mod waiting;
mod window;

use body::Body;
pub use counting::Kinds;
use counting::{CounterBindings, CounterState, OpCounts};
pub use error::{Error, Failure, Result, WindowFault};
pub use job::{Counter, Endpoint, Job, JobBuilder};
pub use limits::Limits;
use limits::ranges;
pub use message::{Message, SendBuffer};
pub use peers::{
    Exchange, ExchangeError, FabricExchange, Pairings, PairingsError, Peer, Record, Route,
    Unreachable,
};
use pool::{FreeList, Pool};
pub use rma::{Element, Integer, Op};
pub use transport::{Lock, State};
use waiting::{WaitQueue, WaitStep};
pub use window::{Fetch, Window};

/// Parts of the implementation that the tests, the fuzzers and loom drive directly. They may
/// change in any release.
#[cfg(feature = "test-support")]
pub mod test_support {
    pub use super::counting::CounterState;
    pub use super::peers::Directory;
    pub use super::rma::{Operation, RmaOpcode, SpareFragments, Staging, apply};
    pub use super::transport::wire;
    pub use super::waiting::{WaitQueue, WaitStep};
}
