//! Seeded random calls, after which every buffer must have come back exactly once, untouched since.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use std::collections::BTreeSet;

const SEEDS: u64 = 6;
const STEPS: usize = 1500;
const BUFFERS: usize = 96;
const BYTES: usize = 64;
/// What a buffer holds while the program has it. No request writes this value.
const HELD: u8 = 0xee;

/// The buffers that the program holds, and the addresses of those that it has posted.
struct Ledger {
    held: Vec<Buffer>,
    posted: BTreeSet<usize>,
}

impl Ledger {
    fn lend(&mut self, count: usize) -> Buffers {
        let lent = self.held.drain(..count.min(self.held.len())).map(|mut buffer| {
            assert_eq!(buffer[..], [HELD; BYTES], "a buffer was written after it came back");
            buffer.fill(1);
            self.posted.insert(buffer.as_ptr().addr());
            buffer
        });
        lent.collect()
    }

    fn take_back(&mut self, buffers: Buffers) {
        for mut buffer in buffers {
            assert!(self.posted.remove(&buffer.as_ptr().addr()), "a buffer came back twice");
            buffer.fill(HELD);
            self.held.push(buffer);
        }
    }

    fn settle(&mut self, outcome: Result<(), Refused<Buffers>>) {
        outcome.unwrap_or_else(|refused| self.take_back(refused.data));
    }
}

/// Two pairs of QPs on one CQ. One end of the first pair takes its receives from an SRQ.
struct Game {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    srq: SharedReceiveQueue,
    pairs: Vec<[QueuePair; 2]>,
    region: Region,
    ledger: Ledger,
    random: fastrand::Rng,
    statuses: Vec<Status>,
}

impl Game {
    fn new(pd: &ProtectionDomain, seed: u64) -> Self {
        let mut held = pd.buffers(BUFFERS, BYTES).unwrap();
        held.iter_mut().for_each(|buffer| buffer.fill(HELD));
        let mut game = Self {
            pd: pd.clone(),
            cq: pd.device().create_cq(2048).unwrap(),
            srq: pd.srq(7, 2).unwrap(),
            pairs: Vec::new(),
            region: pd.region(2 * BYTES, Access::REMOTE).unwrap(),
            ledger: Ledger { held, posted: BTreeSet::new() },
            random: fastrand::Rng::with_seed(seed),
            statuses: Vec::new(),
        };
        game.pairs = (0..2).map(|index| game.pair(index)).collect();
        game
    }

    fn pair(&self, index: usize) -> [QueuePair; 2] {
        let builder = self.pd.qp().depth(7, 7).cq(&self.cq);
        let far = if index == 0 { builder.clone().srq(&self.srq) } else { builder.clone() };
        join_with(builder, far, impatient()).into()
    }

    fn request(&mut self) -> Request<Buffers> {
        let (data, at) = (self.ledger.lend(self.random.usize(..=2)), self.region.remote());
        let request = match self.random.u8(..60) {
            0 => Request::write(data, at.at(4 * BYTES)),
            1..20 => Request::send(data),
            20..40 => Request::write(data, at),
            _ => Request::read(data, at),
        };
        if self.random.bool() { request.unsignalled() } else { request }
    }

    fn poll(&mut self, most: usize) {
        let mut completions = Vec::new();
        self.cq.poll_into(&mut completions, most).unwrap();
        for mut completion in completions {
            self.statuses.push(completion.status());
            self.ledger.take_back(completion.take_unsignalled());
            self.ledger.take_back(completion.into_buffers());
        }
    }

    fn step(&mut self) {
        let (index, end) = (self.random.usize(..2), self.random.usize(..2));
        match self.random.u8(..100) {
            0 => self.ledger.take_back(move_to(&mut self.pairs[index][end], QpState::Error)),
            1..3 => {
                let [a, b] = &mut self.pairs[index];
                self.ledger.take_back(move_to(a, QpState::Reset));
                self.ledger.take_back(move_to(b, QpState::Reset));
                a.connect_with(b.endpoint(), impatient()).unwrap();
                b.connect_with(a.endpoint(), impatient()).unwrap();
            }
            3..5 => {
                let new = self.pair(index);
                let old = std::mem::replace(&mut self.pairs[index], new);
                old.into_iter().for_each(|qp| self.ledger.take_back(qp.destroy()));
            }
            5..30 => {
                let (into, qp) = (self.ledger.lend(2), &mut self.pairs[index][end]);
                self.ledger.settle(match qp.srq() {
                    Some(srq) => srq.post_recv(0, into),
                    None => qp.post_recv(0, into),
                });
            }
            30..55 => {
                let request = self.request();
                self.ledger.settle(self.pairs[index][end].post_send(request));
            }
            55..62 => {
                let requests = [(); 3].map(|()| self.request());
                let mut chain = self.pairs[index][end].chain();
                requests.into_iter().for_each(|it| self.ledger.settle(chain.post_send(it)));
                if self.random.u8(..4) == 0 {
                    forget(chain);
                }
            }
            _ => {
                let most = self.random.usize(1..8);
                self.poll(most);
                std::thread::yield_now();
            }
        }
    }

    /// Destroys the QPs, and then uses up the SRQ's receives through a new pair.
    fn finish(&mut self) {
        for qp in std::mem::take(&mut self.pairs).into_iter().flatten() {
            self.ledger.take_back(qp.destroy());
        }
        assert!(self.cq.poll().unwrap().is_none(), "a completion outlived its QP");
        let (mut a, b) = join(self.pd.qp(), self.pd.qp().srq(&self.srq));
        while !self.ledger.posted.is_empty() {
            a.post_send(Request::send(())).unwrap();
            let received = b.recv_cq().wait(PATIENCE).expect("the SRQ holds the missing buffers");
            self.ledger.take_back(received.into_buffers());
        }
        assert_eq!(self.ledger.lend(usize::MAX).count(), BUFFERS);
    }
}

#[test]
fn every_buffer_comes_back_once_and_for_good() {
    each_net(|net| {
        let mut statuses = Vec::new();
        for seed in 0..SEEDS {
            println!("seed {seed}");
            let mut game = Game::new(&net.near, seed);
            (0..STEPS).for_each(|_| game.step());
            game.finish();
            statuses.append(&mut game.statuses);
        }
        for status in [Status::Success, Status::RemoteAccess, Status::Flushed] {
            assert!(statuses.contains(&status), "no request ended with {status}");
        }
    });
}
