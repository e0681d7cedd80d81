//! The socket beside a lane.

use super::{CrossMemoryOffer, CrossMemoryRequest, MappingOffer};
use crate::fabric::{Socket, peer_process};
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
        /// Who the requester is.
        identity: Identity,
    },
    /// The requester's second and the responder's first. It carries the sender's waker.
    Welcome(Identity),
    /// Stands in for the waker, if there was no descriptor free to take it.
    Wake,
    /// The requester may use a shared region directly. It carries the region's memfd.
    DirectMapping(MappingOffer),
    /// The requester would like to write to a region without waking anyone.
    WantCrossMemory(CrossMemoryRequest),
    /// It may.
    CrossMemory(CrossMemoryOffer),
    /// Some grants have ended, so their memory can be unmapped.
    Revoked,
    /// In place of a greeting. It carries a memfd, for a question and then its answer.
    Inquiry,
    /// The responder's only one, if it cannot take the lane: the `errno` that says why.
    Declined(i32),
    /// The responder cannot make a lane the other way: the `errno` that says why.
    CannotReply(i32),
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

/// Whether to keep a descriptor that only saves time. None takes from the last half of them.
pub(crate) fn can_be_spared(descriptor: &impl AsRawFd) -> bool {
    cap(Resource::RLIMIT_NOFILE).is_none_or(|most| (descriptor.as_raw_fd() as u64) < most / 2)
}

/// One end of a lane's socket. Nothing on it blocks.
#[derive(Debug)]
pub struct Channel {
    socket: Socket,
    /// The eventfd that wakes the peer. A socket would pull the peer onto the waker's core.
    waker: Option<OwnedFd>,
    welcomed: bool,
    peer: Option<Identity>,
    declined: Option<i32>,
}

impl Channel {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, waker: None, welcomed: false, peer: None, declined: None }
    }

    /// Sends one of the first messages. A peer that has left is no error, since its hang-up will be
    /// heard, after whatever it said or put in the lane.
    pub fn greet(&self, message: &Message, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.send(message, &[descriptor]) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            sent => sent,
        }
    }

    /// Why the peer would not take the lane, if it has said so.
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
        if let Message::Hello { identity, .. } | Message::Welcome(identity) = message {
            self.peer = Some(identity);
        }
        if let Message::Declined(errno) = message {
            self.declined = Some(errno);
        }
        if matches!(message, Message::Welcome(_)) {
            // It is written under the engine's lock.
            let never_blocks = |waker: &OwnedFd| {
                fcntl(waker, FcntlArg::F_GETFL)
                    .is_ok_and(|flags| flags & nix::libc::O_NONBLOCK != 0)
            };
            let waker = descriptors.pop().filter(never_blocks).filter(can_be_spared);
            (self.waker, self.welcomed) = (waker, true);
        }
        Received::Message(message, descriptors)
    }

    /// The NIC at the other end, once it has said who it is.
    pub fn peer(&mut self) -> Option<Identity> {
        if self.peer.is_none() {
            // That is the first thing that it says.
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

    /// The process at the other end, as the kernel has it. There is none if the kernel names a
    /// broker, whose memory and threads are not the peer's.
    pub fn process(&self) -> Option<u32> {
        peer_process(&self.socket)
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
