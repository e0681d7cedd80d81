//! Random traffic in both directions, with packets lost, duplicated and reordered.

use crate::network::{FaultRates, Network, address, connect};
use crate::support::*;
use bnxt_re::*;
use std::collections::VecDeque;
use std::time::Duration;

const REQUESTS: usize = 16;
/// The bytes that each request has in its peer's region, after the counter.
const AREA_BYTES: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Send,
    Write,
    WriteWithImmediate,
    Read,
    Add,
    Swap,
}

/// One end of the connection, and its requests.
struct End {
    qp: QueuePair,
    region: Region,
    /// Each request, its length and the seed of its bytes.
    script: Vec<(Op, usize, u64)>,
    completed: usize,
    succeeded: usize,
    /// The peer's requests that consume a receive and have not arrived.
    awaited: VecDeque<usize>,
    unposted: usize,
    has_failed: bool,
}

fn area(number: usize) -> usize {
    8 + number * AREA_BYTES
}

fn atomics(script: &[(Op, usize, u64)]) -> u64 {
    script.iter().filter(|(op, ..)| matches!(op, Op::Add | Op::Swap)).count() as u64
}

impl End {
    fn new(pd: &ProtectionDomain, random: &mut fastrand::Rng) -> Self {
        use Op::*;
        let request = |_| {
            let op = [Send, Send, Write, WriteWithImmediate, Read, Add, Swap][random.usize(..7)];
            let most = [0, 9, 1025, 3000, AREA_BYTES][random.usize(..5)];
            (op, random.usize(..=most), random.u64(..))
        };
        let script = (0..REQUESTS).map(request).collect();
        let qp = pd.qp().depth(REQUESTS as u32, REQUESTS as u32).rc().unwrap();
        let region = pd.region(area(REQUESTS), Access::REMOTE).unwrap();
        let (completed, succeeded, awaited, unposted, has_failed) = Default::default();
        Self { qp, region, script, completed, succeeded, awaited, unposted, has_failed }
    }

    fn post_all(&mut self, peer: &mut Self) {
        for (number, &(op, length, seed)) in self.script.iter().enumerate() {
            let (bytes, counter) = (pattern(seed, length), peer.region.remote());
            let (data, to) = (holding(&self.qp, &bytes), counter.at(area(number)));
            let before = atomics(&self.script[..number]);
            let request = match op {
                Op::Send => Request::send_with_immediate(data, number as u32),
                Op::Write => Request::write(data, to),
                Op::WriteWithImmediate => Request::write_with_immediate(data, to, number as u32),
                Op::Read => {
                    peer.region.write(area(number), &bytes);
                    Request::read(room(&self.qp, length), to)
                }
                Op::Add => Request::fetch_add(room(&self.qp, 8), counter, 1),
                Op::Swap => Request::compare_swap(room(&self.qp, 8), counter, before, before + 1),
            };
            if matches!(op, Op::Send | Op::WriteWithImmediate) {
                peer.awaited.push_back(number);
                peer.unposted += 1;
            }
            self.qp.post_send(request.id(number as u64)).unwrap();
        }
    }

    fn holds(&self, number: usize, (_, length, seed): (Op, usize, u64)) {
        let mut found = vec![0; length];
        self.region.read(area(number), &mut found);
        same_bytes(&found, &pattern(seed, length));
    }

    fn take_completions(&mut self, peer: &Self) {
        while let Some(done) = self.qp.send_cq().poll().unwrap() {
            if done.status() != Status::Success {
                // A flush can only follow a request that has run out of retries.
                let expected =
                    if self.has_failed { Status::Flushed } else { Status::RetriesExceeded };
                assert_eq!(done.status(), expected, "{done:?}");
                self.has_failed = true;
            }
            let number = done.id() as usize;
            if number == REQUESTS {
                if done.status() == Status::Success {
                    let number = self.awaited.pop_front().unwrap();
                    assert_eq!(done.immediate(), Some(number as u32));
                    match peer.script[number] {
                        (Op::Send, length, seed) => same_bytes(done.data(), &pattern(seed, length)),
                        write => self.holds(number, write),
                    }
                }
                continue;
            }
            assert_eq!(number, self.completed);
            self.completed += 1;
            if self.has_failed {
                continue;
            }
            self.succeeded += 1;
            match self.script[number] {
                (Op::Read, length, seed) => same_bytes(done.data(), &pattern(seed, length)),
                (Op::Add | Op::Swap, ..) => {
                    assert_eq!(done.data(), atomics(&self.script[..number]).to_ne_bytes());
                }
                (Op::Send, ..) => {}
                write => peer.holds(number, write),
            }
        }
    }

    /// Checks that each successful request took effect, and that none did twice.
    fn audit(&self, peer: &Self) {
        assert!(peer.awaited.iter().all(|&number| number >= self.succeeded));
        let counted = peer.region.word(0).load(std::sync::atomic::Ordering::Relaxed);
        assert!(
            (atomics(&self.script[..self.succeeded])..=atomics(&self.script)).contains(&counted)
        );
    }
}

/// Runs one seed, and returns whether a QP ran out of retries.
fn run_seed(seed: u64, network: &Network, domains: &[ProtectionDomain; 2], worst: f64) -> bool {
    let random = &mut fastrand::Rng::with_seed(seed);
    let [loss, duplication, reordering] = [(); 3].map(|()| random.f64() * worst);
    let mut medium = network.medium();
    (medium.fault_rates, medium.random) =
        (FaultRates { loss, duplication, reordering }, random.fork());
    medium.in_flight.clear();
    drop(medium);
    let [mut a, mut b] = domains.each_ref().map(|pd| End::new(pd, random));
    let mtu = [Mtu::B256, Mtu::B1024, Mtu::B4096][random.usize(..3)];
    let options = ConnectOptions { mtu, timeout: 8, min_rnr_timer: 6, ..Default::default() };
    // In most runs the PSNs wrap.
    let psns = [(); 2].map(|()| 0xff_ffff - random.u32(..100));
    connect(&mut a.qp, b.qp.endpoint(), psns, options);
    connect(&mut b.qp, a.qp.endpoint(), [psns[1], psns[0]], options);
    a.post_all(&mut b);
    b.post_all(&mut a);
    let start = network.medium().now;
    while a.completed + b.completed < 2 * REQUESTS {
        for end in [&mut a, &mut b].into_iter().filter(|end| end.unposted != 0 && random.bool()) {
            receive(&mut end.qp, REQUESTS as u64, AREA_BYTES);
            end.unposted -= 1;
        }
        a.take_completions(&b);
        b.take_completions(&a);
        assert!(network.medium().now - start < Duration::from_secs(10), "it hangs");
        network.step();
    }
    a.take_completions(&b);
    a.audit(&b);
    b.audit(&a);
    a.has_failed || b.has_failed
}

/// How many of the seeds end with a failed QP.
fn failures(seeds: u64, worst: f64) -> u64 {
    let network = Network::new();
    let domains = [(1, Profile::Thor), (2, Profile::Thor2)]
        .map(|(host, chip)| network.attach(address(host), chip));
    let fails = |&seed: &u64| {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            run_seed(seed, &network, &domains, worst)
        }));
        outcome.unwrap_or_else(|_| panic!("with seed {seed}"))
    };
    (0..seeds).filter(fails).count() as u64
}

#[test]
fn each_request_acts_once_and_in_order_or_its_qp_fails() {
    let seeds = std::env::var("BNXT_RE_SEEDS").map_or(500, |count| count.parse().unwrap());
    let failed = failures(seeds, 0.2);
    println!("{failed} of {seeds} seeds ran out of retries");
    assert!(failed <= seeds / 5);
}

#[test]
fn mild_loss_fails_nothing() {
    assert_eq!(failures(200, 0.03), 0);
}

#[test]
fn silence_ends_in_retry_exc_err_after_the_timeouts() {
    let network = Network::new();
    let [near, far] = [1, 2].map(|host| network.attach(address(host), Profile::Thor));
    let (mut a, _b) =
        join_with(near.qp(), far.qp(), ConnectOptions { retry_count: 3, ..Default::default() });
    network.medium().fault_rates.loss = 1.0;
    let start = network.medium().now;
    a.post_send(Request::send(b"anyone?")).unwrap();
    let failed = network.wait(a.send_cq(), &[]);
    assert_eq!(failed.status(), Status::RetriesExceeded);
    says(failed.error().unwrap(), "no packet has come back from 192.0.2.2");
    says(&near.device().explanations().unwrap()[0], " at 192.0.2.2 did not answer");
    let timeouts = (network.medium().now - start).as_nanos() / (4096 << 14);
    assert_eq!((timeouts, counters(&a).packets_sent), (4, 4));
}
