//! What passes between a process and its broker. Nothing here allocates.

use nix::errno::Errno;
use nix::libc::{self, c_int, cmsghdr, iovec, msghdr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

const PATH_BYTES: usize = 128;

/// What the broker can be asked to do.
#[derive(Clone, Copy, TryFromBytes)]
#[repr(u32)]
pub enum Operation {
    /// The argument holds the flags of `open`.
    Open,
    MakeFolder,
    Unlink,
    Rename,
    /// Binds a socket and makes it listen. Its clients then see the fabric's user as their peer.
    Listen,
    Connect,
    /// Makes a socket that is bound to the RoCEv2 port on the run's address. The argument says
    /// whether it is the fabric's first.
    BindRocePort,
}

/// A file that the broker serves: the index of one of its roots, and the path from there.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub root: usize,
    pub path: &'a [u8],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    operation: u32,
    pub argument: c_int,
    places: [RawPlace; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawPlace {
    root: u32,
    path: [u8; PATH_BYTES],
}

impl Request {
    pub fn new(operation: Operation, argument: c_int, places: &[Place<'_>]) -> nix::Result<Self> {
        let mut request = Self { operation: operation as u32, argument, ..Self::new_zeroed() };
        for (raw, place) in request.places.iter_mut().zip(places) {
            let room = raw.path[..PATH_BYTES - 1].get_mut(..place.path.len());
            room.ok_or(Errno::ENAMETOOLONG)?.copy_from_slice(place.path);
            raw.root = place.root as u32;
        }
        Ok(request)
    }

    pub fn operation(&self) -> nix::Result<Operation> {
        Operation::try_read_from_bytes(self.operation.as_bytes()).or(Err(Errno::EINVAL))
    }

    pub fn place(&self, index: usize) -> nix::Result<Place<'_>> {
        let RawPlace { root, path } = &self.places[index];
        let path = CStr::from_bytes_until_nul(path).or(Err(Errno::EINVAL))?.to_bytes();
        Ok(Place { root: *root as usize, path })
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
