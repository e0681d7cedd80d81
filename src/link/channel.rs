//! The socket beside a lane.

use super::GrantOffer;
use crate::memory::{Uninherited, receive_with_descriptors, uncancelled};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, accept4, connect,
    sendmsg, socket,
};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const MAX_MESSAGE_BYTES: usize = 128;

/// What the two ends of a lane tell each other outside it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The requester's first. It carries the lane's memfd.
    Hello {
        /// The engine that is wanted.
        engine: u8,
        /// The requester's member id.
        member: u64,
        /// The requester's engine.
        from_engine: u8,
    },
    /// The requester's second and the responder's first. It carries the sender's waker.
    Welcome,
    /// Stands in for the waker, if there was no descriptor free to take it.
    Wake,
    /// The requester may use a shared region directly. It carries the region's memfd.
    Grant(GrantOffer),
    /// Some grants have ended, so their memory can be unmapped.
    Revoked,
}

/// What a channel had to give.
#[derive(Debug)]
pub enum Received {
    /// A message, and its descriptors.
    Message(Message, Vec<OwnedFd>),
    /// Nothing yet.
    Nothing,
    /// The peer has gone, or has broken the protocol.
    Closed,
}

/// One end of a lane's socket. Nothing on it blocks.
#[derive(Debug)]
pub struct Channel {
    socket: Uninherited<OwnedFd>,
    /// The eventfd that wakes the peer. A socket would pull the peer onto the waker's core.
    waker: Option<OwnedFd>,
    welcomed: bool,
}

impl Channel {
    const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

    pub(super) fn new_socket() -> io::Result<Uninherited<OwnedFd>> {
        Uninherited::open(|| {
            Ok(socket(AddressFamily::Unix, SockType::SeqPacket, Self::FLAGS, None)?)
        })
    }

    pub(super) fn connect(address: &UnixAddr) -> io::Result<Self> {
        let socket = Self::new_socket()?;
        connect(socket.as_raw_fd(), address)?;
        Ok(Self { socket, waker: None, welcomed: false })
    }

    /// Takes the next caller.
    pub fn accept(listener: BorrowedFd<'_>) -> io::Result<Self> {
        let socket = Uninherited::open(|| Ok(accept4(listener, Self::FLAGS)?))?;
        Ok(Self { socket, waker: None, welcomed: false })
    }

    /// Sends a message with at most one descriptor.
    pub fn send(&self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let bytes = postcard::to_slice(message, &mut bytes).expect("every message fits");
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let control = &rights[..usize::from(!raw.is_empty())];
        uncancelled(|| {
            sendmsg::<()>(
                self.socket.as_raw_fd(),
                &[IoSlice::new(bytes)],
                control,
                MsgFlags::MSG_NOSIGNAL,
                None,
            )
        })?;
        Ok(())
    }

    /// Takes the next message. The peer's waker is kept, not returned.
    pub fn receive(&mut self) -> Received {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let (length, mut descriptors) =
            match receive_with_descriptors(self.socket.as_fd(), &mut bytes) {
                Ok(received) => received,
                // A reset only says that the peer left with messages unread. Its own are still here.
                Err(nix::Error::EAGAIN | nix::Error::EINTR | nix::Error::ECONNRESET) => {
                    return Received::Nothing;
                }
                Err(_) => return Received::Closed,
            };
        let Ok(message) = postcard::from_bytes(&bytes[..length]) else { return Received::Closed };
        if matches!(message, Message::Welcome) {
            // It is written under the engine's lock.
            let never_blocks = |waker: &OwnedFd| {
                fcntl(waker, FcntlArg::F_GETFL)
                    .is_ok_and(|flags| flags & nix::libc::O_NONBLOCK != 0)
            };
            (self.waker, self.welcomed) = (descriptors.pop().filter(never_blocks), true);
        }
        Received::Message(message, descriptors)
    }

    /// Adds `reason` to the peer's eventfd.
    #[cold]
    pub fn wake(&mut self, reason: u64) {
        uncancelled(|| {
            if !self.welcomed {
                // A peer sends its welcome before it first sleeps.
                self.receive();
            }
            // A peer that cannot be woken holds up only its own connections.
            match &self.waker {
                Some(waker) => _ = nix::unistd::write(waker, &reason.to_ne_bytes()),
                None => _ = self.send(&Message::Wake, &[]),
            }
        });
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
