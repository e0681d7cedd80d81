//! Ends the connections that dead processes had to other hosts, as Linux does when it closes a
//! process's files.

use super::exit_records::{ExitRecord, socket_names, socket_prefix};
use super::qp1::Qp1;
use crate::protocol::Mad;
use bnxt_re_backend::Gid;
use bnxt_re_emulator::fabric::{Fabric, Listener, Socket};
use bnxt_re_emulator::transport::roce::{Capture, Interface, Sender};
use bnxt_re_os::{receive_with_descriptors, secret};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// The waits before a MAD is sent again. They are short, since a launcher stays until the last.
/// No answer is awaited: a DREP comes only if the remote program disconnects too.
const RETRIES: [Duration; 3] =
    [Duration::from_millis(10), Duration::from_millis(30), Duration::from_millis(90)];
/// A pause follows this many MADs, so that they do not overflow the peer's socket.
const BURST: usize = 64;
const PAUSE: Duration = Duration::from_millis(1);
/// A younger socket that refuses connections may be about to listen.
const MIN_STALE_AGE: Duration = Duration::from_secs(10);

/// The two descriptors that a process passes: see [`super::exit_records`].
struct Process {
    pipe: File,
    records: File,
}

/// The MADs of one dead process.
struct Transmission {
    records: Vec<ExitRecord>,
    due: Instant,
    retries: usize,
}

/// Sends a DREQ, DREP or REJ for each connection to another host that a process of the fabric had
/// when it died. It must be in the processes' network namespace, and open before they connect.
///
/// A fabric may have several. It binds no well-known port, and uses no CPU while no process dies.
pub struct Disconnector {
    listener: Listener,
    /// The connections on which no descriptors have come yet.
    callers: Vec<Socket>,
    processes: Vec<Process>,
    transmissions: Vec<Transmission>,
    qp1: Qp1,
    is_down_by_rule: Box<dyn Fn(u8) -> bool>,
}

fn is_stale(fabric: &Fabric, name: &str) -> bool {
    let age = || fs::metadata(fabric.path().join(name)).ok()?.modified().ok()?.elapsed().ok();
    age() > Some(MIN_STALE_AGE)
        && Listener::call(fabric, name).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
}

impl Disconnector {
    /// Starts to listen for a fabric's processes. `is_down_by_rule` says whether a fault rule has
    /// taken down the port of the NIC with some number.
    pub fn open(fabric: &Fabric, is_down_by_rule: Box<dyn Fn(u8) -> bool>) -> io::Result<Self> {
        for name in socket_names(fabric)?.iter().filter(|name| is_stale(fabric, name)) {
            _ = fs::remove_file(fabric.path().join(name));
        }
        let listener = Listener::open(fabric, format!("{}{:x}", socket_prefix(), secret()))?;
        let (callers, processes, transmissions) = Default::default();
        let qp1 = Qp1::new(None);
        Ok(Self { listener, callers, processes, transmissions, qp1, is_down_by_rule })
    }

    /// Adds the packets that it sends to a capture.
    pub fn capture(&mut self, capture: Option<Capture>) {
        self.qp1.capture = capture;
    }

    /// Works until a descriptor is readable or has hung up.
    pub fn run_until(&mut self, stop: BorrowedFd<'_>) {
        while !self.turn(Some(stop), None) {}
    }

    /// Waits up to `grace` for the remaining processes to die, and then sends what is left to send.
    pub fn finish(mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        self.turn(None, Some(Instant::now()));
        while !self.processes.is_empty() && Instant::now() < deadline {
            self.turn(None, Some(deadline));
        }
        self.processes.clear();
        while let Some(due) = self.next_due() {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.transmit();
        }
    }

    fn next_due(&self) -> Option<Instant> {
        self.transmissions.iter().map(|transmission| transmission.due).min()
    }

    /// Sleeps until there is work, and does it. Returns whether `stop` is ready.
    fn turn(&mut self, stop: Option<BorrowedFd<'_>>, deadline: Option<Instant>) -> bool {
        self.admit();
        let hang_ups = self.processes.iter().map(|it| (it.pipe.as_fd(), PollFlags::empty()));
        let readable = stop.into_iter().chain([self.listener.as_fd()]);
        let readable = readable.chain(self.callers.iter().map(|caller| caller.as_fd()));
        let mut watched: Vec<_> = hang_ups
            .chain(readable.map(|descriptor| (descriptor, PollFlags::POLLIN)))
            .map(|(descriptor, flags)| PollFd::new(descriptor, flags))
            .collect();
        let wake_at = deadline.into_iter().chain(self.next_due()).min();
        let timeout = wake_at.map(|at| at.saturating_duration_since(Instant::now()).into());
        _ = ppoll(&mut watched, timeout, None);
        let ready: Vec<_> = watched.iter().map(|it| it.any().unwrap_or(true)).collect();
        let mut ready = ready.into_iter();
        let dead = self.processes.extract_if(.., |_| ready.next() == Some(true));
        self.transmissions.extend(dead.filter_map(Process::claim));
        self.transmit();
        stop.is_some() && ready.next() == Some(true)
    }

    /// Takes the descriptors that processes have passed.
    fn admit(&mut self) {
        self.callers.extend(std::iter::from_fn(|| self.listener.accept(|_| Vec::new()).ok()));
        self.callers.retain(|caller| match receive_with_descriptors(caller.as_fd(), &mut [0]) {
            Ok((_, [Some(pipe), Some(records)])) => {
                self.processes.push(Process { pipe: pipe.into(), records: records.into() });
                false
            }
            other => matches!(other, Err(Errno::EAGAIN)),
        });
    }

    /// Sends the MADs that are due.
    fn transmit(&mut self) {
        let mut senders = BTreeMap::<Gid, Option<Sender>>::new();
        let open = |&ExitRecord { device, source, .. }: &ExitRecord| {
            let interface = Interface::with(source.to_canonical()).ok()?;
            let is_up = interface.state().ok()?.is_up() && !(self.is_down_by_rule)(device);
            is_up.then(|| Sender::open(&interface).ok())?
        };
        self.transmissions.retain_mut(|Transmission { records, due, retries }| {
            if *due > Instant::now() {
                return true;
            }
            for (count, record) in (1..).zip(records) {
                let sender = senders.entry(record.source).or_insert_with(|| open(record));
                if let (Some(sender), Some(mad)) = (sender, Mad::decode(&record.mad)) {
                    self.qp1.send(record.source, record.destination, &mad, |it| sender.send(it));
                }
                if count % BURST == 0 {
                    std::thread::sleep(PAUSE);
                }
            }
            *retries += 1;
            RETRIES.get(*retries - 1).map(|&wait| *due = Instant::now() + wait).is_some()
        });
    }
}

impl Process {
    /// Takes a dead process's records, unless they are another disconnector's to send.
    fn claim(mut self) -> Option<Transmission> {
        let records = ExitRecord::read_all(&self.records);
        // A fabric may span network namespaces.
        let is_here = |record: &ExitRecord| Interface::with(record.source.to_canonical()).is_ok();
        (records.iter().any(is_here) && matches!(self.pipe.read(&mut [0]), Ok(1)))
            .then(|| Transmission { records, due: Instant::now(), retries: 0 })
    }
}
