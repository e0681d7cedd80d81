//! A descriptor that polls like the kernel's RDMA event files.
//!
//! It is a timerfd whose timer never runs. No other single descriptor has all of these: it is never
//! writable, each signal is a new `EPOLLET` edge, it can be cleared without blocking, and a blocking
//! `read` obeys `SA_RESTART`.

use nix::errno::Errno;
use nix::libc::{self, c_int, c_void, itimerspec, timespec};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const TFD_IOC_SET_TICKS: libc::Ioctl = libc::_IOW::<u64>(b'T' as u32, 0);

// A cancelled thread is unwound from inside this.
unsafe extern "C-unwind" {
    fn read(descriptor: c_int, into: *mut c_void, length: usize) -> isize;
}

/// A descriptor that is readable from [`Self::set`] until [`Self::clear`].
#[derive(Debug)]
pub struct ReadyFlag(AtomicI32);

/// The number after [`ReadyFlag::disown`], on which every call fails.
const NO_DESCRIPTOR: RawFd = RawFd::MAX;

impl ReadyFlag {
    /// A clear flag, whose descriptor is blocking.
    pub fn new() -> nix::Result<Self> {
        // SAFETY: the call takes no pointer.
        let made = unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC) };
        Ok(Self(Errno::result(made)?.into()))
    }

    /// Replaces the descriptor with the duplicate that `copy` returns.
    #[must_use]
    pub fn map_descriptor(mut self, copy: impl FnOnce(OwnedFd) -> OwnedFd) -> Self {
        Self(self.take_descriptor().map_or(NO_DESCRIPTOR, |own| copy(own).into_raw_fd()).into())
    }

    /// Leaves the descriptor open for somebody else to close, and goes on with `duplicate`, if any.
    pub fn disown(&self, duplicate: Option<OwnedFd>) {
        self.0.store(duplicate.map_or(NO_DESCRIPTOR, OwnedFd::into_raw_fd), Relaxed);
    }

    fn take_descriptor(&mut self) -> Option<OwnedFd> {
        let number = std::mem::replace(self.0.get_mut(), NO_DESCRIPTOR);
        // SAFETY: the flag owned it.
        (number != NO_DESCRIPTOR).then(|| unsafe { OwnedFd::from_raw_fd(number) })
    }

    /// Makes the descriptor readable, and wakes its waiters even if it already was.
    pub fn set(&self) {
        let ticks = 1_u64;
        // SAFETY: the call only reads the eight bytes.
        if unsafe { libc::ioctl(self.0.load(Relaxed), TFD_IOC_SET_TICKS, &raw const ticks) } != 0 {
            self.set_by_timer();
        }
    }

    /// The ioctl needs `CONFIG_CHECKPOINT_RESTORE`. A timer that is already due is slower.
    #[cold]
    fn set_by_timer(&self) {
        self.set_timer(1);
    }

    /// Makes the descriptor unreadable.
    pub fn clear(&self) {
        self.set_timer(0);
    }

    fn set_timer(&self, tv_nsec: libc::c_long) {
        let never = timespec { tv_sec: 0, tv_nsec: 0 };
        let timer = itimerspec { it_interval: never, it_value: timespec { tv_sec: 0, tv_nsec } };
        let (descriptor, old) = (self.0.load(Relaxed), std::ptr::null_mut());
        // SAFETY: the call only reads the structure.
        unsafe { libc::timerfd_settime(descriptor, libc::TFD_TIMER_ABSTIME, &timer, old) };
    }

    /// Waits until the flag is set, and clears it. `O_NONBLOCK`, signals and `pthread_cancel` act as
    /// on any `read`.
    pub fn take(&self) -> nix::Result<()> {
        let mut ticks = 0_u64;
        // SAFETY: there is room for the eight bytes.
        Errno::result(unsafe { read(self.0.load(Relaxed), (&raw mut ticks).cast(), 8) }).map(drop)
    }
}

impl AsFd for ReadyFlag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: only `drop` closes it, and no file can have the number `NO_DESCRIPTOR`.
        unsafe { BorrowedFd::borrow_raw(self.0.load(Relaxed)) }
    }
}

impl Drop for ReadyFlag {
    fn drop(&mut self) {
        self.take_descriptor();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

    #[test]
    fn each_way_of_setting_it_gives_one_edge_and_it_is_never_writable() {
        for set in [ReadyFlag::set, ReadyFlag::set_by_timer] {
            let (flag, epoll) = (ReadyFlag::new().unwrap(), Epoll::new(EpollCreateFlags::empty()));
            let wanted = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
            let (epoll, mut events) = (epoll.unwrap(), [EpollEvent::empty()]);
            epoll.add(&flag, EpollEvent::new(wanted, 0)).unwrap();
            for _ in 0..1000 {
                assert_eq!(epoll.wait(&mut events, 0_u8), Ok(0));
                set(&flag);
                assert_eq!(epoll.wait(&mut events, 5000_u16), Ok(1));
                assert_eq!(events[0].events(), EpollFlags::EPOLLIN);
            }
            set(&flag);
            flag.clear();
            assert_eq!(epoll.wait(&mut events, 0_u8), Ok(0));
        }
    }
}
