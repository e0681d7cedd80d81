//! The ranks of a job: their addresses, and which local device reaches each.

mod directory;
mod exchange;
mod fabric;
mod launcher;
mod pairings;
mod peer;
mod pmix;
mod record;

pub use directory::Directory;
pub use exchange::{Exchange, ExchangeError};
pub use fabric::FabricExchange;
pub(crate) use launcher::exchange_from_env;
pub use pairings::{Pairings, PairingsError};
pub use peer::{Peer, Route, Unreachable};
pub use record::Record;

/// An environment variable's value, unless it is empty.
fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
