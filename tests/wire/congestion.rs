//! Thousands of busy QPs, on sockets of Linux's default size, with hosts that get descheduled.

use crate::network::{Network, SocketBuffers, address, connect};
use crate::support::*;
use bnxt_re::*;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Eight tries at the default timeout. The specification allows four times as long.
const RETRY_PERIOD: Duration = Duration::from_nanos(8 * (4096 << 14));
const REGION_BYTES: usize = 64 << 10;
/// The id of every receive.
const RECEIVE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Send,
    /// A SEND for which no receive is posted.
    Unwanted,
    Write,
    Read,
    Add,
}

struct Host {
    pd: ProtectionDomain,
    /// One for each of two engines.
    cqs: Vec<CompletionQueue>,
    /// Its first word is for atomics, and the next 64 KiB hold the pattern.
    region: Region,
}

struct Connection {
    qp: QueuePair,
    peer: Option<QueuePair>,
    to: usize,
    /// Its request's status, and when that came.
    outcome: Option<(Status, Duration)>,
}

struct Cluster {
    network: Network,
    hosts: Vec<Host>,
    connections: Vec<Connection>,
    bytes: Vec<u8>,
    start: Instant,
    /// Whether a host runs in that millisecond.
    is_running: fn(usize, u128) -> bool,
}

impl Cluster {
    fn new(hosts: u8) -> Self {
        let (network, bytes) = (Network::new(), pattern(1, REGION_BYTES));
        network.medium().buffers = Some(SocketBuffers::default());
        let host = |number| {
            let pd = network.attach(address(number + 1), Profile::Thor);
            let cqs = [(); 2].map(|()| pd.device().create_cq(32_000).unwrap()).into();
            let region = pd.register([&[0; 8], &bytes[..]].concat(), Access::REMOTE).unwrap();
            Host { pd, cqs, region }
        };
        let (hosts, start) = ((0..hosts).map(host).collect(), network.medium().now);
        Self { network, hosts, connections: Vec::new(), bytes, start, is_running: |_, _| true }
    }

    /// Connects QPs, each end given as a host and an engine.
    fn connect_with(
        &mut self,
        count: usize,
        ends: [(usize, usize); 2],
        options: ConnectOptions,
    ) -> Range<usize> {
        let first = self.connections.len();
        for _ in 0..count {
            let [mut qp, mut peer] = ends.map(|(host, engine)| {
                let Host { pd, cqs, .. } = &self.hosts[host];
                pd.qp().depth(1, 1).cq(&cqs[engine]).rc().unwrap()
            });
            let [near, far] = [qp.endpoint(), peer.endpoint()];
            connect(&mut qp, far, [0, 0], options);
            connect(&mut peer, near, [0, 0], options);
            self.connections.push(Connection {
                qp,
                peer: Some(peer),
                to: ends[1].0,
                outcome: None,
            });
        }
        first..first + count
    }

    fn connect(&mut self, count: usize, from: usize, to: usize) -> Range<usize> {
        self.connect_with(count, [(from, 0), (to, 0)], options())
    }

    fn destroy_peers(&mut self, ids: impl Iterator<Item = usize>) {
        ids.for_each(|id| self.connections[id].peer = None);
    }

    fn post(&mut self, ids: impl IntoIterator<Item = usize>, op: Op, length: usize) {
        for id in ids {
            let Connection { qp, peer, to, outcome } = &mut self.connections[id];
            let (word, bytes) = (self.hosts[*to].region.remote(), &self.bytes[..length]);
            if op == Op::Send {
                receive(peer.as_mut().unwrap(), RECEIVE, length);
            }
            let request = match op {
                Op::Send | Op::Unwanted => Request::send(holding(qp, bytes)),
                Op::Write => Request::write(holding(qp, bytes), word.at(8)),
                Op::Read => Request::read(room(qp, length), word.at(8)),
                Op::Add => Request::fetch_add(room(qp, 8), word, 1),
            };
            qp.post_send(request.id(id as u64)).unwrap();
            *outcome = None;
        }
    }

    fn elapsed(&self) -> Duration {
        self.network.medium().now - self.start
    }

    fn step(&mut self) {
        let now = self.elapsed();
        assert!(now < Duration::from_secs(60), "it hangs");
        let running =
            (0..self.hosts.len()).filter(|&host| (self.is_running)(host, now.as_millis()));
        for cq in running.flat_map(|host| &self.hosts[host].cqs) {
            while let Some(done) = cq.poll().unwrap() {
                // An eight-byte result is an atomic's, and not the pattern.
                if done.status() == Status::Success && done.data().len() > 8 {
                    same_bytes(done.data(), &self.bytes[..done.data().len()]);
                }
                if done.id() != RECEIVE {
                    self.connections[done.id() as usize].outcome = Some((done.status(), now));
                }
            }
        }
        self.network.step();
    }

    fn run_until(&mut self, time: Duration) {
        while self.elapsed() < time {
            self.step();
        }
    }

    /// Runs until these requests have ended with this status, and returns the first and last times.
    fn finish(&mut self, ids: impl IntoIterator<Item = usize>, status: Status) -> [Duration; 2] {
        let mut times = [Duration::MAX, Duration::ZERO];
        for id in ids {
            let (found, at) = loop {
                match self.connections[id].outcome {
                    Some(outcome) => break outcome,
                    None => self.step(),
                }
            };
            assert_eq!(found, status, "for QP {id}, after {at:?}");
            times = [times[0].min(at), times[1].max(at)];
        }
        times
    }

    fn succeed(&mut self, ids: impl IntoIterator<Item = usize>) -> Duration {
        self.finish(ids, Status::Success)[1]
    }

    fn fail_on_time(&mut self, ids: impl IntoIterator<Item = usize>) {
        let [first, last] = self.finish(ids, Status::RetriesExceeded);
        assert!(first >= RETRY_PERIOD && last <= 4 * RETRY_PERIOD, "from {first:?} to {last:?}");
    }

    fn overflows(&self) -> usize {
        self.network.medium().buffers.as_ref().unwrap().overflows
    }
}

fn options() -> ConnectOptions {
    ConnectOptions { mtu: Mtu::B4096, timeout: 14, retry_count: 7, ..Default::default() }
}

/// The hosts share one core, a millisecond each at a time.
fn in_turns(host: usize, millis: u128) -> bool {
    millis % 2 == host as u128 % 2
}

#[test]
fn eight_thousand_qps_each_way_overflow_no_socket() {
    let mut cluster = Cluster { is_running: in_turns, ..Cluster::new(2) };
    let no_retries = ConnectOptions { retry_count: 0, ..options() };
    let ways = [[(0, 0), (1, 0)], [(1, 0), (0, 0)]];
    for ids in ways.map(|ends| cluster.connect_with(8000, ends, no_retries)) {
        for id in ids {
            cluster.post(
                [id],
                [Op::Send, Op::Write, Op::Read, Op::Add][id % 4],
                [9, 4096, 9000][id % 3],
            );
        }
    }
    cluster.succeed(0..16_000);
    assert_eq!(cluster.overflows(), 0);
    cluster.hosts.iter().for_each(|host| assert_eq!(host.region.word(0).load(Relaxed), 2000));
}

#[test]
fn a_peer_that_is_often_stopped_for_several_timeouts_fails_nothing() {
    let mut cluster = Cluster::new(2);
    let ids = cluster.connect(1000, 0, 1);
    cluster.post(ids.clone(), Op::Write, 4096);
    for round in 1..=6 {
        cluster.is_running = |host, _| host == 0;
        cluster.run_until(round * RETRY_PERIOD / 2);
        cluster.is_running = |_, _| true;
        (0..4).for_each(|_| cluster.step());
    }
    assert!(cluster.succeed(ids) > 3 * RETRY_PERIOD);
}

#[test]
fn many_engines_may_write_to_one_socket() {
    let is_running = |host, millis| host != 0 || millis % 4 == 0;
    let mut cluster = Cluster { is_running, ..Cluster::new(13) };
    for from in (1..13).flat_map(|host| [(host, 0), (host, 1)]) {
        let ids = cluster.connect_with(100, [from, (0, 0)], options());
        cluster.post(ids, Op::Write, 8192);
    }
    cluster.succeed(0..2400);
    assert_ne!(cluster.overflows(), 0);
}

#[test]
fn one_engine_may_read_from_many_peers() {
    let is_running = |host, millis| host != 0 || millis % 4 == 0;
    let mut cluster = Cluster { is_running, ..Cluster::new(13) };
    (1..13).for_each(|to| _ = cluster.connect(20, 0, to));
    cluster.post(0..240, Op::Read, REGION_BYTES);
    cluster.succeed(0..240);
}

#[test]
fn reads_that_share_a_window_survive_loss() {
    let mut cluster = Cluster::new(2);
    let ids =
        cluster.connect_with(40, [(0, 0), (1, 0)], ConnectOptions { mtu: Mtu::B1024, ..options() });
    cluster.network.medium().fault_rates.loss = 0.01;
    cluster.post(ids.clone(), Op::Read, REGION_BYTES);
    cluster.succeed(ids);
}

#[test]
fn a_lost_packet_does_not_stall_the_other_qps() {
    for (op, loss) in [(Op::Write, 0.05), (Op::Read, 0.05), (Op::Write, 0.1), (Op::Read, 0.1)] {
        let mut cluster = Cluster::new(2);
        let ids = cluster.connect(200, 0, 1);
        cluster.network.medium().fault_rates.loss = loss;
        cluster.post(ids.clone(), op, REGION_BYTES);
        let took = cluster.succeed(ids);
        assert!(took < 5 * RETRY_PERIOD, "{took:?} with a loss of {loss}");
    }
}

#[test]
fn a_dead_host_fails_all_its_qps_on_time_and_delays_no_other() {
    let mut cluster = Cluster { is_running: |host, _| host != 1, ..Cluster::new(3) };
    let (dead, live) = (cluster.connect(2000, 0, 1), cluster.connect(100, 0, 2));
    cluster.post(dead.clone(), Op::Write, 9000);
    cluster.post(live.clone(), Op::Write, 9000);
    assert!(cluster.succeed(live) < Duration::from_millis(5));
    cluster.fail_on_time(dead);
}

#[test]
fn dead_qps_of_a_live_host_fail_on_time_and_let_the_live_ones_pass() {
    for live_one_in in [2, 2000] {
        let mut cluster = Cluster::new(2);
        let (live, dead): (Vec<_>, Vec<_>) =
            cluster.connect(2000, 0, 1).partition(|id| (id + 1) % live_one_in == 0);
        cluster.destroy_peers(dead.iter().copied());
        cluster.post(0..2000, Op::Read, 9000);
        assert!(cluster.succeed(live.iter().copied()) < RETRY_PERIOD / 2);
        // By now the dead QPs are retransmitting, and take no window from the others.
        let before = cluster.elapsed().max(RETRY_PERIOD / 2);
        cluster.run_until(before);
        cluster.post(live.iter().copied(), Op::Write, 9000);
        assert!(cluster.succeed(live) - before < Duration::from_millis(5));
        cluster.fail_on_time(dead);
    }
}

#[test]
fn dead_qps_do_not_crowd_live_ones_out_of_a_socket_that_is_seldom_read() {
    for live_one_in in [2, 200] {
        let is_running = |host, millis| host == 0 || millis % 23 < 3;
        let mut cluster = Cluster { is_running, ..Cluster::new(2) };
        let (live, dead): (Vec<_>, Vec<_>) =
            cluster.connect(2000, 0, 1).partition(|id| id % live_one_in == 0);
        cluster.destroy_peers(dead.iter().copied());
        cluster.post(0..2000, Op::Write, 4096);
        assert!(cluster.succeed(live) < RETRY_PERIOD);
        cluster.fail_on_time(dead);
        assert_eq!(cluster.overflows(), 0);
    }
}

#[test]
fn a_stopped_engine_neither_fails_nor_holds_up_another_at_its_address() {
    let mut cluster = Cluster::new(2);
    let running = cluster.connect(500, 0, 1);
    let stopped = cluster.connect_with(500, [(0, 0), (1, 1)], options());
    cluster.post(running.clone().zip(stopped.clone()).flat_map(<[_; 2]>::from), Op::Write, 4096);
    let engine = cluster.hosts[1].cqs.pop().unwrap();
    assert!(cluster.succeed(running) < RETRY_PERIOD / 2);
    cluster.run_until(RETRY_PERIOD / 2);
    cluster.hosts[1].cqs.push(engine);
    cluster.succeed(stopped);
}

#[test]
fn dead_qps_that_never_time_out_give_up_the_window() {
    let mut cluster = Cluster::new(2);
    let dead =
        cluster.connect_with(500, [(0, 0), (1, 0)], ConnectOptions { timeout: 0, ..options() });
    let live = cluster.connect(100, 0, 1);
    cluster.destroy_peers(dead.clone());
    cluster.post(dead.chain(live.clone()), Op::Write, 9000);
    assert!(cluster.succeed(live) < RETRY_PERIOD / 2);
}

#[test]
fn destroyed_qps_give_up_their_places() {
    let mut cluster = Cluster::new(2);
    let (live, destroyed) = (cluster.connect(100, 0, 1), cluster.connect(100, 0, 1));
    cluster.post(destroyed.clone().chain(live.clone()), Op::Write, 9000);
    cluster.connections.truncate(destroyed.start);
    assert!(cluster.succeed(live) < RETRY_PERIOD / 8);
}

#[test]
fn qps_whose_peers_are_not_ready_delay_no_other() {
    let mut cluster = Cluster::new(2);
    let eager = ConnectOptions { min_rnr_timer: 1, rnr_retry: 7, ..options() };
    let (early, live) =
        (cluster.connect_with(1000, [(0, 0), (1, 0)], eager), cluster.connect(1, 0, 1));
    cluster.post(early.clone(), Op::Unwanted, 4096);
    let received =
        |cluster: &Cluster| cluster.hosts[0].pd.device().counters().unwrap().rnr_naks_received;
    while received(&cluster) < 2000 {
        cluster.step();
    }
    let before = received(&cluster);
    cluster.post(live.clone(), Op::Write, REGION_BYTES);
    cluster.succeed(live);
    assert!(received(&cluster) - before < 100);
    for id in early.clone() {
        receive(cluster.connections[id].peer.as_mut().unwrap(), RECEIVE, 4096);
    }
    cluster.succeed(early);
    assert_eq!(cluster.overflows(), 0);
}

#[test]
fn a_lone_qp_has_its_whole_window() {
    let mut cluster = Cluster::new(2);
    cluster.connect(1, 0, 1);
    let qp = &mut cluster.connections[0].qp;
    qp.post_send(Request::write(room(qp, 1 << 20), RemoteAddress::default())).unwrap();
    assert_eq!(cluster.network.medium().in_flight.len(), 64);
}

#[test]
fn a_late_ack_counts_although_its_qp_is_queued_to_resend() {
    // The peer takes what its socket holds, once, and then exits.
    let mut cluster = Cluster { is_running: |host, _| host == 0, ..Cluster::new(2) };
    let ids = cluster.connect(300, 0, 1);
    cluster.post(ids.clone(), Op::Write, 4096);
    cluster.run_until(RETRY_PERIOD / 3);
    cluster.is_running = |host, _| host == 1;
    (0..10).for_each(|_| cluster.step());
    cluster.is_running = |host, _| host == 0;
    while cluster.connections.iter().any(|connection| connection.outcome.is_none()) {
        cluster.step();
    }
    let succeeded =
        ids.filter(|&id| matches!(cluster.connections[id].outcome, Some((Status::Success, _))));
    let served = cluster.hosts[1].pd.device().counters().unwrap().served.writes;
    assert!(served > 0);
    assert_eq!(succeeded.count() as u64, served);
}
