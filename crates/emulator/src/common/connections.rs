//! The descriptors that a NIC holds for its peers: a socket for each direction, and a bounded cache
//! of their engines' eventfds.

use super::{Common, EpollSource};
use crate::fabric::EngineAddress;
use crate::transport::shm::{Connection, has_descriptor_headroom};
use bnxt_re_os::sync::{Mutex, lock};
use nix::fcntl::{FcntlArg, fcntl};
use slab::Slab;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

/// An eighth of the usual `RLIMIT_NOFILE`. Further engines are woken through their sockets.
const MAX_WAKERS: usize = 128;

#[derive(Default)]
pub struct Connections {
    sockets: Mutex<Sockets>,
    wakers: Mutex<HashMap<EngineAddress, Weak<OwnedFd>>>,
}

#[derive(Default)]
struct Sockets {
    all: Slab<Arc<Connection>>,
    /// The index of the connection that this NIC has made to each member.
    called: HashMap<u64, usize>,
}

impl Sockets {
    fn insert(&mut self, connection: Arc<Connection>, common: &Common) -> io::Result<usize> {
        EpollSource::Connection { index: self.all.vacant_key() as u32 }
            .register(&connection, common)?;
        Ok(self.all.insert(connection))
    }
}

impl Common {
    /// The connection for links to a member. It is made when first needed.
    pub fn connection_to(&self, member: u64) -> io::Result<Arc<Connection>> {
        let mut sockets = lock(&self.connections.sockets);
        if let Some(&index) = sockets.called.get(&member) {
            return Ok(sockets.all[index].clone());
        }
        let connection = Arc::new(self.member.fabric().call(member)?);
        let index = sockets.insert(connection.clone(), self)?;
        sockets.called.insert(member, index);
        Ok(connection)
    }

    /// Has the progress thread read a connection that it has accepted.
    pub fn add_connection(&self, connection: Arc<Connection>) -> io::Result<()> {
        lock(&self.connections.sockets).insert(connection, self).map(drop)
    }

    pub fn connection(&self, index: usize) -> Option<Arc<Connection>> {
        lock(&self.connections.sockets).all.get(index).cloned()
    }

    /// After this, no new link uses the connection.
    pub fn remove_connection(&self, index: usize) {
        let mut sockets = lock(&self.connections.sockets);
        let connection = sockets.all.remove(index);
        connection.callee().inspect(|member| _ = sockets.called.remove(member));
        EpollSource::unregister(&connection, self);
    }

    /// The eventfd of a peer's engine: the cached one, or else `offered` if there is room for it.
    pub fn peer_waker(&self, of: EngineAddress, offered: Option<OwnedFd>) -> Option<Arc<OwnedFd>> {
        let mut wakers = lock(&self.connections.wakers);
        wakers.retain(|_, waker| waker.strong_count() != 0);
        if let Some(cached) = wakers.get(&of).and_then(Weak::upgrade) {
            return Some(cached);
        }
        // It is written under an engine's lock, so it must not block.
        let never_blocks = |waker: &OwnedFd| {
            fcntl(waker, FcntlArg::F_GETFL).is_ok_and(|flags| flags & nix::libc::O_NONBLOCK != 0)
        };
        let waker = offered.filter(never_blocks).filter(has_descriptor_headroom);
        let waker = Arc::new(waker.filter(|_| wakers.len() < MAX_WAKERS)?);
        wakers.insert(of, Arc::downgrade(&waker));
        Some(waker)
    }
}
