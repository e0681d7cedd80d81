//! The interface between the emulator and a packet network, real or simulated.

use super::{Batch, InterfaceState};
use crate::fabric::Member;
use bnxt_re_backend::{Error, Gid, Mtu, QpNum, Result};
use std::fmt::Debug;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

/// A socket's largest receive buffer: twice `net.core.rmem_max`, at its long-standing default.
pub const DEFAULT_RECEIVE_BUFFER: u32 = 2 * (208 << 10);

/// A NIC's address on a network.
pub trait Host: Debug + Send + Sync {
    /// The address.
    fn address(&self) -> Gid;

    /// The largest path MTU whose packets fit the interface.
    fn mtu(&self) -> Mtu;

    /// Whether another address belongs to the same fabric, and so needs no packets.
    fn is_neighbour(&self, address: Gid) -> bool;

    /// Whether there is a route from this address to another.
    fn has_route(&self, _to: Gid) -> bool {
        true
    }

    /// The address that the host would send from to reach another, if the sender chose none.
    fn route_source(&self, _to: Gid) -> Option<Gid> {
        None
    }

    /// Whether another address of the host is on the same interface.
    fn shares_interface(&self, _address: Gid) -> bool {
        false
    }

    /// Starts to follow the interface. `None` means that it always works.
    fn monitor(&self) -> Result<Option<Box<dyn InterfaceMonitor>>> {
        Ok(None)
    }

    /// Opens the port of one of the member's engines.
    fn open(&self, member: &Member, engine: u8) -> Result<Box<dyn Port>>;

    /// Opens a connection manager's port. Each packet for QP 1 arrives at one such port.
    fn open_manager(&self) -> Result<Box<dyn Port>> {
        Err(Error::Unsupported("a connection manager on this network"))
    }

    /// The simulated time, if the network is a simulation. The NIC then has no progress thread, and
    /// runs its timers when it is polled.
    fn virtual_time(&self) -> Option<Instant> {
        None
    }
}

/// Follows a network interface. Its descriptor is readable when there may be a change.
pub trait InterfaceMonitor: AsFd + Send {
    /// The state after the last change that was read.
    fn state(&self) -> InterfaceState;

    /// Reads the next change without blocking, and returns the new state.
    fn next_change(&mut self) -> Option<InterfaceState>;
}

/// Where one engine sends and receives packets. No call blocks for long.
pub trait Port: Send {
    /// Steers the packets for one of the engine's QPs to this port.
    fn adopt(&mut self, qp: QpNum) -> Result<()>;

    /// Completes each packet's envelope, [seals](Batch::seal) it, and sends or drops it.
    fn send(&mut self, batch: &mut Batch);

    /// Fills an empty batch with packets that have arrived for this engine, in order. Their ICRCs
    /// are not yet checked.
    fn receive(&mut self, batch: &mut Batch);

    /// How many bytes may wait to be received, as Linux counts them.
    fn receive_buffer(&self) -> u32 {
        DEFAULT_RECEIVE_BUFFER
    }

    /// A descriptor that is readable while there are packets to receive.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
