//! Joining a job.

use super::collective::Collectives;
use super::handle::{Job, JobInner};
use crate::comm::peers::{Directory, exchange_from_env};
use crate::comm::progress::{Engine, Exit, SharedEngine};
use crate::comm::transport::{LocalDevice, Network};
use crate::comm::{Error, Exchange, Limits, Pairings, Result};
use crate::{Device, DeviceBuilder, Fabric, OsContext};
use bnxt_re_os::{Thread, after_destructors};
use std::sync::Arc;
use std::time::Duration;

impl Job {
    /// Joins the job that this process was started in. Every rank must call it.
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// A builder, for joining with other settings.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }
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
    /// Opens emulated devices on this fabric, whatever `BNXT_RE_NIC` says.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Opens this many devices, from 1 to 32. They are the first that `BNXT_RE_NIC` lists, or else
    /// emulated ones that are named `bnxt_re0` and so on.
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
        match self.devices {
            None => Ok(Device::count_from_env()?),
            Some(count @ 1..=32) => Ok(count),
            Some(count) => Err(Error::Invalid(format!("a job has 1 to 32 devices, not {count}"))),
        }
    }

    /// Opens the devices and publishes their records. It returns once every rank has done so,
    /// and connects to none.
    pub fn join(self) -> Result<Job> {
        let (limits, count) = (self.limits, self.device_count()?);
        limits.check()?;
        let pairings = self.pairings.map_or_else(Pairings::from_env, Ok)?;
        let exchange = self.exchange.map_or_else(|| exchange_from_env(self.fabric.as_ref()), Ok)?;
        let timeout = self.connect_timeout.unwrap_or(Duration::from_secs(60));
        let builder = Device::builder().rank(exchange.rank() as u32);
        let builder = self.fabric.iter().fold(builder, DeviceBuilder::fabric);
        let open = |index| builder.clone().number(index as u8).open();
        let devices: Vec<_> = (0..count).map(open).collect::<Result<_, _>>()?;
        let prepare = |device| LocalDevice::new(device, &*exchange, limits, timeout);
        let locals: Vec<_> = devices.iter().map(prepare).collect::<Result<_, _>>()?;
        let records = locals.iter().map(|local| local.record.clone()).collect();
        let directory = Arc::new(Directory::join(exchange, records, pairings)?);
        let network = Network::new(directory.clone(), locals, limits);
        let shared = Arc::new(SharedEngine::new(Engine::new(network), Exit::new(timeout))?);
        let for_thread = shared.clone();
        let thread = Thread::spawn_service(c"bnxt-re-comm", move || for_thread.run_thread());
        let action = "start the device's thread, as when `ulimit -u` or a cgroup allows no more";
        let thread = Some(thread.in_order_to(action)?);
        after_destructors(Arc::<SharedEngine>::downgrade(&shared));
        let collectives = Collectives::default();
        Ok(Job(Arc::new(JobInner { shared, directory, devices, limits, collectives, thread })))
    }
}
