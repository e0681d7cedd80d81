//! The NIC: opening and closing it, and what a frontend can ask of it besides the control calls.

use super::objects::Objects;
use crate::common::{Common, Incident};
use crate::fabric::{Fabric, Member};
use crate::journal::Explanation;
use crate::outputs::{Outputs, env_path};
use crate::port::GidEntry;
use crate::progress::{Engines, MAX_ENGINES, ProgressThread, Waiter};
use crate::threads;
use crate::transport::roce::Host;
use bnxt_re_backend::{
    AsyncEvent, Call, Counters, CqId, Error, EventQueue, Gid, Identity, Mtu, OsContext, QpNum,
    Refusal, Result,
};
use bnxt_re_hw::Profile;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use bnxt_re_os::{ForkGeneration, Thread, check_address_space};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// How long a process that is ending waits for another of its threads to release an engine.
const EXIT_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// The arguments of [`Nic::new`].
#[derive(Clone, Debug)]
pub struct NicConfig {
    /// The fabric to join.
    pub fabric: Fabric,
    /// The chip to emulate.
    pub profile: Profile,
    /// The NIC's process and device number.
    pub identity: Identity,
    /// Where explanations, counters and packets are written.
    pub outputs: Outputs,
    /// The network interface for RoCEv2 to other hosts, if any.
    pub host: Option<Arc<dyn Host>>,
    /// Whether an ACK to another host may wait for a reply to carry it. The frontend must then call
    /// [`Nic::send_delayed_acks`] before the process ends or calls `exec`.
    pub delays_acks: bool,
}

impl NicConfig {
    /// This process's first device, with no outputs.
    pub fn plain(fabric: Fabric, profile: Profile) -> Self {
        Self {
            fabric,
            profile,
            identity: Identity::here(0),
            outputs: Outputs::default(),
            host: None,
            delays_acks: false,
        }
    }
}

/// An emulated NIC. It serves its peers once [`RunningNic`] has started it.
pub struct Nic {
    pub(super) engines: Engines,
    pub(super) common: Arc<Common>,
    pub(super) fork_generation: ForkGeneration,
    pub(super) profile: Profile,
    channels: Mutex<Vec<Weak<EventQueue<CqId>>>>,
    name: String,
    objects: Mutex<Objects>,
}

impl Nic {
    /// The environment variable that sets the number of engines, which is otherwise that of the cores.
    pub const ENGINES: &str = "BNXT_RE_ENGINES";

    /// Creates a NIC, which joins its fabric.
    pub fn new(config: NicConfig) -> Result<Arc<Self>> {
        let NicConfig { fabric, profile, identity, outputs, host, delays_acks } = config;
        check_address_space(|| 0).in_order_to("open a device")?;
        let member = Member::join(fabric)?;
        let common = Arc::new(Common::new(member, identity, outputs, host, delays_acks)?);
        let engines = Engines::new(&common, Self::engines_from_env()?)?;
        // Binding now makes an address conflict fail the open, and not a later call.
        engines.cells[0].engine.lock().listen()?;
        let nic = Arc::new(Self {
            objects: Mutex::new(Objects::new(engines.cells.len())),
            engines,
            common,
            fork_generation: ForkGeneration::current(),
            profile,
            channels: Mutex::new(Vec::new()),
            name: identity.name(),
        });
        nic.move_counters_to_file().map(|()| nic)
    }

    fn engines_from_env() -> Result<Option<usize>> {
        let Some(text) = env_path(Self::ENGINES) else { return Ok(None) };
        let count = text.to_str().and_then(|text| text.trim().parse().ok());
        count.filter(|count| (1..=MAX_ENGINES).contains(count)).map(Some).ok_or_else(|| {
            Error::Invalid(format!(
                "{} must be from 1 to {MAX_ENGINES}, not {text:?}",
                Self::ENGINES
            ))
        })
    }

    /// How many engines it has.
    pub fn engine_count(&self) -> usize {
        self.engines.cells.len()
    }

    /// Sends the ACKs that are waiting for a reply. It may be called from a signal handler, and then
    /// skips an engine that the interrupted thread holds.
    pub fn send_delayed_acks(&self) {
        for cell in self.engines.cells.iter().filter(|_| self.check_owner().is_ok()) {
            if let Some(mut engine) = cell.engine.lock_within(EXIT_LOCK_TIMEOUT) {
                engine.send_delayed_ack();
            }
        }
    }

    /// Fails in a `fork` child, where locks may be held by threads that no longer exist.
    pub fn check_owner(&self) -> Result<()> {
        if self.fork_generation.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    pub(super) fn objects(&self) -> Result<MutexGuard<'_, Objects>> {
        self.check_owner().map(|()| lock(&self.objects))
    }

    /// The device name, such as `bnxt_re0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The GID of its address, or else of IPv4 loopback.
    pub fn gid(&self) -> Gid {
        self.common.gids[GidEntry::OF_ADDRESS.start].gid
    }

    /// The port's active MTU.
    pub fn mtu(&self) -> Mtu {
        self.common.mtu
    }

    /// The fabric that the NIC has joined.
    pub fn fabric(&self) -> &Fabric {
        self.common.member.fabric()
    }

    /// How many other NICs are open on that fabric.
    pub fn neighbours(&self) -> Result<usize> {
        self.check_owner()?;
        Ok(self.common.member.others().in_order_to("list the fabric")?.len())
    }

    /// The queue of asynchronous events.
    pub fn events(&self) -> &Arc<EventQueue<AsyncEvent>> {
        &self.common.events
    }

    /// The counters, summed over the engines.
    pub fn counters(&self) -> Result<Counters> {
        self.check_owner()?;
        let mut total = Counters::default();
        self.engines.each(|engine| total += engine.counters());
        Ok(total)
    }

    /// The most recent failures and drops, oldest first.
    pub fn incidents(&self) -> Result<Vec<Incident>> {
        self.check_owner().map(|()| self.common.incidents())
    }

    /// The most recent explanations, oldest first.
    pub fn explanations(&self) -> Result<Vec<Explanation>> {
        self.check_owner().map(|()| self.common.journal.explanations())
    }

    /// The resource shortage, if any, that has prevented a link to `peer`'s device since `since`.
    /// With no `peer`, the shortage for which this device has declined a link.
    pub fn link_failure(&self, peer: Option<QpNum>, since: Instant) -> Option<Refusal> {
        self.common.link_failure(peer, since)
    }

    /// Whether the port is active. Its interface or an injected fault takes it down.
    pub fn is_port_up(&self) -> bool {
        // As on Linux, a query shows a change as soon as `ip link` has returned.
        self.netdev().inspect(|netdev| netdev.update(self));
        self.check_owner().is_err() || self.common.link_fault(|| None).is_none()
    }

    /// Registers a completion channel. As on Linux, closing the device wakes its waiters.
    pub fn open_channel(&self, queue: EventQueue<CqId>) -> Result<Arc<EventQueue<CqId>>> {
        self.check_owner()?;
        let channel = Arc::new(queue);
        let mut channels = lock(&self.channels);
        if channels.len() == channels.capacity() {
            channels.retain(|channel| channel.strong_count() != 0);
        }
        channels.push(Arc::downgrade(&channel));
        Ok(channel)
    }

    /// Makes every wait on a completion channel fail, as closing the device does.
    pub fn close_channels(&self) {
        let channels = std::mem::take(&mut *lock(&self.channels));
        channels.iter().filter_map(Weak::upgrade).for_each(|channel| channel.close());
    }

    /// A bit for each engine that writes to a CQ.
    pub fn engines_of(&self, cq: CqId) -> u32 {
        self.common.cq_engines(cq).load(Acquire) & !Common::STOPPED
    }

    /// Has a thread serve these engines while it waits, and with `alone` no others.
    pub fn assign(self: &Arc<Self>, waiter: &mut Waiter, engines: u32, alone: bool) {
        if self.check_owner().is_ok() {
            waiter.serve(Arc::<Self>::downgrade(self), engines, alone);
        }
    }
}

impl AsRef<Engines> for Nic {
    fn as_ref(&self) -> &Engines {
        &self.engines
    }
}

/// A NIC with its progress thread, which stops when this is dropped.
pub struct RunningNic {
    nic: Arc<Nic>,
    stopping: Arc<AtomicBool>,
    thread: Option<Thread>,
}

impl RunningNic {
    /// Starts the NIC's progress thread.
    pub fn start(nic: Arc<Nic>) -> Result<Self> {
        if nic.common.host.is_some() && nic.common.hooks.get().is_none() {
            // A NIC without diagnostics follows its interface too.
            nic.attach(Vec::new())?;
        }
        nic.admit(Call::OpenDevice)?;
        let stopping = Arc::new(AtomicBool::new(false));
        let progress = ProgressThread::new(nic.engines.clone(), stopping.clone())
            .in_order_to("watch the device's descriptors")?;
        let is_virtual = nic.common.host.as_ref().is_some_and(|host| host.virtual_time().is_some());
        let thread = (!is_virtual).then(|| threads::spawn(c"bnxt-re", || progress.run()));
        Ok(Self { nic, stopping, thread: thread.transpose()? })
    }
}

impl std::ops::Deref for RunningNic {
    type Target = Arc<Nic>;

    #[inline]
    fn deref(&self) -> &Arc<Nic> {
        &self.nic
    }
}

impl Drop for RunningNic {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.nic.fork_generation.is_inherited() {
            // The thread does not exist in a `fork` child, and the NIC belongs to the parent.
            return std::mem::forget(self.nic.clone());
        }
        self.stopping.store(true, Release);
        self.nic.common.watchdog.fire();
        thread.join();
        self.nic.send_delayed_acks();
        self.nic.engines.close_sleep_sets();
        // Another thread may keep the NIC a little longer, but no peer may write to its memory now.
        self.nic.engines.each(|engine| engine.revoke(|_| true));
        self.nic.close_channels();
        self.nic.common.observe(|hooks| hooks.closed());
    }
}
