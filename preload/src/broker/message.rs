//! What passes between a process and its broker. Nothing here allocates.

use nix::errno::Errno;
use nix::libc::{self, c_int, cmsghdr, iovec, msghdr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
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

/// A control message that passes descriptors. The kernel closes those that do not fit.
#[repr(C)]
struct Rights {
    header: cmsghdr,
    descriptors: [RawFd; 2],
}

fn header(piece: &mut iovec, rights: &mut Rights, control_bytes: usize) -> msghdr {
    // SAFETY: it is integers and raw pointers.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (piece, 1);
    (message.msg_control, message.msg_controllen) =
        (std::ptr::from_mut(rights).cast(), control_bytes);
    message
}

impl Rights {
    fn none() -> Self {
        // SAFETY: it is integers.
        Self { header: unsafe { std::mem::zeroed() }, descriptors: [-1; 2] }
    }
}

pub fn send(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptors: [Option<BorrowedFd<'_>>; 2],
) -> nix::Result<()> {
    let mut rights = Rights::none();
    let mut length = size_of::<cmsghdr>();
    for (raw, descriptor) in rights.descriptors.iter_mut().zip(descriptors.iter().flatten()) {
        *raw = descriptor.as_raw_fd();
        length += size_of::<RawFd>();
    }
    rights.header.cmsg_len = length;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    let mut piece = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let message = header(&mut piece, &mut rights, length);
    loop {
        // SAFETY: the message points to `bytes` and `rights`, with their sizes.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) };
        match Errno::result(sent) {
            Err(Errno::EINTR) => {}
            sent => return sent.map(drop),
        }
    }
}

/// Waits for a message. It gives EPIPE if the other end has been closed, or has sent something else.
pub fn receive<T: FromBytes + IntoBytes>(
    socket: BorrowedFd<'_>,
) -> nix::Result<(T, [Option<OwnedFd>; 2])> {
    let (mut value, mut rights) = (T::new_zeroed(), Rights::none());
    let mut piece = iovec { iov_base: (&raw mut value).cast(), iov_len: size_of::<T>() };
    let length = loop {
        let _ = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], PollTimeout::NONE);
        let mut message = header(&mut piece, &mut rights, size_of::<Rights>());
        let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        // SAFETY: the message points to `value` and `rights`, with their sizes.
        match Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) }) {
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            length => break length? as usize,
        }
    };
    // SAFETY: the kernel has just made these for us, and nothing else owns them.
    let own = |raw: RawFd| (raw >= 0).then(|| unsafe { OwnedFd::from_raw_fd(raw) });
    let descriptors = rights.descriptors.map(own);
    if length == size_of::<T>() { Ok((value, descriptors)) } else { Err(Errno::EPIPE) }
}
