//! The entries of the progress thread's epoll set.

use super::Common;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use std::io;
use std::os::fd::AsFd;

/// What has become readable.
#[derive(Clone, Copy)]
pub enum EpollSource {
    Listener,
    Hooks,
    Watchdog,
    Connection { index: u32 },
    Waker { engine: u8 },
    Timer { engine: u8 },
    Wire { engine: u8 },
}

impl EpollSource {
    fn encode(self) -> u64 {
        let (kind, index) = match self {
            Self::Listener => (0, 0),
            Self::Connection { index } => (1, index),
            Self::Waker { engine } => (2, engine.into()),
            Self::Timer { engine } => (3, engine.into()),
            Self::Wire { engine } => (4, engine.into()),
            Self::Watchdog => (5, 0),
            Self::Hooks => (6, 0),
        };
        kind << 32 | u64::from(index)
    }

    pub fn decode(word: u64) -> Self {
        let (engine, index) = (word as u8, word as u32);
        match word >> 32 {
            0 => Self::Listener,
            1 => Self::Connection { index },
            2 => Self::Waker { engine },
            3 => Self::Timer { engine },
            4 => Self::Wire { engine },
            5 => Self::Watchdog,
            _ => Self::Hooks,
        }
    }

    pub fn event(self) -> EpollEvent {
        let how = match self {
            // Edge-triggered, so that a connection which cannot be accepted for lack of descriptors
            // does not make the thread spin.
            Self::Listener => EpollFlags::EPOLLET,
            Self::Wire { .. } => EpollFlags::EPOLLONESHOT,
            // A waiting thread of the program takes precedence.
            Self::Waker { .. } => EpollFlags::EPOLLEXCLUSIVE,
            _ => EpollFlags::empty(),
        };
        EpollEvent::new(EpollFlags::EPOLLIN | how, self.encode())
    }

    pub fn register(self, descriptor: impl AsFd, common: &Common) -> io::Result<()> {
        Ok(common.epoll.add(descriptor, self.event())?)
    }

    /// Rearms a one-shot source.
    pub fn rearm(self, descriptor: impl AsFd, common: &Common) {
        // It fails only if the program has closed our descriptors.
        let _ = common.epoll.modify(descriptor, &mut self.event());
    }

    /// Closing is not enough: a child between `vfork` and `exec` may hold the descriptor too.
    pub fn unregister(descriptor: impl AsFd, common: &Common) {
        let _ = common.epoll.delete(descriptor);
    }
}
