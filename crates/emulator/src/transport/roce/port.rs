//! What the device needs of a network.

use super::Batch;
use crate::fabric::Member;
use bnxt_re_backend::{Error, Gid, Mtu, QpNum, Result};
use std::fmt::Debug;
use std::os::fd::BorrowedFd;
use std::time::Instant;

/// What a socket gets where `net.core.rmem_max` has its long-standing default. Linux doubles that.
pub const DEFAULT_RECEIVE_BUFFER: u32 = 2 * (208 << 10);

/// A NIC's address on a network.
pub trait Host: Debug + Send + Sync {
    /// The address.
    fn address(&self) -> Gid;

    /// The largest path MTU whose packets fit the interface.
    fn mtu(&self) -> Mtu;

    /// Whether another address belongs to the same fabric, and so needs no packets.
    fn is_neighbour(&self, address: Gid) -> bool;

    /// Whether packets from the address have a route to another host's.
    fn has_route(&self, _to: Gid) -> bool {
        true
    }

    /// Opens the port of one of the member's engines.
    fn open(&self, member: &Member, engine: u8) -> Result<Box<dyn Port>>;

    /// Opens a connection manager's port. Each packet for QP 1 comes to one of the fabric's.
    fn open_manager(&self) -> Result<Box<dyn Port>> {
        Err(Error::Unsupported("a connection manager on this network"))
    }

    /// The time, if it is not the real one. The NIC then has no background thread, and acts on
    /// its timers when it is polled.
    fn virtual_time(&self) -> Option<Instant> {
        None
    }
}

/// One engine's way to and from the network. Nothing on it blocks for long.
pub trait Port: Send {
    /// From now on, packets for this QP of the engine are to come here.
    fn adopt(&mut self, qp: QpNum) -> Result<()>;

    /// Completes each packet's envelope, [seals](Batch::seal) it, and sends it or loses it.
    fn send(&mut self, batch: &mut Batch);

    /// Fills an empty batch with some of what has come for this engine, in order. Their ICRCs
    /// are not yet checked.
    fn receive(&mut self, batch: &mut Batch);

    /// How many bytes may wait to be received, as Linux counts them.
    fn receive_buffer(&self) -> u32 {
        DEFAULT_RECEIVE_BUFFER
    }

    /// What is readable while there is something to receive.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
