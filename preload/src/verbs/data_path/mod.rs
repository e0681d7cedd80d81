//! Posting and polling. It needs only `abi` and a driver, so a benchmark can put it on any device.
//!
//! The fast paths of `post_send`, `post_recv` and `poll_cq` do not check for a `fork`. The slow
//! paths do, and a child installs those in each inherited context.

mod poll;
mod post;
mod request;

pub use poll::{completion, poll_cq, poll_several};
pub use post::{post_recv, post_recv_list, post_send, post_send_list, post_srq_recv};
pub use request::{Entries, bind, datagram, flags, slice};

use super::abi::objects as raw;
use bnxt_re::{Error, Result};
use bnxt_re_driver::{Cq, ReceiveQueue, SendQueue, Srq};
use bnxt_re_os::{Barrier, BiasedLock, ForkGeneration};
use std::cell::UnsafeCell;
use std::sync::Arc;

/// A C struct, which the program may write to, and the driver's queues behind it.
#[repr(C)]
pub struct Object<Raw, Queues> {
    pub raw: UnsafeCell<Raw>,
    fork_generation: ForkGeneration,
    queues: Queues,
}

impl<Raw, Queues> Object<Raw, Queues> {
    pub fn new(raw: Raw, queues: Queues) -> Self {
        Self { raw: UnsafeCell::new(raw), fork_generation: ForkGeneration::current(), queues }
    }

    /// Fails in a `fork` child, where the queues' locks may be held by threads that no longer
    /// exist.
    #[inline]
    pub fn queues(&self) -> Result<&Queues> {
        if self.fork_generation.is_inherited() {
            std::hint::cold_path();
            return Err(Error::Inherited);
        }
        Ok(&self.queues)
    }
}

/// A QP's send and receive queues. Whoever needs both locks takes the send queue's first.
pub struct WorkQueues {
    pub send: BiasedLock<SendQueue<()>>,
    pub receive: Option<BiasedLock<ReceiveQueue<()>>>,
}

impl WorkQueues {
    pub fn new(send: SendQueue<()>, receive: Option<ReceiveQueue<()>>) -> Self {
        let barrier = Barrier::new();
        Self {
            send: BiasedLock::new(send, barrier),
            receive: receive.map(|queue| BiasedLock::new(queue, barrier)),
        }
    }
}

pub type QpObject = Object<raw::ExtendedQp, WorkQueues>;
pub type CqObject = Object<raw::ExtendedCq, Arc<Cq<()>>>;
pub type SrqObject = Object<raw::Srq, Arc<Srq<()>>>;
