//! One link's share of a [`Connection`], and its way of waking the peer.

use super::{Connection, LinkId, Message};
use bnxt_re_backend::Identity;
use bnxt_re_os::uncancelled;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

/// One end of a link's control messages. No call on it blocks.
#[derive(Debug)]
pub struct Channel {
    /// The socket, which the other links in this direction share.
    pub connection: Arc<Connection>,
    /// The link.
    pub link: LinkId,
    /// The peer NIC.
    pub peer: Option<Identity>,
    /// The eventfd of the peer's engine. It wakes a waiting thread directly, where a message must
    /// pass through the peer's progress thread.
    pub waker: Option<Arc<OwnedFd>>,
}

impl Channel {
    /// A channel that does not have the peer's eventfd yet.
    pub fn new(connection: Arc<Connection>, link: LinkId, peer: Option<Identity>) -> Self {
        Self { connection, link, peer, waker: None }
    }

    /// Whether it carries this link of this connection.
    pub fn carries(&self, connection: &Arc<Connection>, link: LinkId) -> bool {
        self.link == link && Arc::ptr_eq(&self.connection, connection)
    }

    /// Sends a message with at most one descriptor.
    pub fn send(&self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.connection.send(Some(self.link), message, descriptors)
    }

    /// Sends a handshake message. It is not an error if the peer has left: the hang-up is seen
    /// later, after the peer's messages and whatever it put in the ring.
    pub fn send_handshake(&self, message: &Message, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        use ErrorKind::{BrokenPipe, ConnectionReset};
        match self.send(message, &[descriptor]) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            sent => sent,
        }
    }

    /// Adds `reason` to the peer's eventfd. A peer that cannot be woken holds up only its own QPs.
    #[cold]
    pub fn wake(&self, reason: u64) {
        match &self.waker {
            Some(waker) => _ = uncancelled(|| nix::unistd::write(waker, &reason.to_ne_bytes())),
            None => _ = self.send(&Message::Wake(reason), &[]),
        }
    }
}
