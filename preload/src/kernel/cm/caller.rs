//! The calling thread: the memory that its commands point to, and its cancellation.

#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::libc::{MSG_PEEK, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

// `pthread_cancel` unwinds out of these.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, into: *mut c_void, length: usize, flags: c_int) -> isize;
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Where a command's reply goes.
pub struct ReplyTo<T>(*mut T);

impl<T: IntoBytes + Immutable> ReplyTo<T> {
    /// Checked before the command has any effect.
    pub fn new(address: u64, room: u16) -> Result<Self, Errno> {
        match address {
            _ if usize::from(room) < size_of::<T>() => Err(Errno::ENOSPC),
            0 => Err(Errno::EFAULT),
            _ => Ok(Self(ptr::with_exposed_provenance_mut(address as usize))),
        }
    }

    pub fn put(self, reply: T) {
        // SAFETY: the command that is being served gave this address, with room for a `T`.
        unsafe { self.0.write_unaligned(reply) }
    }
}

/// Reads an option's value.
pub fn fetch<T: FromBytes>(address: u64, length: u32) -> Result<T, Errno> {
    match address {
        _ if length as usize != size_of::<T>() => Err(Errno::EINVAL),
        0 => Err(Errno::EFAULT),
        // SAFETY: the command that is being served gave this address, and the length of a `T`.
        _ => Ok(unsafe { ptr::with_exposed_provenance::<T>(address as usize).read_unaligned() }),
    }
}

/// Runs `act` whole, as the kernel would, though it passes through cancellation points.
pub fn uncancelled<R>(act: impl FnOnce() -> R) -> R {
    let mut state = 0;
    // SAFETY: it only writes the old state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = act();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// Waits for a socket to be readable. O_NONBLOCK, signals and cancellation act as on a `read`.
pub fn await_readable(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut byte = 0_u8;
    // SAFETY: there is room for the one byte.
    Errno::result(unsafe { recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, MSG_PEEK) })
        .map(drop)
}
