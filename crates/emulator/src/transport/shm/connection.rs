//! The Unix socket that all links from one NIC to another share. It carries their control messages
//! and descriptors, and shows the peer's death.

use super::{CrossMemoryOffer, CrossMemoryRequest, CrossMemoryWriter, MappingOffer};
use crate::fabric::{Fabric, Member, Socket, peer_process};
use bnxt_re_backend::Identity;
use bnxt_re_os::{cap, receive_with_descriptors, uncancelled};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::Resource;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

const MAX_MESSAGE_BYTES: usize = 128;

/// Names one of a connection's links, by the indices of its engines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkId {
    /// The engine of the NIC that made the connection.
    pub requester: u8,
    /// The engine of the NIC that accepted it.
    pub responder: u8,
}

/// A control message between the two ends of a link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The requester's first message. It carries the ring's memfd.
    Hello {
        /// The requester's member id.
        member: u64,
        /// Who the requester is.
        identity: Identity,
    },
    /// The requester's second message and the responder's first. It carries the sender's eventfd.
    Welcome,
    /// Adds this to the peer's eventfd, for a sender that has not kept that.
    Wake(u64),
    /// Offers the requester a direct mapping of a shared region. It carries the region's memfd.
    DirectMapping(MappingOffer),
    /// Asks for cross-memory writes to a region.
    WantCrossMemory(CrossMemoryRequest),
    /// Allows cross-memory writes to a region.
    CrossMemory(CrossMemoryOffer),
    /// Some direct mappings have been revoked, so the requester can unmap their memory.
    Revoked,
    /// A tool's only message, about no link. It carries a memfd that holds the request, and then its
    /// reply.
    AdminRequest,
    /// The responder cannot accept the link, or the whole connection, with the `errno`.
    Declined(i32),
    /// The responder cannot create the link in the other direction, with the `errno`.
    CannotReply(i32),
}

/// The result of [`Connection::receive`].
#[derive(Debug)]
pub enum Received {
    /// A message, with the link that it is about and its descriptor.
    Message(Option<LinkId>, Message, Option<OwnedFd>),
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

/// One end of the socket. No call on it blocks.
#[derive(Debug)]
pub struct Connection {
    socket: Socket,
    callee: Option<u64>,
    /// Opened when first wanted. It holds none if the kernel has refused.
    pub(crate) cross_memory: OnceLock<Option<CrossMemoryWriter>>,
}

impl Fabric {
    /// Connects to a member, without waiting for that member to run.
    pub fn call(&self, member: u64) -> io::Result<Connection> {
        self.connect_socket(member).map(|socket| Connection::new(socket, Some(member)))
    }
}

impl Member {
    /// Accepts the next connection. If there is no descriptor for one, it is declined, and
    /// `declined` is called with the `errno`.
    pub fn accept(&self, declined: impl Fn(i32)) -> io::Result<Connection> {
        let rejection = |errno| {
            declined(errno as i32);
            let frame = (None::<LinkId>, Message::Declined(errno as i32));
            postcard::to_extend(&frame, Vec::new()).expect("it fits")
        };
        self.accept_socket(rejection).map(|socket| Connection::new(socket, None))
    }
}

impl Connection {
    fn new(socket: Socket, callee: Option<u64>) -> Self {
        Self { socket, callee, cross_memory: OnceLock::new() }
    }

    /// The member at the other end, if this end made the connection.
    pub fn callee(&self) -> Option<u64> {
        self.callee
    }

    /// Sends a message with at most one descriptor.
    pub fn send(
        &self,
        link: Option<LinkId>,
        message: &Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let bytes = postcard::to_slice(&(link, message), &mut bytes).expect("every message fits");
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let control = &rights[..usize::from(!raw.is_empty())];
        let (socket, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        uncancelled(|| sendmsg::<()>(socket, &bytes, control, MsgFlags::MSG_NOSIGNAL, None))?;
        Ok(())
    }

    /// Takes the next message.
    pub fn receive(&self) -> Received {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let (length, descriptor) = match receive_with_descriptors(self.socket.as_fd(), &mut bytes) {
            Ok((length, received)) => (length, received.into_iter().flatten().next()),
            // ECONNRESET only means that the peer left with our messages unread. Its own are
            // still queued.
            Err(nix::Error::EAGAIN | nix::Error::EINTR | nix::Error::ECONNRESET) => {
                return Received::Nothing;
            }
            Err(_) => return Received::Closed,
        };
        postcard::from_bytes(&bytes[..length]).map_or(Received::Closed, |(link, message)| {
            Received::Message(link, message, descriptor)
        })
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
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
