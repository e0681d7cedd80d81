//! The layers above verbs.

#![forbid(unsafe_code)]

#[allow(dead_code, unused_imports)]
mod peers;

#[doc(hidden)]
pub use peers::Directory;
pub use peers::{
    Exchange, ExchangeError, FabricExchange, Pairings, PairingsError, Peer, Record, Route,
    Unreachable,
};
