//! Who runs an engine: the program's polls, or the background thread.
//!
//! Polls that keep finding work earn a *lease* on a role, and peers then stop waking the
//! background thread for it. That thread ends the leases when a tick passes with no poll.

use bnxt_re_backend::{OsContext, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// An engine's two jobs. A program may poll for its own answers and yet never for requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Responder,
    Requester,
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Responder, Self::Requester];
}

/// The sum of the reasons for which an engine's eventfd was written, each in a field of its own.
#[derive(Clone, Copy)]
pub struct Wake(u64);

impl Wake {
    /// A request has come.
    pub const REQUEST: u64 = 1;
    /// An answer has come.
    pub const ANSWER: u64 = 1 << 16;
    /// Run the engine, whoever holds its leases.
    pub const TAKE_OVER: u64 = 1 << 32;
    /// A lease has begun, so ticks must too.
    pub const LEASED: u64 = 1 << 52;

    pub fn has(self, reason: u64) -> bool {
        self.0 & (reason * 0xffff) != 0
    }
}

/// What the background thread knows of an engine without taking its lock.
pub struct Watch {
    held: [AtomicBool; 2],
    waker: EventFd,
}

impl Watch {
    pub fn new() -> Result<Self> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self { held: Default::default(), waker: waker.in_order_to("make an engine's waker")? })
    }

    pub fn holds(&self, role: Role) -> bool {
        self.held[role as usize].load(Acquire)
    }

    pub fn holds_any(&self) -> bool {
        Role::BOTH.into_iter().any(|role| self.holds(role))
    }

    pub fn wake(&self, reason: u64) {
        // It fails only if it is full, and then it is readable already.
        let _ = bnxt_re_os::uncancelled(|| self.waker.write(reason));
    }

    pub fn take_wakes(&self) -> Wake {
        Wake(self.waker.read().unwrap_or(0))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}

/// For each role, the useful polls still needed for its lease. Zero means that it is held.
pub struct PollingMode([u8; 2]);

impl PollingMode {
    /// The price after a lease has run out.
    pub const AFTER_EXPIRY: u8 = 2;
    /// The price after one has kept a request from the network waiting, which no peer can end.
    pub const AFTER_NEGLECT: u8 = u8::MAX;
    /// The price after arming a CQ, since the program is probably about to sleep.
    pub const AFTER_ARMING: u8 = 16;

    pub fn new() -> Self {
        Self([Self::AFTER_EXPIRY; 2])
    }

    #[inline(always)]
    pub fn holds(&self, role: Role) -> bool {
        self.0[role as usize] == 0
    }

    /// Counts a useful poll towards a lease that is not held, and says whether it now is.
    pub fn earn(&mut self, role: Role, watch: &Watch) -> bool {
        self.0[role as usize] -= 1;
        if self.holds(role) {
            let ticking = watch.holds_any();
            watch.held[role as usize].store(true, Release);
            if !ticking {
                watch.wake(Wake::LEASED);
            }
        }
        self.holds(role)
    }

    /// Has the next useful poll earn each lease, unless neglect has raised its price.
    pub fn cheapen(&mut self) {
        self.0 = self.0.map(|price| if price > Self::AFTER_ARMING { price } else { price.min(1) });
    }

    /// Ends both leases, and says whether either was held.
    pub fn end(&mut self, price: u8, watch: &Watch) -> bool {
        let held = self.0.contains(&0);
        self.0 = [price; 2];
        watch.held.iter().for_each(|held| held.store(false, Release));
        held
    }
}
