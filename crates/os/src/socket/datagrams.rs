//! Batched UDP I/O: `sendmmsg` and `recvmmsg`, with control messages for each datagram.

use nix::errno::Errno;
use nix::libc::{self, c_int, cmsghdr, iovec, mmsghdr};
use std::ffi::CStr;
use std::mem::zeroed;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The level and name of a socket option or control message whose value is an `int`.
pub type Setting = (c_int, c_int);

/// A control message of up to eight bytes, as the kernel lays it out.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    header: cmsghdr,
    value: [u8; size_of::<usize>()],
}

/// One datagram's peer address, control messages and position in the batch's buffer.
pub struct Label {
    /// Holds a `sockaddr_in` too: an IPv4 address lies at the offset of `sin6_flowinfo`.
    peer: libc::sockaddr_in6,
    controls: [Control; 4],
    count: usize,
    /// Where the datagram is in its buffer.
    pub range: Range<usize>,
}

impl Label {
    fn blank(range: Range<usize>) -> Self {
        // SAFETY: both are plain integers.
        let (peer, controls) = unsafe { zeroed() };
        Self { peer, controls, count: 0, range }
    }

    /// Describes a datagram to send to `peer`.
    pub fn to(peer: SocketAddr, range: Range<usize>) -> Self {
        let mut label = Self::blank(range);
        let own = &mut label.peer;
        own.sin6_port = peer.port().to_be();
        match peer {
            SocketAddr::V4(peer) => {
                own.sin6_family = libc::AF_INET as _;
                own.sin6_flowinfo = u32::from_ne_bytes(peer.ip().octets());
            }
            SocketAddr::V6(peer) => {
                (own.sin6_family, own.sin6_flowinfo) = (libc::AF_INET6 as _, peer.flowinfo());
                (own.sin6_addr.s6_addr, own.sin6_scope_id) = (peer.ip().octets(), peer.scope_id());
            }
        }
        label
    }

    /// Adds a control message of at most four bytes.
    ///
    /// # Panics
    /// On the fifth message.
    pub fn set(&mut self, (level, name): Setting, bytes: &[u8]) {
        let Control { header, value } = &mut self.controls[self.count];
        value[..bytes.len()].copy_from_slice(bytes);
        (header.cmsg_level, header.cmsg_type) = (level, name);
        header.cmsg_len = (size_of::<cmsghdr>() + bytes.len()) as _;
        self.count += 1;
    }

    /// The first four bytes of a control message, if the datagram has it.
    pub fn get(&self, setting: Setting) -> Option<[u8; 4]> {
        let is_it = |it: &&Control| (it.header.cmsg_level, it.header.cmsg_type) == setting;
        self.controls[..self.count].iter().find(is_it)?.value.first_chunk().copied()
    }

    /// The sender's address (IPv4-mapped for IPv4) and port.
    pub fn sender(&self) -> (Ipv6Addr, u16) {
        let address = match c_int::from(self.peer.sin6_family) {
            libc::AF_INET => Ipv4Addr::from(self.peer.sin6_flowinfo.to_ne_bytes()).to_ipv6_mapped(),
            _ => self.peer.sin6_addr.s6_addr.into(),
        };
        (address, u16::from_be(self.peer.sin6_port))
    }
}

/// A batch of datagrams, with reusable space for the kernel's message headers.
#[derive(Default)]
pub struct Datagrams {
    /// The datagrams to send, or those last received.
    pub labels: Vec<Label>,
    headers: Vec<mmsghdr>,
    pieces: Vec<iovec>,
}

// SAFETY: the raw pointers are rebuilt for each call, and unused between calls.
unsafe impl Send for Datagrams {}

impl Datagrams {
    /// Builds a message header for each label from `first` on, pointing into the buffer.
    fn build_headers(&mut self, first: usize, bytes: *mut u8, length: usize) {
        self.pieces.clear();
        self.pieces.extend(self.labels[first..].iter().map(|Label { range, .. }| {
            assert!(range.start <= range.end && range.end <= length);
            iovec { iov_base: bytes.wrapping_add(range.start).cast(), iov_len: range.len() }
        }));
        self.headers.clear();
        for (label, piece) in self.labels[first..].iter_mut().zip(&mut self.pieces) {
            // SAFETY: it is integers and raw pointers.
            let mut header: mmsghdr = unsafe { zeroed() };
            let message = &mut header.msg_hdr;
            message.msg_name = (&raw mut label.peer).cast();
            message.msg_namelen = size_of_val(&label.peer) as _;
            (message.msg_iov, message.msg_iovlen) = (piece, 1);
            message.msg_control = (&raw mut label.controls).cast();
            message.msg_controllen = size_of_val(&label.controls[..label.count]) as _;
            self.headers.push(header);
        }
    }

    /// Sends the datagrams from index `first` on, and returns how many were sent. An error applies
    /// to the first of them.
    pub fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        first: usize,
        bytes: &[u8],
    ) -> nix::Result<usize> {
        self.build_headers(first, bytes.as_ptr().cast_mut(), bytes.len());
        let (headers, count) = (self.headers.as_mut_ptr(), self.headers.len() as _);
        // SAFETY: each header points into `self` and `bytes`. The kernel writes only the headers.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers, count, 0) };
        Errno::result(sent).map(|sent| sent as usize)
    }

    /// Receives the queued datagrams, one into each `room` bytes of the buffer.
    pub fn receive(&mut self, socket: BorrowedFd<'_>, bytes: &mut [u8], room: usize) {
        self.labels.clear();
        self.labels.extend((0..bytes.len() / room).map(|at| {
            let blank = Label::blank(at * room..(at + 1) * room);
            Label { count: blank.controls.len(), ..blank }
        }));
        self.build_headers(0, bytes.as_mut_ptr(), bytes.len());
        let (headers, count) = (self.headers.as_mut_ptr(), self.headers.len() as _);
        // SAFETY: each header points into `self` and `bytes`, which are ours to write.
        let got =
            unsafe { libc::recvmmsg(socket.as_raw_fd(), headers, count, 0, std::ptr::null_mut()) };
        self.labels.truncate(got.max(0) as usize);
        for (label, header) in self.labels.iter_mut().zip(&self.headers) {
            label.range.end = label.range.start + header.msg_len as usize;
            let filled: usize = header.msg_hdr.msg_controllen as _;
            label.count = filled / size_of::<Control>();
        }
    }
}

/// Sets a socket option.
pub fn set_option(socket: BorrowedFd<'_>, (level, name): Setting, value: c_int) -> nix::Result<()> {
    let (value, size) = ((&raw const value).cast(), size_of::<c_int>() as _);
    // SAFETY: it only reads that many bytes.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) })
        .map(drop)
}

/// The MTU of an interface in the socket's network namespace. sysfs may show another namespace.
pub fn interface_mtu(socket: BorrowedFd<'_>, name: &CStr) -> nix::Result<u32> {
    // SAFETY: it is integers and raw pointers.
    let mut request: libc::ifreq = unsafe { zeroed() };
    request.ifr_name.iter_mut().zip(name.to_bytes()).for_each(|(to, &from)| *to = from as _);
    // SAFETY: the call reads the name and writes the MTU, both inside the request.
    unsafe {
        Errno::result(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_holds_an_address_of_either_kind_and_nothing_else() {
        for (peer, mapped) in
            [("192.0.2.1:4791", "::ffff:192.0.2.1"), ("[2001:db8::1]:4791", "2001:db8::1")]
        {
            let label = Label::to(peer.parse().unwrap(), 3..9);
            assert_eq!(label.sender(), (mapped.parse().unwrap(), 4791));
            assert_eq!((label.range, label.count), (3..9, 0));
        }
    }
}
