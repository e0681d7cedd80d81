//! What the tests of the library share.
#![allow(dead_code)] // No test binary uses all of it.

pub mod fork;
pub mod procfs;
pub mod raw;
pub mod requests;

use bnxt_re::*;
use nix::poll::{PollFd, PollFlags, poll};
use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// How long to wait for what must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// How long to watch for what must not.
pub const QUIET: Duration = Duration::from_millis(20);
/// The size of the fragments in which a long message crosses a link.
pub const FRAGMENT: usize = bnxt_re_emulator::transport::shm::FRAGMENT_BYTES as usize;

/// Where a region's bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Memory {
    Ordinary,
    Shared,
}

impl Memory {
    pub const ALL: [Self; 2] = [Self::Ordinary, Self::Shared];

    pub fn region(self, pd: &ProtectionDomain, len: usize, access: Access) -> Region {
        match self {
            Self::Ordinary => pd.region(len, access).unwrap(),
            Self::Shared => pd.shared_region(len, access).unwrap(),
        }
    }
}

/// The requester's domain and the responder's, on a private fabric.
pub struct Net {
    pub near: ProtectionDomain,
    pub far: ProtectionDomain,
}

impl Net {
    pub fn two_devices(near: Profile, far: Profile) -> Self {
        let fabric = Fabric::private().unwrap();
        let open = |profile| Device::open_as(&fabric, profile).unwrap().alloc_pd().unwrap();
        Self { near: open(near), far: open(far) }
    }

    pub fn one_device(profile: Profile) -> Self {
        let device = Device::open_as(&Fabric::private().unwrap(), profile).unwrap();
        Self { near: device.alloc_pd().unwrap(), far: device.alloc_pd().unwrap() }
    }

    /// A near QP and a far one, connected.
    pub fn pair(&self) -> (QueuePair, QueuePair) {
        self.pair_with(ConnectOptions::default())
    }

    pub fn pair_with(&self, options: ConnectOptions) -> (QueuePair, QueuePair) {
        join_with(self.near.qp(), self.far.qp(), options)
    }
}

/// Runs a test on each chip, with a device at each end.
pub fn each_profile(test: impl Fn(&Net)) {
    for profile in Profile::ALL {
        println!("on two {profile} devices");
        test(&Net::two_devices(profile, profile));
    }
}

/// As [`each_profile`], and also with both ends on one device.
pub fn each_layout(test: impl Fn(&Net)) {
    each_profile(&test);
    for profile in Profile::ALL {
        println!("on one {profile} device");
        test(&Net::one_device(profile));
    }
}

/// As `mem::forget`, but a leak checker can still reach the value.
pub fn forget<T>(value: T) {
    static KEPT: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
    KEPT.lock().unwrap().push(Box::into_raw(Box::new(value)).expose_provenance());
}

/// Removes the private fabric of a device that a forgotten handle keeps open.
pub fn sweep(fabric: &Fabric) {
    std::fs::remove_dir_all(fabric.path()).unwrap();
}

pub fn join(a: QpBuilder, b: QpBuilder) -> (QueuePair, QueuePair) {
    join_with(a, b, ConnectOptions::default())
}

pub fn join_with(a: QpBuilder, b: QpBuilder, options: ConnectOptions) -> (QueuePair, QueuePair) {
    let (mut a, mut b) = (a.rc().unwrap(), b.rc().unwrap());
    a.connect_with(b.endpoint(), options).unwrap();
    b.connect_with(a.endpoint(), options).unwrap();
    (a, b)
}

/// Options that give up on a silent peer within milliseconds.
pub fn impatient() -> ConnectOptions {
    ConnectOptions { timeout: 8, retry_count: 2, ..ConnectOptions::default() }
}

/// The largest requests that a domain's chip takes, in queues of this depth.
pub fn widest(pd: &ProtectionDomain, depth: u32) -> QpBuilder {
    let Limits { max_sge, max_inline, .. } = pd.device().limits();
    pd.qp().capabilities(Capabilities {
        max_send_wr: depth,
        max_recv_wr: depth,
        max_send_sge: max_sge,
        max_recv_sge: max_sge,
        max_inline,
    })
}

pub fn move_to(qp: &mut QueuePair, state: QpState) -> Buffers {
    qp.modify(&QpAttributes::to(state)).unwrap()
}

/// Bytes in which a misplaced or missing piece shows.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A scatter list with these lengths, which holds as much of `bytes` as fits and then zeros.
pub fn scatter(pd: &ProtectionDomain, lengths: &[usize], bytes: &[u8]) -> Buffers {
    let mut rest = bytes;
    let piece = |&len: &usize| {
        let mut buffer = pd.buffer(len).unwrap();
        let part = rest.split_off(..len.min(rest.len())).unwrap();
        buffer[..part.len()].copy_from_slice(part);
        buffer
    };
    lengths.iter().map(piece).collect()
}

pub fn gathered(buffers: Buffers) -> Vec<u8> {
    buffers.slices().collect::<Vec<_>>().concat()
}

/// A zeroed buffer in the QP's domain.
pub fn room(qp: &QueuePair, len: usize) -> Buffer {
    qp.pd().buffer(len).unwrap()
}

/// A buffer in the QP's domain that holds `bytes`.
pub fn holding(qp: &QueuePair, bytes: &[u8]) -> Buffer {
    qp.pd().buffer_from(bytes).unwrap()
}

#[track_caller]
pub fn receive(qp: &mut QueuePair, id: u64, len: usize) {
    qp.post_recv(id, room(qp, len)).unwrap();
}

/// The next completion, which must be a success.
#[track_caller]
pub fn done(cq: &CompletionQueue) -> Completion {
    cq.wait(PATIENCE).unwrap().ok().unwrap()
}

/// The next completion, which must have this id and status.
#[track_caller]
pub fn completes(cq: &CompletionQueue, id: u64, status: Status) -> Completion {
    let completion = cq.wait(PATIENCE).unwrap();
    assert_eq!((completion.id(), completion.status()), (id, status), "{completion:?}");
    completion
}

#[track_caller]
pub fn stays_empty(cq: &CompletionQueue) {
    let outcome = cq.wait(QUIET);
    assert!(matches!(outcome, Err(Error::TimedOut(_))), "{outcome:?}");
}

/// Posts a request, and waits for its success.
#[track_caller]
pub fn run<D: Source>(qp: &mut QueuePair, request: Request<D>) -> Completion {
    qp.post_send(request).unwrap();
    done(qp.send_cq())
}

/// Posts a request, and gives the error of its completion, which must have this status.
#[track_caller]
pub fn fails<D: Source>(qp: &mut QueuePair, request: Request<D>, status: Status) -> Error {
    qp.post_send(request.id(0xbad)).unwrap();
    completes(qp.send_cq(), 0xbad, status).error().unwrap()
}

/// Sends a message from one QP to the other, and checks that it arrives.
#[track_caller]
pub fn exchange(from: &mut QueuePair, to: &mut QueuePair) {
    receive(to, 0xec, 8);
    drop(run(from, Request::send(b"exchange")));
    assert_eq!(completes(to.recv_cq(), 0xec, Status::Success).data(), b"exchange");
}

/// Reads a shared region until the QP has a direct mapping. Returns the buffer that it used, full
/// of ones, since a buffer's first request may take the slow path.
#[track_caller]
pub fn go_direct(qp: &mut QueuePair, remote: RemoteAddress) -> Buffer {
    let (before, mut buffer) = (counters(qp).direct, Some(room(qp, 8)));
    eventually("a request goes direct", || {
        buffer = run(qp, Request::read(buffer.take().unwrap(), remote)).into_buffer();
        counters(qp).direct > before
    });
    let mut buffer = buffer.unwrap();
    buffer.fill(1);
    buffer
}

pub fn counters(qp: &QueuePair) -> Counters {
    qp.pd().device().counters().unwrap()
}

/// The next event of the QP's device.
#[track_caller]
pub fn event(qp: &QueuePair) -> AsyncEvent {
    qp.pd().device().next_event(PATIENCE).unwrap().expect("an event")
}

#[track_caller]
pub fn no_event(qp: &QueuePair) {
    assert_eq!(qp.pd().device().next_event(QUIET).unwrap(), None);
}

pub fn readable(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    let mut watched = [PollFd::new(descriptor, PollFlags::POLLIN)];
    poll(&mut watched, u16::try_from(within.as_millis()).unwrap()).unwrap() == 1
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[track_caller]
pub fn says(message: impl Display, part: impl Display) {
    let (message, part) = (message.to_string(), part.to_string());
    assert!(message.contains(&part), "{message:?} does not say {part:?}");
}

/// Compares bytes without printing megabytes.
#[track_caller]
pub fn same_bytes(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {at} of {} is {:#x}, and not {:#x}", found.len(), found[at], expected[at]);
    }
}
