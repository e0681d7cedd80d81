//! Registers a descriptor with tokio's reactor.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use tokio::io::{Interest, unix::AsyncFd};

pub fn register(descriptor: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    let descriptor = descriptor.try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}
