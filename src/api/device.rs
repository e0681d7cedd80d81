//! The device: its attributes, counters and events.

use super::backend::{ByBackend, on_either};
use super::{CompletionQueue, DeviceBuilder, ProtectionDomain};
use bnxt_re_backend::{
    AsyncEvent, Backend, Counters, Error, Features, Gid, GidEntry, Limits, LinkLayer, Mtu, Path,
    Result, sleep_until_readable,
};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::{Explanation, Incident, Nic, RunningNic};
use bnxt_re_hw::Profile;
use bnxt_re_verbs::{Context, PortInfo};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// An emulated NIC, or one port of a real one. Clones are handles to the same device, which closes
/// when the last handle to it or to anything made from it is dropped.
///
/// The emulator has one progress thread, which serves peers while the program makes no calls and
/// sleeps otherwise. After a `fork`, the child must open a device of its own.
///
/// The calls that only the emulator has fail on a real device with [`Error::EmulatorOnly`].
#[derive(Clone)]
pub struct Device(
    pub(super) ByBackend<Arc<RunningNic>, Arc<RealDevice>>,
    #[cfg(feature = "cm")] pub(super) Arc<super::cm::LazyManager>,
);

pub(super) struct RealDevice {
    pub context: Arc<Context>,
    /// Finding it takes a dozen trial QPs, so it waits until somebody asks.
    max_inline: OnceLock<u32>,
}

impl std::ops::Deref for RealDevice {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Device {
    /// The environment variable that selects the chip: `thor`, the default, or `thor2`.
    pub const PROFILE_VARIABLE: &str = "BNXT_RE_PROFILE";

    /// Opens the real device that [`Self::NIC_VARIABLE`] names. Without that variable, it opens an
    /// emulated one on [`Fabric::from_env`], where this user's other processes are.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// A builder, for opening a device with other settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Opens an emulated device on a fabric of its own and with no address, as a test needs.
    pub fn private() -> Result<Self> {
        Self::builder().fabric(&Fabric::private()?).without_address().open()
    }

    /// Opens an emulated device on a fabric, as the chip that [`Self::PROFILE_VARIABLE`] selects.
    pub fn open_on(fabric: &Fabric) -> Result<Self> {
        Self::builder().fabric(fabric).open()
    }

    /// The chip that [`Self::PROFILE_VARIABLE`] selects.
    pub fn profile_from_env() -> Result<Profile> {
        let name = std::env::var_os(Self::PROFILE_VARIABLE).unwrap_or_default();
        let name = name.to_string_lossy();
        match Profile::from_name(&name).or(name.is_empty().then(Profile::default)) {
            Some(profile) => Ok(profile),
            None => Err(Error::Invalid(format!(
                "{} is {name:?}, and must be thor or thor2",
                Self::PROFILE_VARIABLE
            ))),
        }
    }

    /// Opens an emulated device on a fabric, as this chip. Chips of both kinds can talk to each other.
    pub fn open_as(fabric: &Fabric, profile: Profile) -> Result<Self> {
        Self::builder().fabric(fabric).profile(profile).open()
    }

    fn of(backend: ByBackend<Arc<RunningNic>, Arc<RealDevice>>) -> Self {
        Self(
            backend,
            #[cfg(feature = "cm")]
            Arc::default(),
        )
    }

    pub(super) fn emulated(nic: RunningNic) -> Self {
        Self::of(ByBackend::Emulated(Arc::new(nic)))
    }

    pub(super) fn real(context: Arc<Context>) -> Self {
        Self::of(ByBackend::Verbs(Arc::new(RealDevice { context, max_inline: OnceLock::new() })))
    }

    /// The emulated NIC, or an error that says that only the emulator has `what`.
    pub(super) fn nic(&self, what: &'static str) -> Result<&Arc<Nic>> {
        Ok(self.0.emulated(what)?)
    }

    fn real_port(&self) -> Option<&PortInfo> {
        self.0.verbs().map(|real| real.port().info())
    }

    /// Whether it is this crate's own emulator, and not a device that libibverbs drives.
    pub fn is_emulated(&self) -> bool {
        self.0.verbs().is_none()
    }

    /// Its name, as `ibv_get_device_name` gives it.
    pub fn name(&self) -> &str {
        on_either!(&self.0, device => device.name())
    }

    /// The chip that it emulates.
    pub fn profile(&self) -> Result<Profile> {
        Ok(self.nic("a profile")?.profile())
    }

    /// The fabric that the emulator is on.
    pub fn fabric(&self) -> Result<&Fabric> {
        Ok(self.nic("a fabric")?.fabric())
    }

    /// How many other devices are open on the emulator's fabric.
    pub fn neighbours(&self) -> Result<usize> {
        self.nic("a fabric")?.neighbours()
    }

    /// Its limits, as `ibv_query_device` gives them.
    pub fn limits(&self) -> Limits {
        let mut limits = self.queried_limits();
        if let Some(real) = self.0.verbs() {
            limits.max_inline =
                *real.max_inline.get_or_init(|| bnxt_re_verbs::max_inline(&real.context));
        }
        limits
    }

    /// As [`Self::limits`], but a real device's `max_inline` is 0.
    pub(super) fn queried_limits(&self) -> Limits {
        match &self.0 {
            ByBackend::Emulated(nic) => Limits::of(nic.profile()),
            ByBackend::Verbs(real) => real.limits(),
        }
    }

    /// Whether it has atomics and memory windows.
    pub fn features(&self) -> Features {
        self.0.verbs().map_or(Features::EMULATED, |real| real.features())
    }

    /// The number of the port that it was opened on.
    pub fn port(&self) -> u8 {
        self.real_port().map_or(1, |port| port.number)
    }

    /// Its port's link layer.
    pub fn link_layer(&self) -> LinkLayer {
        self.real_port().map_or(LinkLayer::Ethernet, |port| port.link_layer)
    }

    /// Its port's LID, which is 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        self.real_port().map_or(0, |port| port.lid)
    }

    /// Its port's GID table. The emulator's last two entries go while its interface lacks the address.
    /// A real device's is as it was at opening, and has a GID of zero in each empty slot.
    pub fn gids(&self) -> &[GidEntry] {
        match &self.0 {
            ByBackend::Emulated(nic) => nic.gids(),
            ByBackend::Verbs(real) => &real.port().info().gids,
        }
    }

    /// The GID to give to peers: RoCE v2 on an IP address, unless another was chosen. An emulator with
    /// no address has IPv4 loopback.
    pub fn gid(&self) -> Gid {
        match &self.0 {
            ByBackend::Emulated(nic) => nic.gid(),
            ByBackend::Verbs(real) => real.port().gid(),
        }
    }

    /// The index of [`Self::gid`] in [`Self::gids`].
    pub fn gid_index(&self) -> u8 {
        match &self.0 {
            ByBackend::Emulated(nic) => Path::to(nic.gid()).emulated_source(),
            ByBackend::Verbs(real) => real.port().gid_index(),
        }
    }

    /// Its port's MTU when it was opened: the largest path MTU, and the most bytes in a datagram.
    pub fn mtu(&self) -> Mtu {
        match &self.0 {
            ByBackend::Emulated(nic) => nic.mtu(),
            ByBackend::Verbs(real) => real.port().info().mtu,
        }
    }

    /// Makes a protection domain, from which memory and QPs are made.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self.clone())
    }

    /// Makes a CQ that holds `capacity` completions, for QPs to share.
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity)
    }

    /// The emulator's counters. A real device has its own, in sysfs.
    pub fn counters(&self) -> Result<Counters> {
        self.nic("these counters")?.counters()
    }

    /// The emulator's last 64 failures and dropped datagrams, oldest first, each with its cause.
    pub fn incidents(&self) -> Result<Vec<Incident>> {
        self.nic("a log of incidents")?.incidents()
    }

    /// Up to 64 of the emulator's explanations, oldest first: a sentence for each refused call, failed request,
    /// fatal event and dropped datagram, with repeats counted.
    pub fn explanations(&self) -> Result<Vec<Explanation>> {
        self.nic("a log of explanations")?.explanations()
    }

    /// Whether its port is active, as it is unless its interface is down, or a fault has taken it down.
    pub fn is_port_up(&self) -> bool {
        on_either!(&self.0, device => device.is_port_up())
    }

    /// Takes the oldest asynchronous event, waiting up to `timeout` for one.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<AsyncEvent>> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            let expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let event = match &self.0 {
                ByBackend::Emulated(nic) => nic.check_owner().map(|()| nic.events().pop()),
                ByBackend::Verbs(real) => real.take_event(),
            };
            match event? {
                None if !expired => sleep_until_readable(self.event_descriptor(), deadline)?,
                event => return Ok(event),
            }
        }
    }

    /// A descriptor that is readable while an asynchronous event is waiting.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        match &self.0 {
            ByBackend::Emulated(nic) => nic.events().as_fd(),
            ByBackend::Verbs(real) => real.event_descriptor(),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ByBackend::Emulated(nic) => {
                write!(
                    f,
                    "Device({}, {}, on {})",
                    nic.name(),
                    nic.profile(),
                    nic.fabric().path().display()
                )
            }
            ByBackend::Verbs(_) => write!(f, "Device({}, port {})", self.name(), self.port()),
        }
    }
}
