//! What the kernel keeps for an open device.

use super::abi::QpSizes;
use super::handles::{Handles, Kind};
use crate::device::failure::Result;
use bnxt_re::hw::Depths;
use bnxt_re::{CqId, PdId, QpNum, SrqId};
use bnxt_re_backend::{Backend, Subject};
use bnxt_re_emulator::Nic;
use bnxt_re_os::lock;
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

/// A count of the events of one kind that the program has read for a queue.
pub type EventsRead = Arc<AtomicU32>;

/// What the kernel records about a CQ, an SRQ or a QP.
#[derive(Default)]
pub struct Queue {
    /// The value that identifies the queue in events: the address of libibverbs' struct.
    pub user_handle: u64,
    /// libibverbs waits for this many acknowledgements before it frees the queue.
    pub async_events: EventsRead,
    pub completion_events: EventsRead,
    /// A QP's capabilities. An SRQ uses only the receive fields.
    pub sizes: QpSizes,
    pub qp_type: u8,
    pub sq_sig_all: u8,
}

pub type Queues = BTreeMap<Subject, Queue>;

/// One process's open device.
pub struct Context {
    pub device: usize,
    pub nic: Arc<Nic>,
    /// The file that the provider maps.
    pub pages: File,
    pub handles: Handles,
    /// The descriptor that the program was given for asynchronous events.
    pub async_fd: OnceLock<RawFd>,
    pub depths: OnceLock<Depths>,
    /// Held to create or destroy a queue and to read an event, so that the counts are exact.
    queues: Mutex<Queues>,
}

impl Context {
    /// In a `fork` child, `inherited` supplies the state that the parent's `GET_CONTEXT` set up.
    pub fn new(device: usize, nic: Arc<Nic>, pages: File, inherited: Option<&Self>) -> Self {
        let (handles, async_fd, depths) = inherited
            .map(|old| (Handles::after_fork(), old.async_fd.clone(), old.depths.clone()))
            .unwrap_or_default();
        Self { device, nic, pages, handles, async_fd, depths, queues: Mutex::default() }
    }

    /// In a `fork` child, the first use of an inherited PD allocates a new one on the child's NIC.
    pub fn pd(&self, handle: u32) -> Result<PdId> {
        self.handles.number_or_make(Kind::Pd, handle, || Ok(self.nic.alloc_pd()?.0)).map(PdId)
    }

    pub fn cq(&self, handle: u32) -> Result<CqId> {
        self.handles.number(Kind::Cq, handle).map(CqId)
    }

    pub fn srq(&self, handle: u32) -> Result<SrqId> {
        self.handles.number(Kind::Srq, handle).map(SrqId)
    }

    pub fn qp(&self, handle: u32) -> Result<QpNum> {
        self.handles.number(Kind::Qp, handle).map(QpNum)
    }

    pub fn queues(&self) -> Result<MutexGuard<'_, Queues>> {
        self.nic.check_owner()?;
        Ok(lock(&self.queues))
    }

    /// How the provider rounds its ring sizes, as negotiated by `GET_CONTEXT`.
    pub fn depths(&self) -> Result<Depths> {
        Ok(*self.depths.get().ok_or(Errno::EINVAL)?)
    }
}
