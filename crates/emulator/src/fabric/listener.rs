//! Unix sockets in a fabric's directory. They connect only to the fabric's own user.

use super::Fabric;
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{CloseOnFork, uncancelled};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, Backlog, MsgFlags, SockFlag, SockType, accept4, bind, connect, getsockopt,
    listen, send, socket, sockopt,
};
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A non-blocking `SOCK_SEQPACKET` socket, which is closed in a `fork` child.
pub type Socket = CloseOnFork<OwnedFd>;

fn new_socket() -> io::Result<Socket> {
    CloseOnFork::open(|| Ok(socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?))
}

/// The `comm` name of the broker, which binds and connects sockets for a process that has dropped
/// root.
pub const BROKER_NAME: &CStr = c"bnxt-re-broker";

fn may_be_broker(process: u32) -> bool {
    match uncancelled(|| std::fs::read(format!("/proc/{process}/comm"))) {
        Ok(name) => name.trim_ascii_end() == BROKER_NAME.to_bytes(),
        // A process that `/proc` hides cannot be accessed through `/proc` either.
        Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied),
    }
}

/// The process id of a socket's peer, from `SO_PEERCRED`. `None` if that is a broker, whose memory
/// and threads are not the peer's.
pub fn peer_process(socket: &Socket) -> Option<u32> {
    let process =
        u32::try_from(getsockopt(&**socket, sockopt::PeerCredentials).ok()?.pid()).ok()?;
    (process != 0 && !may_be_broker(process)).then_some(process)
}

/// A non-blocking listening socket in a fabric. Dropping it removes the socket's file.
#[derive(Debug)]
pub struct Listener {
    listener: Socket,
    /// A reserved descriptor, released at `EMFILE` so that a connection can be accepted and
    /// rejected.
    spare: Mutex<Option<Socket>>,
    fabric: Fabric,
    name: String,
}

impl Listener {
    /// Listens on a new socket of this name in the fabric's directory.
    pub fn open(fabric: &Fabric, name: String) -> io::Result<Self> {
        let (listener, spare) = (new_socket()?, Mutex::new(Some(new_socket()?)));
        fabric.with_socket(&name, |address| Ok(bind(listener.as_raw_fd(), address)?))?;
        let listener = Self { listener, spare, fabric: fabric.clone(), name };
        listen(&*listener.listener, Backlog::MAXALLOWABLE)?;
        Ok(listener)
    }

    /// Connects to the listener `name`, without waiting for its process to run.
    pub fn call(fabric: &Fabric, name: &str) -> io::Result<Socket> {
        let socket = new_socket()?;
        fabric.with_socket(name, |address| Ok(connect(socket.as_raw_fd(), address)?))?;
        fabric.check_peer(socket.as_fd())?;
        Ok(socket)
    }

    /// Accepts the next connection. If there is no descriptor for a connection, it is sent the
    /// `rejection` for that error, and closed.
    pub fn accept(&self, rejection: impl Fn(Errno) -> Vec<u8>) -> io::Result<Socket> {
        loop {
            let error = match self.accept_one() {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            let errno = error.raw_os_error().map(Errno::from_raw);
            let Some(errno @ (Errno::EMFILE | Errno::ENFILE)) = errno else {
                self.restore_spare_descriptor();
                return Err(error);
            };
            drop(lock(&self.spare).take());
            let rejected = self.accept_one().map(|connection| {
                _ = send(connection.as_raw_fd(), &rejection(errno), MsgFlags::MSG_NOSIGNAL);
            });
            self.restore_spare_descriptor();
            rejected?;
        }
    }

    fn accept_one(&self) -> io::Result<Socket> {
        loop {
            let connection = CloseOnFork::open(|| Ok(accept4(self.listener.as_fd(), FLAGS)?))?;
            if self.fabric.check_peer(connection.as_fd()).is_ok() {
                return Ok(connection);
            }
        }
    }

    /// Restores the spare descriptor. This can fail if another thread has taken its number.
    fn restore_spare_descriptor(&self) {
        let mut spare = lock(&self.spare);
        if spare.is_none() {
            *spare = new_socket().ok();
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // If this fails, a later process on the fabric removes the file.
        let _ = std::fs::remove_file(self.fabric.path().join(&self.name));
    }
}
