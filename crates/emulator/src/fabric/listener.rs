//! The sockets of a fabric, on which only its own user is ever spoken to.

use super::Fabric;
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{Uninherited, uncancelled};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, Backlog, MsgFlags, SockFlag, SockType, accept4, bind, connect, getsockopt,
    listen, send, socket, sockopt,
};
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A socket of the fabric, which a `fork` child does not inherit.
pub type Socket = Uninherited<OwnedFd>;

fn new_socket() -> io::Result<Socket> {
    Uninherited::open(|| Ok(socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?))
}

/// The name of a process that binds and connects sockets for one that has dropped root.
pub const BROKER_NAME: &CStr = c"bnxt-re-broker";

fn may_be_broker(process: u32) -> bool {
    match uncancelled(|| std::fs::read(format!("/proc/{process}/comm"))) {
        Ok(name) => name.trim_ascii_end() == BROKER_NAME.to_bytes(),
        // If `/proc` does not show the process, nothing can be done to it there either.
        Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied),
    }
}

/// The process at a socket's other end. There is none if the kernel names a broker, whose memory
/// and threads are not the peer's.
pub fn peer_process(socket: &Socket) -> Option<u32> {
    let process =
        u32::try_from(getsockopt(&**socket, sockopt::PeerCredentials).ok()?.pid()).ok()?;
    (process != 0 && !may_be_broker(process)).then_some(process)
}

/// A listening socket, which never blocks.
#[derive(Debug)]
pub struct Listener {
    listener: Socket,
    /// Given up for a moment when there is no other descriptor, so that no caller is left waiting.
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

    /// Connects to a door. It does not wait for that door's process to run.
    pub fn call(fabric: &Fabric, name: &str) -> io::Result<Socket> {
        let socket = new_socket()?;
        fabric.with_socket(name, |address| Ok(connect(socket.as_raw_fd(), address)?))?;
        fabric.check_peer(socket.as_fd())?;
        Ok(socket)
    }

    /// Takes the next caller. Each for whom there is no descriptor is sent the `apology` for that
    /// error, and hung up on.
    pub fn accept(&self, apology: impl Fn(Errno) -> Vec<u8>) -> io::Result<Socket> {
        loop {
            let error = match self.next_caller() {
                Ok(caller) => return Ok(caller),
                Err(error) => error,
            };
            let errno = error.raw_os_error().map(Errno::from_raw);
            let Some(errno @ (Errno::EMFILE | Errno::ENFILE)) = errno else {
                self.keep_spare();
                return Err(error);
            };
            drop(lock(&self.spare).take());
            let told = self.next_caller().map(|caller| {
                _ = send(caller.as_raw_fd(), &apology(errno), MsgFlags::MSG_NOSIGNAL);
            });
            self.keep_spare();
            told?;
        }
    }

    fn next_caller(&self) -> io::Result<Socket> {
        loop {
            let caller = Uninherited::open(|| Ok(accept4(self.listener.as_fd(), FLAGS)?))?;
            if self.fabric.check_peer(caller.as_fd()).is_ok() {
                return Ok(caller);
            }
        }
    }

    /// Another thread may have taken its number meanwhile.
    fn keep_spare(&self) {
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
        // If this fails, a later member or station clears it away.
        let _ = std::fs::remove_file(self.fabric.path().join(&self.name));
    }
}
