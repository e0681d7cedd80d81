//! The control messages between a requester and a responder, and the ways in which each waits.

use crate::board::{Board, Tally};
use crate::script::{LONGEST, Mix};
use crate::support::{Memory, PATIENCE};
use bnxt_re::*;
use bnxt_re_os::CloseOnFork;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

pub const QKEY: u32 = 0x5712e55;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    OwnReceives,
    SharedReceives,
    Datagrams,
}

/// A requester's first message. The responder replies with its endpoint and its region.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub kind: Kind,
    pub memory: Memory,
    pub from: Endpoint,
}

/// A command to the responder. It reports when it is ready, and the requester when it has finished.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Batch {
        seed: u64,
        mix: Mix,
    },
    /// Requests that count in the region's last word, until the responder revokes access. It
    /// replies with how it will do that.
    Flood,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Deregister,
    MoveQpToError,
}

/// The other end has gone, which it may do at any moment.
pub struct Gone;

/// A socket that a `fork` child does not keep open.
pub struct ControlSocket(CloseOnFork<UnixStream>);

impl ControlSocket {
    pub fn open(open: impl FnOnce() -> std::io::Result<UnixStream>) -> Result<Self, Gone> {
        let socket = CloseOnFork::open(open).map_err(|_| Gone)?;
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Ok(Self(socket))
    }

    pub fn tell(&self, value: impl Serialize) -> Result<(), Gone> {
        let mut frame = [0; 128];
        postcard::to_slice(&value, &mut frame).unwrap();
        (&*self.0).write_all(&frame).map_err(|_| Gone)
    }

    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&self) -> Result<T, Gone> {
        let mut frame = [0; 128];
        match (&*self.0).read_exact(&mut frame) {
            Ok(()) => Ok(postcard::from_bytes(&frame).unwrap()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("the other end is stuck"),
            Err(_) => Err(Gone),
        }
    }

    /// Ready when the other end has gone.
    pub fn hang_up(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::empty())
    }

    /// Ready when the other end has gone or has sent something.
    pub fn readable(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }
}

/// Whether any of them became ready in time.
pub fn is_ready(watched: &mut [PollFd<'_>], within: std::time::Duration) -> bool {
    loop {
        match poll(watched, PollTimeout::try_from(within).unwrap()) {
            Err(nix::Error::EINTR) => {}
            ready => return ready.unwrap() != 0,
        }
    }
}

/// How a thread waits for its completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitMode {
    Polls,
    /// On the CQ's descriptor, with no timeout that could hide a lost event.
    Sleeps,
    /// As a responder, it makes no call on the device until its requester has finished.
    Absent,
}

impl WaitMode {
    pub const ALL: [Self; 3] = [Self::Polls, Self::Sleeps, Self::Absent];

    /// The next completion, unless `instead` is ready first.
    #[track_caller]
    pub fn wait(
        self,
        cq: &CompletionQueue,
        instead: Option<PollFd<'_>>,
        board: &Board,
    ) -> Option<Completion> {
        let (start, mut instead) = (Instant::now(), Vec::from_iter(instead));
        loop {
            if let Some(completion) = (0..16).find_map(|_| cq.poll().unwrap()) {
                return Some(completion);
            }
            if is_ready(&mut instead, Default::default()) {
                return None;
            }
            assert!(start.elapsed() < PATIENCE, "no completion came");
            if self != Self::Polls {
                cq.arm().unwrap();
                board.count(Tally::Sleeps, 1);
                let mut watched = vec![PollFd::new(cq.descriptor().unwrap(), PollFlags::POLLIN)];
                watched.extend(instead.iter().map(|it| PollFd::new(it.as_fd(), it.events())));
                assert!(is_ready(&mut watched, PATIENCE), "no event came; {:?}", cq.poll());
            }
        }
    }
}

/// Buffers that are used again and again, since fresh pages are slow.
pub struct Pool {
    pub pd: ProtectionDomain,
    spare: Vec<Buffer>,
}

impl Pool {
    pub fn new(pd: &ProtectionDomain) -> Self {
        Self { pd: pd.clone(), spare: Vec::new() }
    }

    pub fn take(&mut self, len: usize) -> Buffer {
        let mut buffer = self.spare.pop().unwrap_or_else(|| self.pd.buffer(LONGEST).unwrap());
        buffer.set_len(len);
        buffer
    }

    pub fn give(&mut self, buffers: Buffers) {
        self.spare.extend(buffers);
    }
}
