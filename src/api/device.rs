//! The device: its attributes, counters and events.

use super::{CompletionQueue, DeviceBuilder, ProtectionDomain};
use bnxt_re_backend::{AsyncEvent, Backend, Counters, Error, Gid, Mtu, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::{Explanation, GidEntry, Incident, Limits, Nic, RunningNic};
use bnxt_re_hw::Profile;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An emulated NIC. Clones are handles to the same one, which closes when the last handle to
/// it or to anything made from it is dropped.
///
/// It has one progress thread, which serves peers while the program makes no calls and sleeps
/// otherwise. After a `fork`, the child must open a device of its own.
#[derive(Clone)]
pub struct Device(Arc<RunningNic>);

impl Device {
    /// The environment variable that selects the chip: `thor`, the default, or `thor2`.
    pub const PROFILE_VARIABLE: &str = "BNXT_RE_PROFILE";

    /// Opens a device on [`Fabric::from_env`], where this user's other processes are.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// A builder, for opening a device with other settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Opens a device on a fabric of its own and with no address, as a test needs.
    pub fn private() -> Result<Self> {
        Self::builder().fabric(&Fabric::private()?).without_address().open()
    }

    /// Opens a device on a fabric, as the chip that [`Self::PROFILE_VARIABLE`] selects.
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

    /// Opens a device on a fabric, as this chip. Chips of both kinds can talk to each other.
    pub fn open_as(fabric: &Fabric, profile: Profile) -> Result<Self> {
        Self::builder().fabric(fabric).profile(profile).open()
    }

    pub(super) fn of(nic: RunningNic) -> Self {
        Self(Arc::new(nic))
    }

    pub(super) fn nic(&self) -> &Arc<Nic> {
        &self.0
    }

    /// Its name, as `ibv_get_device_name` gives it.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The chip that it emulates.
    pub fn profile(&self) -> Profile {
        self.0.profile()
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &Fabric {
        self.0.fabric()
    }

    /// How many other devices are open on its fabric.
    pub fn neighbours(&self) -> Result<usize> {
        self.0.neighbours()
    }

    /// Its limits, as `ibv_query_device` gives them.
    pub fn limits(&self) -> Limits {
        Limits::of(self.profile())
    }

    /// The GID table of its one port. The last two entries go while the interface lacks the address.
    pub fn gids(&self) -> &[GidEntry] {
        self.0.gids()
    }

    /// The GID to give to peers: RoCE v2 on its network, or else on IPv4 loopback.
    pub fn gid(&self) -> Gid {
        self.0.gid()
    }

    /// Its port's MTU: the largest path MTU, and the most bytes in a datagram. With an address,
    /// it is what fitted that interface when the device was opened.
    pub fn mtu(&self) -> Mtu {
        self.0.mtu()
    }

    /// Makes a protection domain, from which memory and QPs are made.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self.clone())
    }

    /// Makes a CQ that holds `capacity` completions, for QPs to share.
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self.clone(), capacity)
    }

    /// Its counters. It fails only in a `fork` child.
    pub fn counters(&self) -> Result<Counters> {
        self.0.counters()
    }

    /// Its last 64 failures and dropped datagrams, oldest first, each with its cause.
    pub fn incidents(&self) -> Result<Vec<Incident>> {
        self.0.incidents()
    }

    /// Up to 64 explanations, oldest first: a sentence for each refused call, failed request,
    /// fatal event and dropped datagram, with repeats counted.
    pub fn explanations(&self) -> Result<Vec<Explanation>> {
        self.0.explanations()
    }

    /// Whether its port is active, as it is unless its interface is down, or a fault has taken it down.
    pub fn is_port_up(&self) -> bool {
        self.0.is_port_up()
    }

    /// Takes the oldest asynchronous event, waiting up to `timeout` for one.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<AsyncEvent>> {
        let (events, deadline) = (self.0.events(), Instant::now().checked_add(timeout));
        self.0.check_owner()?;
        loop {
            let expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            match events.pop() {
                None if !expired => events.sleep(deadline)?,
                event => return Ok(event),
            }
        }
    }

    /// A descriptor that is readable while an asynchronous event is waiting.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.0.events().as_fd()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Device({}, {}, on {})",
            self.name(),
            self.profile(),
            self.fabric().path().display()
        )
    }
}
