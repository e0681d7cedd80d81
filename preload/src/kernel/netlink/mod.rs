//! RDMA netlink, by which the `rdma` tool and rdma-core's libraries find devices.
//!
//! The descriptor is a Unix datagram socket that is connected to itself. A request is served during
//! the send call and the replies are queued on the socket, so `poll` and `recv` need no emulation.

mod abi;
mod attributes;
mod devices;
mod nldev;
mod resources;

use super::nodes::{self, Node};
use crate::runtime::system_call::{as_system_call, await_datagram, await_event};
use bnxt_re_os::lock;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{self, c_int};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, bind, connect, getsockname, recv, send,
    socket,
};
use nldev::Nldev;
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `sockaddr_nl`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub family: u16,
    padding: u16,
    /// Zero for the kernel, and for a socket that is not bound.
    port_id: u32,
    groups: u32,
}

impl Address {
    pub const KERNEL: Self =
        Self { family: libc::AF_NETLINK as u16, padding: 0, port_id: 0, groups: 0 };
}

#[derive(Default)]
struct State {
    address: Address,
    nldev: Nldev,
    /// Replies that did not fit in the socket's buffer.
    backlog: VecDeque<Vec<u8>>,
}

/// The state of an RDMA netlink socket.
pub struct Socket {
    /// `SOCK_RAW` or `SOCK_DGRAM`, which netlink treats alike.
    pub kind: c_int,
    state: Mutex<State>,
}

/// Opens a socket. `kind` is the `type` argument of `socket`.
pub fn open(kind: c_int) -> Result<RawFd, Errno> {
    let flags = SockFlag::from_bits_truncate(kind);
    let kind = kind & !flags.bits();
    if kind != libc::SOCK_RAW && kind != libc::SOCK_DGRAM {
        return Err(Errno::ESOCKTNOSUPPORT);
    }
    crate::imports::bind();
    as_system_call(|| {
        let descriptor = socket(AddressFamily::Unix, SockType::Datagram, flags, None)?;
        let raw = descriptor.as_raw_fd();
        bind(raw, &UnixAddr::new_unnamed())?;
        connect(raw, &getsockname::<UnixAddr>(raw)?)?;
        // Discards any datagram that another socket sent between the `bind` and the `connect`.
        while recv(raw, &mut [], MsgFlags::MSG_DONTWAIT).is_ok() {}
        // The emulation cannot survive `exec`, so the descriptor is always close-on-exec.
        fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        Ok(nodes::install(descriptor, Arc::new(Socket { kind, state: Mutex::default() })))
    })
}

impl State {
    /// Assigns a port id if there is none. No socket can reach another, so ids need not be unique.
    fn bind_automatically(&mut self) -> u32 {
        if self.address.port_id == 0 {
            self.address.port_id = std::process::id();
        }
        self.address.port_id
    }

    fn deliver(&mut self, descriptor: RawFd) {
        while let Some(reply) = self.backlog.front() {
            if send(descriptor, reply, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL).is_err() {
                return;
            }
            self.backlog.pop_front();
        }
    }
}

impl Socket {
    pub fn address(&self) -> Address {
        let Address { port_id, groups, .. } = lock(&self.state).address;
        Address { port_id, groups, ..Address::KERNEL }
    }

    pub fn bind(&self, address: Address) -> Result<(), Errno> {
        let mut state = lock(&self.state);
        if ![0, address.port_id].contains(&state.address.port_id) {
            return Err(Errno::EINVAL);
        }
        state.address = address;
        state.bind_automatically();
        Ok(())
    }

    /// Takes the address of a `connect` or a `sendto`, which must be the kernel's.
    pub fn connect(&self, address: Address) -> Result<(), Errno> {
        if address.port_id != 0 || address.groups != 0 {
            return Err(Errno::EPERM);
        }
        lock(&self.state).bind_automatically();
        Ok(())
    }

    pub fn send(&self, descriptor: RawFd, datagram: &[u8]) -> Result<usize, Errno> {
        if datagram.is_empty() {
            return Err(Errno::ENODATA);
        }
        as_system_call(|| {
            let mut state = lock(&self.state);
            let port_id = state.bind_automatically();
            let replies = state.nldev.serve(datagram, port_id);
            state.backlog.extend(replies);
            state.deliver(descriptor);
        });
        Ok(datagram.len())
    }

    /// Continues a long dump, after a receive has freed space in the socket's buffer.
    pub fn refill(&self, descriptor: RawFd) {
        as_system_call(|| lock(&self.state).deliver(descriptor));
    }
}

impl Node for Socket {
    fn write(&self, descriptor: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
        self.send(descriptor.as_raw_fd(), bytes)
    }

    fn read(&self, descriptor: BorrowedFd<'_>, into: &mut [u8]) -> Result<usize, Errno> {
        let raw = descriptor.as_raw_fd();
        let take = || match recv(raw, into, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => Ok(None),
            outcome => outcome.map(Some),
        };
        await_event(|| await_datagram(descriptor), take).inspect(|_| self.refill(raw))
    }
}
