//! Connections by address, on rdma_cm.
//!
//! | File | Job |
//! | --- | --- |
//! | `builder`, `client`, `listener`, `connection` | The public types. They move QPs to RTS, on the program's threads |
//! | `manager`, `table` | A device's one event channel, the thread that reads it, and each id's phase |
//! | `failure` | Why a connection was not made, in words |
//! | `signal` | How threads and tasks wait for a change of phase |
//! | `emulated` | The emulator's channel. `bnxt_re_verbs::cm` has the system's |
//!
//! Each call that waits is a step that never blocks, which [`signal::Signal`] repeats. The blocking
//! and the async form share that step, and a future can be dropped only between two steps.

mod builder;
mod client;
mod connection;
mod emulated;
mod failure;
mod listener;
mod manager;
mod signal;
mod table;

pub use builder::ConnectionBuilder;
pub(super) use connection::Attachment;
pub use connection::Connection;
pub use listener::{ConnectRequest, Listener};
pub(super) use manager::LazyManager;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// As `bnxt_re_os::lock`, which under loom takes loom's mutex.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
