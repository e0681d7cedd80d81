//! Receiving file descriptors over a Unix socket (`SCM_RIGHTS`).

use nix::errno::Errno;
use nix::libc::{self, cmsghdr, iovec, msghdr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// A control message that passes descriptors. The kernel closes those that do not fit.
#[repr(C)]
struct Rights {
    header: cmsghdr,
    descriptors: [RawFd; 2],
}

/// Receives one message without blocking, and returns its length and up to two descriptors. A
/// process that has run out of descriptors gets the message without them.
///
/// Nothing is allocated. nix is not used, because it leaks the descriptors of a truncated control message.
pub fn receive_with_descriptors(
    socket: BorrowedFd<'_>,
    bytes: &mut [u8],
) -> nix::Result<(usize, [Option<OwnedFd>; 2])> {
    // SAFETY: both are integers and raw pointers.
    let (mut rights, mut message): (Rights, msghdr) = unsafe { std::mem::zeroed() };
    let mut piece = iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the message points to `bytes` and `rights`, with their sizes.
    let length = Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) })?;
    let Rights { header, descriptors } = rights;
    let filled: usize = match (header.cmsg_level, header.cmsg_type) {
        (libc::SOL_SOCKET, libc::SCM_RIGHTS) => header.cmsg_len as _,
        _ => 0,
    };
    let count = filled.saturating_sub(size_of::<cmsghdr>()) / size_of::<RawFd>();
    // SAFETY: the kernel has just made these for us, and nothing else owns them.
    let own = |descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) };
    Ok((length as usize, [0, 1].map(|at| (at < count).then(|| own(descriptors[at])))))
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
    use std::io::{IoSlice, Read};
    use std::os::fd::{AsFd, AsRawFd};
    use std::os::unix::net::UnixStream;

    #[test]
    fn no_descriptor_is_left_open_however_many_come() {
        let (from, to) = UnixStream::pair().unwrap();
        for count in 1..=5 {
            let (mut watched, passed) = UnixStream::pair().unwrap();
            let rights = [ControlMessage::ScmRights(&vec![passed.as_raw_fd(); count])];
            let bytes = [IoSlice::new(b"abc")];
            sendmsg::<()>(from.as_raw_fd(), &bytes, &rights, MsgFlags::empty(), None).unwrap();
            let (length, got) = super::receive_with_descriptors(to.as_fd(), &mut [0; 8]).unwrap();
            assert_eq!((length, got.iter().flatten().count()), (3, count.min(2)));
            drop((passed, got));
            watched.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
            assert_eq!(watched.read(&mut [0]).unwrap(), 0);
        }
    }
}
