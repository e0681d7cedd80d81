//! A device's event channel, and the thread that reads it.
//!
//! rdma_cm leaves it to the program to answer a DREQ and to flush the QP. The thread does both, so
//! a program that waits only for completions still sees that its peer has gone.

use super::emulated::Emulated;
use super::failure::Failure;
use super::lock;
use super::signal::Signal;
use super::table::Table;
use crate::Device;
use crate::api::backend::ByBackend;
use bnxt_re_backend::cm::{Channel, Id};
use bnxt_re_backend::{Error, OsContext, Result};
use bnxt_re_emulator::threads;
use bnxt_re_os::{ForkGeneration, Thread};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

/// How many events the thread handles before it lets the program's threads at the table.
const EVENTS_PER_TURN: usize = 64;
/// How long the thread pauses if the channel cannot be read, as when memory is short.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// A device's manager, which starts with its first listener or connection.
pub struct LazyManager {
    manager: OnceLock<Manager>,
    starting: Mutex<()>,
    fork_generation: ForkGeneration,
}

impl Default for LazyManager {
    fn default() -> Self {
        let (manager, starting) = Default::default();
        Self { manager, starting, fork_generation: ForkGeneration::current() }
    }
}

impl Device {
    /// In a `fork` child this fails, so that the child takes no lock and touches no id.
    pub(super) fn manager(&self) -> Result<&Manager> {
        let LazyManager { manager, starting, fork_generation } = &*self.1;
        if fork_generation.is_inherited() {
            return Err(Error::Inherited);
        }
        if manager.get().is_none() {
            let _guard = lock(starting);
            if manager.get().is_none() {
                _ = manager.set(Manager::start(self)?);
            }
        }
        Ok(manager.wait())
    }
}

pub struct Manager {
    shared: Arc<Shared>,
    thread: Option<Thread>,
    fork_generation: ForkGeneration,
}

struct Shared {
    table: Mutex<Table>,
    /// Tells the thread of a new deadline, or that it must stop.
    waker: EventFd,
    is_stopping: AtomicBool,
}

impl Manager {
    fn start(device: &Device) -> Result<Self> {
        let channel: Arc<dyn Channel> = match &device.0 {
            ByBackend::Emulated(nic) => Arc::new(Emulated::open(nic)?),
            ByBackend::Verbs(_) => Arc::new(bnxt_re_verbs::cm::EventChannel::open()?),
        };
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let port = (device.name().into(), device.port());
        let shared = Arc::new(Shared {
            table: Mutex::new(Table::new(channel.clone(), port, device.mtu())),
            waker: waker.in_order_to("make an eventfd")?,
            is_stopping: AtomicBool::new(false),
        });
        let served = shared.clone();
        let thread = threads::spawn(c"bnxt-re-connect", move || served.serve(&*channel))?;
        Ok(Self { shared, thread: Some(thread), fork_generation: ForkGeneration::current() })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.shared.table)
    }
}

impl Shared {
    fn serve(&self, channel: &dyn Channel) {
        while !self.is_stopping.load(SeqCst) {
            let mut table = lock(&self.table);
            let read = std::iter::from_fn(|| channel.try_event().transpose())
                .take(EVENTS_PER_TURN)
                .try_for_each(|event| event.map(|(id, event)| table.handle(id, event)));
            let now = Instant::now();
            let left = table.expire(now).map(|due| due - now);
            drop(table);

            let mut watched =
                [self.waker.as_fd(), channel.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
            _ = match read {
                Ok(()) => ppoll(&mut watched, left.map(Into::into), None),
                Err(_) => ppoll(&mut watched[..1], Some(RETRY_AFTER.into()), None),
            };
            _ = self.waker.read();
        }
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A `fork` child has no thread. That thread's references leak there, so nothing is closed.
        if self.fork_generation.is_inherited() {
            return std::mem::forget(thread);
        }
        self.shared.is_stopping.store(true, SeqCst);
        _ = self.shared.waker.write(1);
        thread.join();
    }
}

/// Owns an id and its entry in the table.
pub struct Handle {
    pub id: Id,
    pub device: Device,
    /// Raised when the id's phase changes.
    pub signal: Arc<Signal>,
}

impl Handle {
    /// Makes a new id.
    pub fn create(device: &Device, signal: &Arc<Signal>) -> Result<Self> {
        let mut table = device.manager()?.table();
        let id = table.channel.create().in_order_to("make an rdma_cm id")?;
        table.insert(id, vec![signal.clone()]);
        Ok(Self { id, device: device.clone(), signal: signal.clone() })
    }

    /// Takes over the id of a request to this listener, whose signal it raises too.
    pub fn adopt(&self, table: &mut Table, id: Id) -> Self {
        let signal = Arc::<Signal>::default();
        table.insert(id, vec![signal.clone(), self.signal.clone()]);
        Self { id, device: self.device.clone(), signal }
    }

    pub fn table(&self) -> Result<MutexGuard<'_, Table>> {
        self.device.manager().map(Manager::table)
    }

    /// Has the handshake fail unless it is over within this time.
    pub fn set_timeout(&self, table: &mut Table, timeout: Duration) -> Result<()> {
        table.set_deadline(self.id, Instant::now().checked_add(timeout));
        self.device.manager().map(|manager| _ = manager.shared.waker.write(1))
    }

    pub fn close(&self, failure: Failure) {
        _ = self.table().map(|mut table| table.close(self.id, failure));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        _ = self.table().map(|mut table| table.remove(self.id));
    }
}
