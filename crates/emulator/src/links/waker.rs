//! The eventfd by which peers wake an engine's progress thread, and the engine's polling mode as
//! that thread sees it.

use bnxt_re_backend::{OsContext, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// An engine's two roles. A program may poll for its own completions, and yet never for requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Responder,
    Requester,
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Responder, Self::Requester];
}

/// The value read from an engine's eventfd. Each reason adds to a bit field of its own.
#[derive(Clone, Copy)]
pub struct Wake(u64);

impl Wake {
    /// A request has come.
    pub const REQUEST: u64 = 1;
    /// A response has come.
    pub const RESPONSE: u64 = 1 << 16;
    /// Run the engine, even if it is in polling mode.
    pub const TAKE_OVER: u64 = 1 << 32;

    pub fn has(self, reason: u64) -> bool {
        self.0 & (reason * 0xffff) != 0
    }
}

/// What the progress thread knows of an engine without taking its lock.
pub struct Waker {
    polling: [AtomicBool; 2],
    eventfd: EventFd,
}

impl Waker {
    pub fn new() -> Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            polling: Default::default(),
            eventfd: eventfd.in_order_to("make an engine's waker")?,
        })
    }

    pub fn is_polling(&self, role: Role) -> bool {
        self.polling[role as usize].load(Acquire)
    }

    pub fn set_polling(&self, role: Role, is_polling: bool) {
        self.polling[role as usize].store(is_polling, Release);
    }

    pub fn is_polling_any(&self) -> bool {
        Role::BOTH.into_iter().any(|role| self.is_polling(role))
    }

    pub fn wake(&self, reason: u64) {
        // The write fails only if the counter is full, and then it is readable already.
        let _ = bnxt_re_os::uncancelled(|| self.eventfd.write(reason));
    }

    pub fn take_wakes(&self) -> Wake {
        Wake(self.eventfd.read().unwrap_or(0))
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
