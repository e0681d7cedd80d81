//! The connection manager: the id table behind a lock, and the thread that services it.

use crate::ids::IdTable;
use crate::transport::{CmTransport, Uplink};
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::Capture;
use bnxt_re_emulator::{Journal, threads};
use bnxt_re_os::{AtExit, ForkGeneration, Thread, after_destructors, lock_at_exit};
use nix::errno::Errno;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What a [`ConnectionManager`] is started with.
pub struct Config {
    /// The fabric whose ports the CM shares, and whose processes it reaches without packets.
    pub fabric: Fabric,
    /// The NICs that have an address, and so lead to other hosts.
    pub uplinks: Vec<Uplink>,
    /// Whether the NIC with some number is removed at present, so that no id can use it.
    pub is_removed: fn(u8) -> bool,
    /// Where failures are explained. The CM belongs to no one device, so it has its own journal.
    pub journal: Journal,
    /// The capture to which every CM message is added as a packet.
    pub capture: Option<Capture>,
    /// Called with an id's local port after each successful bind and address resolution, on the
    /// program's thread and with no lock held. The CM itself lets anyone bind a privileged port.
    pub on_bind: Box<dyn Fn(u16) + Send + Sync>,
}

fn lock(ids: &Mutex<IdTable>) -> MutexGuard<'_, IdTable> {
    ids.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A process's connection manager. Its thread answers peers while the program makes no calls.
pub struct ConnectionManager {
    ids: Arc<Mutex<IdTable>>,
    thread: Option<Thread>,
    fork_generation: ForkGeneration,
    pub(crate) journal: Journal,
    pub(crate) on_bind: Box<dyn Fn(u16) + Send + Sync>,
}

impl ConnectionManager {
    /// Joins the fabric. If an uplink has virtual time there is no thread, and the CM makes
    /// progress only within calls.
    pub fn start(
        Config { fabric, uplinks, is_removed, journal, capture, on_bind }: Config,
    ) -> Result<Arc<Self>> {
        let action = format!("manage connections in {}", fabric.path().display());
        let has_uplink = !uplinks.is_empty();
        let mut network = CmTransport::open(fabric, uplinks, capture).in_order_to(action)?;
        network.flush_and_arm(None);
        let (poller, is_virtual) = (network.poller(), network.virtual_time().is_some());
        let ids = Arc::new(Mutex::new(IdTable::new(network, is_removed)));
        let shared = Arc::clone(&ids);
        let serve = move || {
            poller.wait();
            while !lock(&shared).run(|ids| ids.is_stopping) {
                poller.wait();
            }
        };
        let thread = (!is_virtual).then(|| threads::spawn(c"bnxt-re-cm", serve)).transpose()?;
        let fork_generation = ForkGeneration::current();
        let manager = Arc::new(Self { ids, thread, fork_generation, journal, on_bind });
        if has_uplink && !is_virtual {
            after_destructors(Arc::downgrade(&manager) as _);
        }
        Ok(manager)
    }

    /// Whether the CM belongs to the parent of this `fork` child. Calls then fail with EACCES.
    pub fn is_inherited(&self) -> bool {
        self.fork_generation.is_inherited()
    }

    /// Gives DEVICE_REMOVAL to the ids on a NIC, and ends their connections.
    pub fn remove_device(&self, device: u8) {
        _ = self.run(|ids| ids.remove_device(device));
    }

    pub(crate) fn run<R>(&self, call: impl FnOnce(&mut IdTable) -> R) -> nix::Result<R> {
        if self.is_inherited() { Err(Errno::EACCES) } else { Ok(lock(&self.ids).run(call)) }
    }
}

/// Other hosts cannot see a process exit, so it sends them a DREQ or a REJ.
impl AtExit for ConnectionManager {
    fn at_exit(&self) {
        if !self.is_inherited()
            && let Some(mut ids) = lock_at_exit(&self.ids)
        {
            ids.run(IdTable::shut_down_remote_ids);
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        // A `fork` child has no thread to join. The thread's reference to the table leaks there,
        // which keeps the parent's socket from being removed.
        if let Some(thread) = self.thread.take()
            && self.run(|ids| ids.is_stopping = true).is_ok()
        {
            thread.join();
        }
    }
}
