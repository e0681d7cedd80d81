//! Joining and leaving a job.

use super::collective::Collectives;
use super::engine::Engine;
use super::exit::Exit;
use super::peers::{exchange_from_env, open_device};
use super::progress::Core;
use super::transport::{Network, Rail};
use super::{Counter, Directory, Error, Exchange, Kinds, Limits, Pairings, Peer, Result};
use crate::{Device, Fabric};
use bnxt_re_emulator::threads;
use bnxt_re_os::{Thread, after_destructors};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// This process's place among the ranks of a job. Clones are handles to the same one, and any
/// thread may use them.
///
/// When the last handle to it or to anything made from it is dropped, it [leaves](Self::leave).
#[derive(Clone)]
pub struct Job(Arc<Member>);

struct Member {
    core: Arc<Core>,
    directory: Arc<Directory>,
    devices: Vec<Device>,
    limits: Limits,
    collectives: Collectives,
    thread: Option<Thread>,
}

/// Settings for joining a job. What is not set comes from the environment, as `bnxt-re run`,
/// `mpirun` and `srun` leave it.
#[derive(Default)]
#[must_use = "call `join`"]
pub struct JobBuilder {
    fabric: Option<Fabric>,
    devices: Option<usize>,
    exchange: Option<Box<dyn Exchange>>,
    pairings: Option<Pairings>,
    limits: Limits,
    connect_timeout: Option<Duration>,
}

impl JobBuilder {
    const DEVICES_VARIABLE: &str = "BNXT_RE_DEVICES";

    /// Opens the devices on this fabric.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Opens this many devices, from 1 to 32. They are named `bnxt_re0` and so on.
    pub fn devices(self, count: usize) -> Self {
        Self { devices: Some(count), ..self }
    }

    /// Gets the rank, and swaps records with the other ranks, through this exchange.
    pub fn exchange(self, exchange: impl Exchange + 'static) -> Self {
        Self { exchange: Some(Box::new(exchange)), ..self }
    }

    /// Says which device talks to which.
    pub fn pairings(self, pairings: Pairings) -> Self {
        Self { pairings: Some(pairings), ..self }
    }

    /// Sets the sizes of the queues.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Sets how long a peer that is not known to be dead may leave a connection request
    /// unanswered, or delay this process's exit. It is a minute by default.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    fn device_count(&self) -> Result<usize> {
        let named = std::env::var(Self::DEVICES_VARIABLE).ok().filter(|text| !text.is_empty());
        let text = self.devices.map(|count| count.to_string()).or(named).unwrap_or("1".into());
        let count = text.trim().parse().ok().filter(|count| (1..=32).contains(count));
        count.ok_or_else(|| Error::Invalid(format!("a job has 1 to 32 devices, not {text:?}")))
    }

    /// Opens the devices and publishes their records. It returns once every rank has done so,
    /// and connects to none.
    pub fn join(self) -> Result<Job> {
        let (limits, count) = (self.limits, self.device_count()?);
        limits.check()?;
        let fabric = self.fabric.map_or_else(Fabric::from_env, Ok)?;
        let pairings = self.pairings.map_or_else(Pairings::from_env, Ok)?;
        let exchange = self.exchange.map_or_else(|| exchange_from_env(&fabric), Ok)?;
        let devices: Vec<_> = (0..count)
            .map(|index| open_device(&fabric, exchange.rank(), index))
            .collect::<Result<_, _>>()?;
        let rail = |device| Rail::new(device, exchange.size(), limits);
        let rails: Vec<_> = devices.iter().map(rail).collect::<Result<_, _>>()?;
        let records = rails.iter().map(|rail| rail.record.clone()).collect();
        let directory = Arc::new(Directory::join(exchange, records, pairings)?);
        let patience = self.connect_timeout.unwrap_or(Duration::from_secs(60));
        let network = Network::new(directory.clone(), rails, limits, patience);
        let core = Arc::new(Core::new(Engine::new(network), Exit::new(patience))?);
        let its_core = core.clone();
        let thread = Some(threads::spawn(c"bnxt-re-comm", move || its_core.stand_in())?);
        after_destructors(Arc::<Core>::downgrade(&core));
        let collectives = Collectives::default();
        Ok(Job(Arc::new(Member { core, directory, devices, limits, collectives, thread })))
    }
}

impl Job {
    /// Joins the job that this process was started in. Every rank must call it.
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// Starts to describe how to join.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }

    #[inline(always)]
    pub(super) fn core(&self) -> &Core {
        &self.0.core
    }

    pub(super) fn collectives(&self) -> &Collectives {
        &self.0.collectives
    }

    /// False in a `fork` child.
    pub(super) fn is_own(&self) -> bool {
        self.core().exit.is_own()
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.directory.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.directory.size()
    }

    /// Its devices, for their counters and incidents.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// The sizes of its queues.
    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.size();
        if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
    }

    /// A rank's peer, which is looked up on first use. It says how the rank is reached, or why
    /// it is not.
    pub fn peer(&self, rank: usize) -> Result<Arc<Peer>> {
        self.check_rank(rank)?;
        Ok(self.0.directory.peer(rank)?)
    }

    /// The ranks whose peers have been looked up and not released, in order.
    pub fn peers(&self) -> Vec<usize> {
        self.0.directory.known()
    }

    /// The ranks to which this one holds connections, in order.
    pub fn connections(&self) -> Vec<usize> {
        let network = &mut self.core().lock().network;
        network.each().filter(|channel| channel.is_live()).map(|channel| channel.rank).collect()
    }

    /// Has a counter count these kinds on every endpoint, now and later.
    pub fn bind(&self, counter: &Counter, kinds: Kinds) -> Result<()> {
        let (count, network) = (counter.count_for(self)?, &mut self.core().lock().network);
        network.counters.bind(count, kinds);
        network.each().for_each(|channel| channel.counters.bind(count, kinds));
        Ok(())
    }

    /// Sends the messages that are being coalesced, and takes what has come, without waiting. It
    /// says whether anything had. The job's own thread does this too, within two milliseconds.
    #[inline]
    pub fn progress(&self) -> bool {
        let (core, engine) = (self.core(), &mut *self.core().lock());
        let moved = core.drive(engine);
        if moved {
            // That turn may have stopped at the first message.
            core.drive(engine);
        }
        moved
    }

    /// Delivers what has been sent to a rank and by it, closes its connections and forgets its
    /// peer. A later send by either side connects afresh, even if the endpoint had failed.
    ///
    /// It is refused while a window is open. It fails if a message could not be delivered, and
    /// the peer is released all the same.
    pub fn release(&self, rank: usize) -> Result<()> {
        self.check_rank(rank)?;
        let (mut is_refused, mut ends) = (false, None);
        let parted = self.core().wait(|engine| {
            is_refused = engine.windows.any_open();
            if is_refused {
                return Some(Err(Error::Invalid(
                    "free every window before releasing a peer".into(),
                )));
            }
            if let Some(channel) = engine.network.existing(rank)
                && *ends.get_or_insert(channel.ends) != channel.ends
                && channel.is_live()
            {
                // A later send has connected afresh already.
                return Some(Ok(()));
            }
            engine.network.part(rank)
        });
        if !is_refused {
            self.0.directory.release(rank);
            self.core().signal.notify();
        }
        parted
    }

    /// Delivers all that has been sent, and tells the connected ranks that this one has left. It
    /// waits for none of their programs. Other handles then give [`Error::Left`].
    ///
    /// It fails if something could not be delivered. While a window has operations that have not
    /// been flushed it is refused, and the job leaves when that window is dropped.
    ///
    /// Dropping the job leaves too, silently. `std::process::exit` delivers the messages but does
    /// not leave, so the other ranks then see this one die.
    pub fn leave(self) -> Result<()> {
        if self.core().lock().windows.hold_operations() {
            return Err(Error::Invalid("end each window's epoch before leaving the job".into()));
        }
        self.0.leave()
    }
}

impl Member {
    fn leave(&self) -> Result<()> {
        let (mut staying, mut outcome) = ((0..self.directory.size()).collect::<Vec<_>>(), Ok(()));
        self.core.wait(|engine| {
            engine.windows.seal_all(&mut engine.network);
            engine.network.has_left = true;
            staying.retain(|&rank| match engine.network.part(rank) {
                Some(parted) => {
                    outcome = outcome.clone().and(parted);
                    false
                }
                None => true,
            });
            staying.is_empty().then_some(Ok(()))
        })?;
        self.core.signal.notify();
        outcome
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if !self.core.exit.is_own() {
            return;
        }
        // To its peers, a rank that panics has died.
        if !std::thread::panicking() {
            let _ = self.leave();
        }
        self.core.stop();
        thread.join();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}
