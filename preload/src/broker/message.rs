//! The messages between a process and its broker. Nothing here allocates.

use nix::errno::Errno;
use nix::libc::{self, c_int, cmsghdr, iovec, msghdr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

const PATH_BYTES: usize = 128;

/// An operation that the broker performs for a client.
#[derive(Clone, Copy, TryFromBytes)]
#[repr(u32)]
pub enum Operation {
    /// The argument holds the flags of `open`.
    Open,
    Mkdir,
    Unlink,
    Rename,
    /// Binds a socket and listens on it, so that `SO_PEERCRED` reports the fabric's user.
    Listen,
    Connect,
    /// Creates a socket bound to the RoCEv2 port on one of the run's addresses. The argument is twice
    /// the address's index, plus one for the fabric's first such socket.
    BindRocePort,
}

/// A file that the broker serves: the index of a root, and a path relative to that root.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub root: usize,
    pub path: &'a [u8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    operation: u32,
    pub argument: c_int,
    locations: [RawLocation; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawLocation {
    root: u32,
    path: [u8; PATH_BYTES],
}

impl Request {
    pub fn new(
        operation: Operation,
        argument: c_int,
        locations: &[Location<'_>],
    ) -> nix::Result<Self> {
        let mut request = Self { operation: operation as u32, argument, ..Self::new_zeroed() };
        for (raw, location) in request.locations.iter_mut().zip(locations) {
            let buffer = raw.path[..PATH_BYTES - 1].get_mut(..location.path.len());
            buffer.ok_or(Errno::ENAMETOOLONG)?.copy_from_slice(location.path);
            raw.root = location.root as u32;
        }
        Ok(request)
    }

    pub fn operation(&self) -> nix::Result<Operation> {
        Operation::try_read_from_bytes(self.operation.as_bytes()).or(Err(Errno::EINVAL))
    }

    pub fn location(&self, index: usize) -> nix::Result<Location<'_>> {
        let RawLocation { root, path } = &self.locations[index];
        let path = CStr::from_bytes_until_nul(path).or(Err(Errno::EINVAL))?.to_bytes();
        Ok(Location { root: *root as usize, path })
    }
}

/// An `SCM_RIGHTS` control message.
#[repr(C)]
struct Rights {
    header: cmsghdr,
    descriptors: [RawFd; 2],
}

/// Sends a message with up to two descriptors. nix's `sendmsg` would allocate.
pub fn send(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptors: [Option<BorrowedFd<'_>>; 2],
) -> nix::Result<()> {
    // SAFETY: both structs hold only integers and raw pointers.
    let (mut rights, mut message): (Rights, msghdr) = unsafe { std::mem::zeroed() };
    let mut length = size_of::<cmsghdr>();
    for (raw, descriptor) in rights.descriptors.iter_mut().zip(descriptors.iter().flatten()) {
        *raw = descriptor.as_raw_fd();
        length += size_of::<RawFd>();
    }
    rights.header.cmsg_len = length;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    let mut piece = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), length);
    loop {
        // SAFETY: the message points to `bytes` and `rights`, with their sizes.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) };
        match Errno::result(sent) {
            Err(Errno::EINTR) => {}
            sent => return sent.map(drop),
        }
    }
}

/// Waits for a `T`. Returns EPIPE if the peer has closed the socket, or sent a shorter message.
pub fn receive<T: FromBytes + IntoBytes>(
    socket: BorrowedFd<'_>,
) -> nix::Result<(T, [Option<OwnedFd>; 2])> {
    let mut value = T::new_zeroed();
    let (length, descriptors) = loop {
        let _ = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], PollTimeout::NONE);
        match bnxt_re_os::receive_with_descriptors(socket, value.as_mut_bytes()) {
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            received => break received?,
        }
    };
    if length == size_of::<T>() { Ok((value, descriptors)) } else { Err(Errno::EPIPE) }
}
