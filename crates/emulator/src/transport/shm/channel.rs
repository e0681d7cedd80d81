//! The Unix socket of a link. It carries control messages and descriptors, and shows the peer's
//! death.

use super::{CrossMemoryOffer, CrossMemoryRequest, MappingOffer};
use crate::fabric::{Fabric, Member, Socket, peer_process};
use bnxt_re_backend::Identity;
use bnxt_re_os::{cap, receive_with_descriptors, uncancelled};
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::Resource;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const MAX_MESSAGE_BYTES: usize = 128;

/// A control message between the two ends of a link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The requester's first message. It carries the ring's memfd.
    Hello {
        /// The responder's engine.
        engine: u8,
        /// The requester's member id.
        member: u64,
        /// The requester's engine.
        from_engine: u8,
        /// Who the requester is.
        identity: Identity,
    },
    /// The requester's second message and the responder's first. It carries the sender's eventfd.
    Welcome(Identity),
    /// Wakes the peer, if the sender had no descriptor free for the peer's eventfd.
    Wake,
    /// Offers the requester a direct mapping of a shared region. It carries the region's memfd.
    DirectMapping(MappingOffer),
    /// Asks for cross-memory writes to a region.
    WantCrossMemory(CrossMemoryRequest),
    /// Allows cross-memory writes to a region.
    CrossMemory(CrossMemoryOffer),
    /// Some direct mappings have been revoked, so the requester can unmap their memory.
    Revoked,
    /// Sent instead of `Hello` by a tool. It carries a memfd that holds the request, and then its
    /// reply.
    AdminRequest,
    /// The responder's only message if it cannot accept the link, with the `errno`.
    Declined(i32),
    /// The responder cannot create the link in the other direction, with the `errno`.
    CannotReply(i32),
}

/// The result of [`Channel::receive`].
#[derive(Debug)]
pub enum Received {
    /// A message, and its descriptors.
    Message(Message, Vec<OwnedFd>),
    /// Nothing yet.
    Nothing,
    /// The peer has gone, or has broken the protocol.
    Closed,
}

/// Whether to keep a descriptor that is only an optimisation: not if it is in the upper half of
/// `RLIMIT_NOFILE`.
pub(crate) fn has_descriptor_headroom(descriptor: &impl AsRawFd) -> bool {
    cap(Resource::RLIMIT_NOFILE).is_none_or(|most| (descriptor.as_raw_fd() as u64) < most / 2)
}

/// One end of a link's socket. No call on it blocks.
#[derive(Debug)]
pub struct Channel {
    socket: Socket,
    /// The eventfd that wakes the peer. A socket's synchronous wake-up would pull the peer onto
    /// this core.
    waker: Option<OwnedFd>,
    welcomed: bool,
    peer: Option<Identity>,
    declined: Option<i32>,
}

impl Fabric {
    /// Connects to a member, without waiting for that member to run.
    pub fn call(&self, member: u64) -> io::Result<Channel> {
        self.connect_socket(member).map(Channel::new)
    }
}

impl Member {
    /// Accepts the next link. If there is no descriptor for a link, it is declined, and `declined`
    /// is called with the `errno`.
    pub fn accept(&self, declined: impl Fn(i32)) -> io::Result<Channel> {
        let rejection = |errno| {
            declined(errno as i32);
            postcard::to_extend(&Message::Declined(errno as i32), Vec::new()).expect("it fits")
        };
        self.accept_socket(rejection).map(Channel::new)
    }
}

impl Channel {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, waker: None, welcomed: false, peer: None, declined: None }
    }

    /// Sends a handshake message. It is not an error if the peer has left: the hang-up is seen
    /// later, after the peer's messages and whatever it put in the ring.
    pub fn send_handshake(&self, message: &Message, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.send(message, &[descriptor]) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            sent => sent,
        }
    }

    /// The `errno` with which the peer declined the link, if it has.
    pub fn declined(&self) -> Option<i32> {
        self.declined
    }

    /// Sends a message with at most one descriptor.
    pub fn send(&self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let bytes = postcard::to_slice(message, &mut bytes).expect("every message fits");
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let control = &rights[..usize::from(!raw.is_empty())];
        let (socket, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        uncancelled(|| sendmsg::<()>(socket, &bytes, control, MsgFlags::MSG_NOSIGNAL, None))?;
        Ok(())
    }

    /// Takes the next message. The peer's eventfd is kept, not returned.
    pub fn receive(&mut self) -> Received {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let (length, mut descriptors) =
            match receive_with_descriptors(self.socket.as_fd(), &mut bytes) {
                Ok((length, received)) => (length, Vec::from_iter(received.into_iter().flatten())),
                // ECONNRESET only means that the peer left with our messages unread. Its own are
                // still queued.
                Err(nix::Error::EAGAIN | nix::Error::EINTR | nix::Error::ECONNRESET) => {
                    return Received::Nothing;
                }
                Err(_) => return Received::Closed,
            };
        let Ok(message) = postcard::from_bytes(&bytes[..length]) else { return Received::Closed };
        if let Message::Hello { identity, .. } | Message::Welcome(identity) = message {
            self.peer = Some(identity);
        }
        if let Message::Declined(errno) = message {
            self.declined = Some(errno);
        }
        if matches!(message, Message::Welcome(_)) {
            // The eventfd is written under the engine's lock, so it must not block.
            let never_blocks = |waker: &OwnedFd| {
                fcntl(waker, FcntlArg::F_GETFL)
                    .is_ok_and(|flags| flags & nix::libc::O_NONBLOCK != 0)
            };
            let waker = descriptors.pop().filter(never_blocks).filter(has_descriptor_headroom);
            (self.waker, self.welcomed) = (waker, true);
        }
        Received::Message(message, descriptors)
    }

    /// The identity of the peer NIC, once it has sent it.
    pub fn peer(&mut self) -> Option<Identity> {
        if self.peer.is_none() {
            // The identity is in the peer's first message.
            uncancelled(|| self.receive());
        }
        self.peer
    }

    /// Whether the other end has been closed.
    pub fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(self.as_fd(), PollFlags::empty())];
        uncancelled(|| poll(&mut socket, PollTimeout::ZERO)).is_ok()
            && socket[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))
    }

    /// The peer's process id: see [`peer_process`].
    pub fn process(&self) -> Option<u32> {
        peer_process(&self.socket)
    }

    /// Adds `reason` to the peer's eventfd.
    #[cold]
    pub fn wake(&mut self, reason: u64) {
        uncancelled(|| {
            if !self.welcomed {
                // A peer sends `Welcome`, with its eventfd, before it first sleeps.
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
