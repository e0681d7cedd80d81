//! The requester's end of a session.

use crate::board::Tally;
use crate::script::{Batch, Mix, REGION_BYTES, Step, noise};
use crate::session::*;
use crate::stall::stall_soon;
use crate::support::*;
use crate::worker::Thread;
use bnxt_re::*;

struct Requester<'a> {
    thread: &'a mut Thread,
    socket: ControlSocket,
    qp: QueuePair,
    region: RemoteAddress,
    /// Where datagrams go.
    destination: Option<(AddressHandle, QpNum)>,
    memory: Memory,
    /// Whether it pauses before each request, so that the responder's device falls asleep.
    pauses: bool,
}

/// Connects to a slot's worker, and runs a session with it unless that worker dies.
pub fn call(thread: &mut Thread, slot: usize) -> Result<(), Gone> {
    let socket =
        ControlSocket::open(|| std::os::unix::net::UnixStream::connect(thread.board.socket(slot)))?;
    let (pd, rng) = (thread.pool.pd.clone(), &mut thread.rng);
    let kinds = [Kind::OwnReceives, Kind::OwnReceives, Kind::SharedReceives, Kind::Datagrams];
    let (kind, memory) = (rng.choice(kinds).unwrap(), rng.choice(Memory::ALL).unwrap());
    let mut qp = if kind == Kind::Datagrams { pd.qp().ud(QKEY) } else { pd.qp().rc() }.unwrap();
    socket.tell(Greeting { kind, memory, from: qp.endpoint() })?;
    let (responder, region): (Endpoint, _) = socket.hear()?;
    let destination = (kind == Kind::Datagrams)
        .then(|| (pd.address_handle(Path::to(responder.gid)).unwrap(), responder.qp));
    if destination.is_none() {
        qp.connect_with(responder, impatient()).unwrap();
    }
    let pauses = destination.is_none() && memory == Memory::Ordinary && thread.rng.u8(..3) == 0;
    let mut requester = Requester { thread, socket, qp, region, destination, memory, pauses };
    let outcome = requester.run();
    requester.thread.pool.give(requester.qp.destroy());
    outcome
}

impl Requester<'_> {
    fn run(&mut self) -> Result<(), Gone> {
        for number in 0..self.thread.rng.usize(1..if self.pauses { 6 } else { 12 }) {
            self.thread.step(&mut self.qp);
            let (seed, before) = (self.thread.rng.u64(..), counters(&self.qp));
            let mix = match self.destination {
                Some(_) => Mix::Datagrams,
                None if self.pauses && number == 0 => Mix::SlowWrites,
                None => Mix::Anything,
            };
            self.socket.tell(Order::Batch { seed, mix })?;
            let batch = Batch::new(seed, mix);
            self.socket.hear::<()>()?;
            self.play(&batch)?;
            let after = counters(&self.qp);
            self.thread.board.count(Tally::Requests, batch.steps.len() as u64);
            self.count_direct(before);
            let may_have_lost =
                self.destination.is_some() && after.datagrams_dropped != before.datagrams_dropped;
            self.socket.tell(may_have_lost)?;
            if may_have_lost {
                return Ok(());
            }
        }
        if self.destination.is_none() {
            let before = counters(&self.qp);
            self.flood()?;
            self.count_direct(before);
        }
        // The datagrams have been sent, and the responder may receive them after this end has gone.
        Ok(())
    }

    /// The device's counter reflects this session only if no other thread makes requests.
    fn count_direct(&self, before: Counters) {
        let now = counters(&self.qp);
        let (tally, direct) = match self.memory {
            Memory::Shared => (Tally::DirectToShared, now.direct - before.direct),
            Memory::Ordinary => (Tally::CrossMemoryWrites, now.inlet_writes - before.inlet_writes),
        };
        self.thread.board.count(tally, if self.thread.is_sole_requester { direct } else { 0 });
    }

    fn play(&mut self, batch: &Batch) -> Result<(), Gone> {
        // A depth of one leaves the ring empty, which the fast paths need.
        let (wait_mode, depth) = (self.thread.wait_mode(), [1, 3, 99][self.thread.rng.usize(..3)]);
        let mut awaited = std::collections::VecDeque::new();
        for (index, step) in (0..).zip(&batch.steps) {
            let is_last = index as usize + 1 == batch.steps.len();
            let may_be_silent = !is_last && matches!(step, Step::Send { .. } | Step::Write { .. });
            let is_signalled = !may_be_silent || self.thread.rng.u8(..4) != 0;
            if self.pauses {
                std::thread::sleep(std::time::Duration::from_micros(60));
            }
            self.post(index, step, is_signalled);
            awaited.extend(is_signalled.then_some((index, step)));
            while awaited.len() >= if is_last { 1 } else { depth } {
                let (index, step) = awaited.pop_front().unwrap();
                let completion = self.complete(wait_mode)?.ok().unwrap();
                assert_eq!(completion.id(), u64::from(index));
                let (fetched, buffers) = (completion.fetched(), completion.into_buffers());
                match step {
                    Step::Read { finds, .. } => {
                        same_bytes(&buffers.slices().collect::<Vec<_>>().concat(), finds);
                    }
                    Step::Add { finds, .. } | Step::Swap { finds, .. } => {
                        assert_eq!(fetched, Some(*finds));
                    }
                    _ => {}
                }
                self.thread.pool.give(buffers);
            }
        }
        assert!(self.qp.send_cq().poll().unwrap().is_none(), "a completion for no request");
        Ok(())
    }

    /// The next completion. A request may time out only if its responder has died.
    fn complete(&mut self, wait_mode: WaitMode) -> Result<Completion, Gone> {
        let mut completion = wait_mode.wait(self.qp.send_cq(), None, &self.thread.board).unwrap();
        self.thread.pool.give(completion.take_unsignalled());
        if completion.status() != Status::RetriesExceeded {
            return Ok(completion);
        }
        assert!(is_ready(&mut [self.socket.hang_up()], PATIENCE / 2), "{completion:?}");
        self.thread.board.count(Tally::DeathsNoticed, 1);
        self.thread.pool.give(completion.into_buffers());
        Err(Gone)
    }

    /// `len` bytes in one buffer, or now and then in two.
    fn list(&mut self, len: usize, bytes: Option<&[u8]>) -> Buffers {
        let Thread { rng, pool, .. } = &mut *self.thread;
        let cut = if rng.u8(..4) == 0 { rng.usize(..=len) } else { len };
        let buffer = |range: std::ops::Range<usize>| {
            let mut buffer = pool.take(range.len());
            bytes.inspect(|bytes| buffer.copy_from_slice(&bytes[range]));
            buffer
        };
        [0..cut, cut..len].into_iter().filter(|range| !range.is_empty()).map(buffer).collect()
    }

    fn post(&mut self, index: u32, step: &Step, is_signalled: bool) {
        let region = self.region;
        let request = match *step {
            Step::Send { bytes } | Step::Write { bytes, .. } => {
                if bytes.len() <= 96 && self.thread.rng.bool() {
                    return self.submit(carrying(bytes, index, step, region), index, is_signalled);
                }
                carrying(self.list(bytes.len(), Some(bytes)), index, step, region)
            }
            Step::Read { at, ref finds } => {
                Request::read(self.list(finds.len(), None), region.at(at))
            }
            Step::Add { at, addend, .. } => {
                Request::fetch_add(self.thread.pool.take(8).into(), region.at(at), addend)
            }
            Step::Swap { at, expected, new, .. } => {
                Request::compare_swap(self.thread.pool.take(8).into(), region.at(at), expected, new)
            }
        };
        self.submit(request, index, is_signalled);
    }

    fn submit<D: Source>(&mut self, mut request: Request<D>, index: u32, is_signalled: bool) {
        if let Some((destination, qp)) = &self.destination {
            request = request.to(destination, *qp, QKEY);
        }
        if !is_signalled {
            request = request.unsignalled();
        }
        self.qp.post_send(request.id(index.into())).map_err(|refused| refused.error).unwrap();
    }

    /// Counts in the region's last word until a request fails, and reports how far it got.
    fn flood(&mut self) -> Result<(), Gone> {
        let (wait_mode, rng) = (self.thread.wait_mode(), &mut self.thread.rng);
        let (len, adds) = ([8, 8, 64, 5000, crate::script::LONGEST][rng.usize(..5)], rng.bool());
        let (mut buffer, at) = (self.thread.pool.take(len), self.region.at(REGION_BYTES - len));
        buffer.copy_from_slice(noise(rng, len));
        self.socket.tell(Order::Flood)?;
        let ending: Ending = self.socket.hear()?;
        let _stall = self.thread.rng.bool().then(|| stall_soon(&mut self.thread.rng));
        for done in 0_u64.. {
            buffer[len - 8..].copy_from_slice(&(done + 1).to_ne_bytes());
            let request = match adds && len == 8 {
                true => Request::fetch_add(buffer, at, 1),
                false => Request::write(buffer, at),
            };
            self.qp.post_send(request).unwrap();
            let (completion, last_status) = match ending {
                Ending::Deregister => (self.complete(wait_mode)?, Status::RemoteAccess),
                Ending::MoveQpToError => {
                    let completion = wait_mode.wait(self.qp.send_cq(), None, &self.thread.board);
                    (completion.unwrap(), Status::RetriesExceeded)
                }
            };
            if completion.status() == last_status {
                self.thread.pool.give(completion.into_buffers());
                return self.socket.tell(done);
            }
            assert!(completion.fetched().is_none_or(|found| found == done), "after {done}");
            buffer = completion.ok().unwrap().into_buffer().unwrap();
        }
        unreachable!()
    }
}

fn carrying<D>(data: D, index: u32, step: &Step, region: RemoteAddress) -> Request<D> {
    match *step {
        Step::Write { at, notifies: false, .. } => Request::write(data, region.at(at)),
        Step::Write { at, .. } => Request::write_with_immediate(data, region.at(at), index),
        _ => Request::send_with_immediate(data, index),
    }
}
