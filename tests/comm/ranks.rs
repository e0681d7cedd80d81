//! Jobs to test. A test that hangs fails, and leaves the others to run.

use crate::peer::{Line, Peer, Stage};
use crate::support::*;
use bnxt_re::comm::{Counter, Element, FabricExchange, Job, JobBuilder, Kinds, Limits, Window};
use bnxt_re::{Counters, Device, Fabric};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::{panic, thread};

/// The smallest limits, except for the room for unreceived messages.
pub const TINY: Limits = Limits {
    eager_bytes: 128,
    max_bytes: 512,
    eager_credits: 1,
    max_credits: 1,
    ring_credits: 1,
    send_tokens: 1,
    backlog: 1,
    unreceived_bytes: 1 << 24,
};

/// With [`TINY`], a length of message for each path: inline, eager, maximum-size and large.
pub const LENGTHS: [usize; 4] = [8, 100, 400, 3000];

macro_rules! assert_fails {
    ($result:expr, $error:pat) => {
        match $result {
            Err($error) => {}
            other => panic!("{other:?} is not {}", stringify!($error)),
        }
    };
}
pub(crate) use assert_fails;

fn finish<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
}

pub fn in_time(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = channel::<()>();
    let builder = thread::Builder::new().name(thread::current().name().unwrap().into());
    let thread = builder.spawn(move || (test(), drop(running)).0).unwrap();
    assert_eq!(ended.recv_timeout(3 * PATIENCE), Err(RecvTimeoutError::Disconnected), "it hangs");
    finish(thread.join());
}

/// Does something with each item, all at once.
pub fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    act: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let start = |item| scope.spawn(|| act(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        threads.into_iter().map(|thread| finish(thread.join())).collect()
    })
}

fn seat(fabric: &Fabric, rank: usize, size: usize) -> JobBuilder {
    let exchange = FabricExchange::new(fabric, "test", rank, size).timeout(3 * PATIENCE);
    let job = Job::builder().exchange(exchange).devices(1).limits(TINY);
    if Device::nics_from_env().unwrap().is_empty() { job.fabric(fabric) } else { job }
}

/// Every rank of a new job, with [`TINY`] limits unless `set` changes them.
pub fn join_all(size: usize, set: impl Fn(usize, JobBuilder) -> JobBuilder + Sync) -> Vec<Job> {
    // This one process holds both ends of every link, which can be more than the usual 1,024.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let fabric = Fabric::private().unwrap();
    at_once(0..size, |rank| set(rank, seat(&fabric, rank, size)).join().unwrap())
}

/// Runs a program on every rank, and checks that no send met an empty receive queue.
pub fn spmd(size: usize, limits: Limits, program: impl Fn(&Job) + Send + Sync + 'static) {
    in_time(move || {
        // A rank that panics drops its job, which the others take for its death.
        let jobs = at_once(join_all(size, |_, job| job.limits(limits)), |job| {
            program(&job);
            job
        });
        jobs.iter().for_each(never_met_an_empty_queue);
        at_once(jobs, |job| job.leave().unwrap());
    });
}

/// Gives one thread all the ranks, so that it decides the order of their calls.
pub fn directed<const N: usize>(test: impl FnOnce([Job; N]) + Send + 'static) {
    directed_with(|_, job| job, test);
}

pub fn directed_with<const N: usize>(
    set: impl Fn(usize, JobBuilder) -> JobBuilder + Send + Sync + 'static,
    test: impl FnOnce([Job; N]) + Send + 'static,
) {
    in_time(|| test(join_all(N, set).try_into().unwrap()));
}

/// As [`directed_with`], with one more rank, the last, which is a process that runs `part`. It then
/// makes no call until the test disconnects.
pub fn with_process<const N: usize>(
    set: fn(JobBuilder) -> JobBuilder,
    part: impl FnOnce(&Job, &mut Line),
    test: impl FnOnce([Job; N], Peer) + Send + 'static,
) {
    with_process_set([set, |job| job], part, test);
}

/// As [`with_process`], with settings for the threads and then for the process.
pub fn with_process_set<const N: usize>(
    [set, set_process]: [fn(JobBuilder) -> JobBuilder; 2],
    part: impl FnOnce(&Job, &mut Line),
    test: impl FnOnce([Job; N], Peer) + Send + 'static,
) {
    let stage = Stage::with_peer(|line| {
        let job = set_process(seat(&Fabric::from_env().unwrap(), N, N + 1)).join().unwrap();
        line.meet();
        part(&job, line);
        line.listen::<()>();
    });
    in_time(move || {
        let (mut peer, fabric) = (stage.start(), stage.pd.device().fabric().unwrap());
        let jobs = at_once(0..N, |rank| set(seat(fabric, rank, N + 1)).join().unwrap());
        peer.meet();
        test(jobs.try_into().unwrap(), peer);
    });
}

/// Each rank's handle to a new window of zeros.
pub fn windows<T: Element, const N: usize>(jobs: &[Job; N], length: usize) -> [Window<T>; N] {
    at_once(jobs, |job| job.allocate_window(length).unwrap()).try_into().unwrap()
}

/// The totals of a rank's emulated devices.
pub fn totals(job: &Job) -> Counters {
    let mut totals = Counters::default();
    let emulated = job.devices().iter().filter(|device| device.is_emulated());
    emulated.for_each(|device| totals += device.counters().unwrap());
    totals
}

pub fn never_met_an_empty_queue(job: &Job) {
    let totals = totals(job);
    assert_eq!((totals.rnr_naks_received, totals.rnr_naks_sent), (0, 0), "{job:?}");
}

/// Sends a message by each path, and checks that they arrive.
#[track_caller]
pub fn converse(from: &Job, to: &Job) {
    for length in LENGTHS {
        from.send(to.rank(), &pattern(1, length)).unwrap();
        same_bytes(&to.recv_from(from.rank()).unwrap(), &pattern(1, length));
    }
}

/// A new counter of these kinds, on all of a rank's endpoints.
pub fn bound(job: &Job, kinds: Kinds) -> Counter {
    let counter = job.counter();
    job.bind(&counter, kinds).unwrap();
    counter
}
