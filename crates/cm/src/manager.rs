//! The connection manager: the id table behind a lock, and the thread that services it.

use crate::ids::IdTable;
use crate::transport::{CmTransport, Uplink};
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::transport::roce::Capture;
use bnxt_re_emulator::{Journal, threads};
use bnxt_re_os::{AtExit, ForkGeneration, Thread, after_destructors, lock_at_exit};
use nix::errno::Errno;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

/// What a [`ConnectionManager`] is started with.
pub struct Config {
    /// The fabric whose ports the CM shares, and whose processes it reaches without packets.
    pub fabric: Fabric,
    /// The network that leads to other hosts, if the device has an address.
    pub uplink: Option<Uplink>,
    /// Where failures are explained. The CM belongs to no one device, so it has its own journal.
    pub journal: Journal,
    /// The capture to which every CM message is added as a packet.
    pub capture: Option<Capture>,
    /// Called with an id's local port after each successful bind and address resolution, on the
    /// program's thread and with no lock held. The CM itself lets anyone bind a privileged port.
    pub on_bind: Box<dyn Fn(u16) + Send + Sync>,
}

/// The state that the program's threads share with the CM's thread.
struct Shared {
    ids: Mutex<IdTable>,
    stopping: AtomicBool,
}

impl Shared {
    fn run<R>(&self, call: impl FnOnce(&mut IdTable) -> R) -> R {
        self.run_locked(&mut self.ids.lock().unwrap_or_else(PoisonError::into_inner), call)
    }

    /// Processes all received messages, and then runs `call`. A program may learn through its QP
    /// that the peer is connected, so a call must not overtake a message that was sent before it.
    fn run_locked<R>(&self, ids: &mut IdTable, call: impl FnOnce(&mut IdTable) -> R) -> R {
        let now = ids.network.virtual_time().unwrap_or_else(Instant::now);
        let received = ids.network.receive(now);
        ids.advance(now);
        received.into_iter().for_each(|(peer, incoming)| ids.receive(peer, incoming));
        let result = call(ids);
        let next = if self.stopping.load(SeqCst) { Some(now) } else { ids.next_deadline() };
        ids.network.flush_and_arm(next);
        result
    }
}

/// A process's connection manager. Its thread answers peers while the program makes no calls.
pub struct ConnectionManager {
    shared: Arc<Shared>,
    thread: Option<Thread>,
    fork_generation: ForkGeneration,
    pub(crate) journal: Journal,
    pub(crate) on_bind: Box<dyn Fn(u16) + Send + Sync>,
}

impl ConnectionManager {
    /// Joins the fabric. If the uplink has virtual time there is no thread, and the CM makes
    /// progress only within calls.
    pub fn start(
        Config { fabric, uplink, journal, capture, on_bind }: Config,
    ) -> Result<Arc<Self>> {
        let action = format!("manage connections in {}", fabric.path().display());
        let has_uplink = uplink.is_some();
        let mut network = CmTransport::open(fabric, uplink, capture).in_order_to(action)?;
        network.flush_and_arm(None);
        let (poller, is_virtual) = (network.poller(), network.virtual_time().is_some());
        let ids = Mutex::new(IdTable::new(network));
        let shared = Arc::new(Shared { ids, stopping: AtomicBool::new(false) });
        let for_thread = Arc::clone(&shared);
        let serve = move || {
            while !for_thread.stopping.load(SeqCst) {
                poller.wait();
                for_thread.run(|_| ());
            }
        };
        let thread = (!is_virtual).then(|| threads::spawn(c"bnxt-re-cm", serve)).transpose()?;
        let fork_generation = ForkGeneration::current();
        let manager = Arc::new(Self { shared, thread, fork_generation, journal, on_bind });
        if has_uplink && !is_virtual {
            after_destructors(Arc::downgrade(&manager) as _);
        }
        Ok(manager)
    }

    /// Whether this is a `fork` child and the CM is its parent's. Every call then fails with EACCES.
    pub fn is_inherited(&self) -> bool {
        self.fork_generation.is_inherited()
    }

    pub(crate) fn run<R>(&self, call: impl FnOnce(&mut IdTable) -> R) -> nix::Result<R> {
        if self.is_inherited() { Err(Errno::EACCES) } else { Ok(self.shared.run(call)) }
    }
}

/// Other hosts cannot see a process exit, so it sends them a DREQ or a REJ.
impl AtExit for ConnectionManager {
    fn at_exit(&self) {
        if !self.is_inherited()
            && let Some(mut ids) = lock_at_exit(&self.shared.ids)
        {
            self.shared.run_locked(&mut ids, IdTable::shut_down_remote_ids);
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        // A `fork` child has no thread to join. The thread's reference to `shared` leaks there,
        // which keeps the parent's socket from being removed.
        if let Some(thread) = self.thread.take()
            && self.run(|_| self.shared.stopping.store(true, SeqCst)).is_ok()
        {
            thread.join();
        }
    }
}
