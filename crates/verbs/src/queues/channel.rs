//! A CQ's completion channel, and the descriptor that the program waits on.

use crate::Context;
use crate::abi::objects as raw;
use crate::library::{created, set_nonblocking};
use bnxt_re_backend::{OsContext, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

pub struct Channel {
    raw: NonNull<raw::Channel>,
    /// Made on first use, since many CQs are only polled.
    wakeups: OnceLock<Wakeups>,
    context: Arc<Context>,
}

/// A device raises no event for a completion that came before its CQ was armed, so this library does.
struct Wakeups {
    own: EventFd,
    /// Readable while the channel or `own` is.
    either: Epoll,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = created(|| unsafe { (context.library().ibv_create_comp_channel)(context.raw()) });
        let raw = raw.in_order_to("create a CQ's completion channel")?;
        let channel = Self { raw, wakeups: OnceLock::new(), context: context.clone() };
        set_nonblocking(channel.events())?;
        Ok(channel)
    }

    pub fn raw(&self) -> *mut raw::Channel {
        self.raw.as_ptr()
    }

    fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }

    /// A descriptor that is readable from an event or a [`Self::signal`] until [`Self::clear`].
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.context.check_owner()?;
        if self.wakeups.get().is_none() {
            _ = self.wakeups.set(self.make_wakeups().in_order_to("make a CQ's descriptor")?);
        }
        Ok(self.wakeups.wait().either.0.as_fd())
    }

    fn make_wakeups(&self) -> nix::Result<Wakeups> {
        let own = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in [own.as_fd(), self.events()] {
            either.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Wakeups { own, either })
    }

    pub fn signal(&self) {
        if let Some(wakeups) = self.wakeups.get() {
            _ = wakeups.own.write(1);
        }
    }

    /// Takes and acknowledges every event, so that destroying the CQ never has to wait.
    pub fn clear(&self) {
        let (library, mut cq, mut cq_context) = (self.context.library(), null_mut(), null_mut());
        // SAFETY: the channel exists, and an event's CQ does until it has been acknowledged.
        unsafe {
            while (library.ibv_get_cq_event)(self.raw(), &mut cq, &mut cq_context) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
        }
        if let Some(wakeups) = self.wakeups.get() {
            _ = wakeups.own.read();
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: it is destroyed once. The call fails if its CQ could not be destroyed.
            unsafe { (self.context.library().ibv_destroy_comp_channel)(self.raw()) };
        }
    }
}
