//! Hooks on the socket functions, which make a Unix socket look like an RDMA netlink socket.

use crate::kernel::netlink::{self, Address, Socket};
use crate::kernel::nodes::{self, may_have_node};
use crate::runtime::errno::{fail, keeping_errno, ssize, status};
use nix::errno::Errno;
use nix::libc::{self, c_int, c_uint, iovec, mmsghdr, msghdr, socklen_t};
use std::ptr::null;
use std::slice;
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The largest datagram that Linux accepts by default (`wmem_default`).
const MAX_BYTES: usize = 208 << 10;

#[inline]
fn find(descriptor: c_int) -> Option<Arc<Socket>> {
    may_have_node(descriptor).then(|| keeping_errno(|| nodes::find_as(descriptor)))?
}

/// # Safety
/// `from` is null or has `length` bytes.
unsafe fn read_address(from: *const u8, length: socklen_t) -> Result<Address, Errno> {
    if from.is_null() {
        return Err(Errno::EFAULT);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice::from_raw_parts(from, length as usize) };
    match Address::read_from_prefix(bytes) {
        Ok((address, _)) if address.family == Address::KERNEL.family => Ok(address),
        _ => Err(Errno::EINVAL),
    }
}

/// A value-result buffer for an address or a socket option. A longer value is truncated.
#[derive(Clone, Copy)]
struct Output {
    to: *mut u8,
    length: *mut socklen_t,
    room: usize,
}

impl Output {
    /// # Safety
    /// Unless either is null, `to` has room for `*length` bytes while the result is in use.
    unsafe fn new(to: *mut u8, length: *mut socklen_t) -> Result<Self, Errno> {
        match to.is_null() || length.is_null() {
            true => Err(Errno::EFAULT),
            // SAFETY: the caller's promise.
            false => Ok(Self { to, length, room: unsafe { *length } as usize }),
        }
    }

    fn put(self, value: impl IntoBytes + Immutable) {
        let bytes = value.as_bytes();
        // SAFETY: the promise made to `new`.
        unsafe {
            self.to.copy_from(bytes.as_ptr(), bytes.len().min(self.room));
            *self.length = bytes.len() as socklen_t;
        }
    }
}

/// # Safety
/// The iovecs and the address must be valid for `sendmsg`.
unsafe fn send_pieces(
    socket: &Socket,
    descriptor: c_int,
    (pieces, count): (*const iovec, usize),
    (address, address_length): (*const u8, socklen_t),
) -> isize {
    // SAFETY: the caller's promise.
    let send = || unsafe {
        if !address.is_null() && address_length != 0 {
            socket.connect(read_address(address, address_length)?)?;
        }
        if count > libc::UIO_MAXIOV as usize {
            return Err(Errno::EMSGSIZE);
        }
        let mut datagram = Vec::new();
        for index in 0..count {
            let piece = pieces.as_ref().map(|_| *pieces.add(index)).ok_or(Errno::EFAULT)?;
            match (piece.iov_base.cast::<u8>(), piece.iov_len) {
                (_, 0) => {}
                (_, length) if length > MAX_BYTES - datagram.len() => return Err(Errno::EMSGSIZE),
                (base, _) if base.is_null() => return Err(Errno::EFAULT),
                (base, length) => datagram.extend(slice::from_raw_parts(base, length)),
            }
        }
        socket.send(descriptor, &datagram)
    };
    ssize(keeping_errno(send))
}

/// # Safety
/// `message` is as `sendmsg` takes it.
unsafe fn send_message(socket: &Socket, descriptor: c_int, message: *const msghdr) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(it) = message.as_ref() else { return fail(Errno::EFAULT) };
        let address = (it.msg_name.cast_const().cast(), it.msg_namelen);
        send_pieces(socket, descriptor, (it.msg_iov, it.msg_iovlen), address)
    }
}

/// # Safety
/// `message` is as `recvmsg` takes it, while the result is in use.
unsafe fn sender_of(message: *mut msghdr) -> Option<Output> {
    // SAFETY: the caller's promise.
    unsafe { Output::new(message.as_ref()?.msg_name.cast(), &raw mut (*message).msg_namelen).ok() }
}

/// Runs a receive call. On a netlink socket, it then reports the kernel as each message's sender.
///
/// `senders` is evaluated first, since the call overwrites the sizes of the address buffers.
#[inline]
fn receive<Senders: IntoIterator<Item = Option<Output>>>(
    descriptor: c_int,
    senders: impl FnOnce() -> Senders,
    real: impl FnOnce() -> isize,
) -> isize {
    let Some(socket) = find(descriptor) else { return real() };
    let (senders, result) = (senders(), real());
    if result >= 0 {
        // `recvmmsg` counts messages. The other calls have one sender, even for 0 bytes.
        let senders = senders.into_iter().take(result.max(1) as usize);
        senders.flatten().for_each(|sender| sender.put(Address::KERNEL));
        keeping_errno(|| socket.refill(descriptor));
    }
    result
}

hooks! { real;
    [socket](domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        match (domain, protocol) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA) => {
                keeping_errno(|| netlink::open(kind)).unwrap_or_else(fail)
            }
            _ => real(domain, kind, protocol),
        }
    }
    [bind](fd: c_int, address: *const u8, length: socklen_t) -> c_int {
        let Some(socket) = find(fd) else { return real(fd, address, length) };
        status(keeping_errno(|| socket.bind(read_address(address, length)?)))
    }
    [connect](fd: c_int, address: *const u8, length: socklen_t) -> c_int {
        let Some(socket) = find(fd) else { return real(fd, address, length) };
        status(keeping_errno(|| socket.connect(read_address(address, length)?)))
    }
    [getsockname](fd: c_int, to: *mut u8, length: *mut socklen_t) -> c_int {
        let Some(socket) = find(fd) else { return real(fd, to, length) };
        status(keeping_errno(|| Output::new(to, length).map(|output| output.put(socket.address()))))
    }
    [getpeername](fd: c_int, to: *mut u8, length: *mut socklen_t) -> c_int {
        let Some(_) = find(fd) else { return real(fd, to, length) };
        status(keeping_errno(|| Output::new(to, length).map(|output| output.put(Address::KERNEL))))
    }
    [setsockopt](fd: c_int, level: c_int, name: c_int, value: *const u8, length: socklen_t) -> c_int {
        if level != libc::SOL_NETLINK || find(fd).is_none() {
            return real(fd, level, name, value, length);
        }
        // Devices are never added or removed, so no multicast group has messages. No error has an
        // extended ACK.
        match name {
            libc::NETLINK_ADD_MEMBERSHIP
            | libc::NETLINK_DROP_MEMBERSHIP
            | libc::NETLINK_BROADCAST_ERROR
            | libc::NETLINK_NO_ENOBUFS
            | libc::NETLINK_CAP_ACK
            | libc::NETLINK_EXT_ACK
            | libc::NETLINK_GET_STRICT_CHK => 0,
            _ => fail(Errno::ENOPROTOOPT),
        }
    }
    [getsockopt](fd: c_int, level: c_int, name: c_int, to: *mut u8, length: *mut socklen_t) -> c_int {
        let value = find(fd).and_then(|socket| match (level, name) {
            (libc::SOL_SOCKET, libc::SO_DOMAIN) => Some(libc::AF_NETLINK),
            (libc::SOL_SOCKET, libc::SO_PROTOCOL) => Some(libc::NETLINK_RDMA),
            (libc::SOL_SOCKET, libc::SO_TYPE) => Some(socket.kind),
            _ => None,
        });
        let Some(value) = value else { return real(fd, level, name, to, length) };
        status(keeping_errno(|| Output::new(to, length).map(|output| output.put(value))))
    }
    [send](fd: c_int, bytes: *mut u8, count: usize, flags: c_int) -> isize {
        let Some(socket) = find(fd) else { return real(fd, bytes, count, flags) };
        let piece = iovec { iov_base: bytes.cast(), iov_len: count };
        send_pieces(&socket, fd, (&piece, 1), (null(), 0))
    }
    [sendto](fd: c_int, bytes: *mut u8, count: usize, flags: c_int, address: *const u8, length: socklen_t) -> isize {
        let Some(socket) = find(fd) else { return real(fd, bytes, count, flags, address, length) };
        let piece = iovec { iov_base: bytes.cast(), iov_len: count };
        send_pieces(&socket, fd, (&piece, 1), (address, length))
    }
    [writev](fd: c_int, pieces: *const iovec, count: c_int) -> isize {
        let Some(socket) = find(fd) else { return real(fd, pieces, count) };
        send_pieces(&socket, fd, (pieces, count as usize), (null(), 0))
    }
    [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        let Some(socket) = find(fd) else { return real(fd, message, flags) };
        send_message(&socket, fd, message)
    }
    [sendmmsg](fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        let Some(socket) = find(fd) else { return real(fd, messages, count, flags) };
        for index in 0..count as usize {
            match send_message(&socket, fd, messages.wrapping_add(index).cast()) {
                ..0 => return if index == 0 { -1 } else { index as c_int },
                length => (*messages.add(index)).msg_len = length as c_uint,
            }
        }
        count as c_int
    }
    [recv](fd: c_int, into: *mut u8, count: usize, flags: c_int) -> isize {
        receive(fd, || [], || real(fd, into, count, flags))
    }
    [__recv_chk](fd: c_int, into: *mut u8, count: usize, room: usize, flags: c_int) -> isize {
        receive(fd, || [], || real(fd, into, count, room, flags))
    }
    [readv](fd: c_int, pieces: *const iovec, count: c_int) -> isize {
        receive(fd, || [], || real(fd, pieces, count))
    }
    [recvfrom](fd: c_int, into: *mut u8, count: usize, flags: c_int, from: *mut u8, length: *mut socklen_t) -> isize {
        receive(fd, || [Output::new(from, length).ok()], || real(fd, into, count, flags, from, length))
    }
    [__recvfrom_chk](fd: c_int, into: *mut u8, count: usize, room: usize, flags: c_int, from: *mut u8, length: *mut socklen_t) -> isize {
        receive(fd, || [Output::new(from, length).ok()], || real(fd, into, count, room, flags, from, length))
    }
    [recvmsg](fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        receive(fd, || [sender_of(message)], || real(fd, message, flags))
    }
    [recvmmsg](fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut libc::timespec) -> c_int {
        let each = 0..count.min(libc::UIO_MAXIOV as c_uint) as usize;
        let senders = || Vec::from_iter(each.map(|index| sender_of(messages.wrapping_add(index).cast())));
        receive(fd, senders, || real(fd, messages, count, flags, timeout) as isize) as c_int
    }
}
