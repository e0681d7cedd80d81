//! The progress thread, which runs the engines when the program does not.

use super::Engines;
use super::migration::{self, Migration};
use crate::backoff::AdaptiveBackoff;
use crate::common::{EpollSource, bits};
use crate::cq::notification;
use crate::engine::PollingMode;
use crate::fabric::EngineAddress;
use crate::links::{Role, Wake};
use crate::transport::shm::{Channel, Message, Received, ShmRing};
use nix::sys::epoll::{EpollEvent, EpollTimeout};
use slab::Slab;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

/// How long to spin for more traffic before sleeping. Waking takes about this long.
pub const SPIN: Duration = Duration::from_micros(50);
/// While busy, how often to check sockets and timers.
const LOOK_AROUND: Duration = Duration::from_micros(200);
const LOOKS_PER_TURN: u32 = 32;

/// Decides whether to spin. With no core free that cannot help, since it keeps the sender waiting.
#[derive(Default)]
struct SpinPolicy {
    backoff: AdaptiveBackoff,
    /// Whether it is spinning now, having found nothing.
    idle: bool,
}

impl SpinPolicy {
    fn found_work(&mut self) {
        if std::mem::take(&mut self.idle) {
            self.backoff.note(true);
        }
    }

    /// Having found nothing for this long, whether to look again.
    fn keeps_spinning(&mut self, idle_for: Duration) -> bool {
        if !self.backoff.should_wait() {
            return false;
        }
        self.idle = idle_for < SPIN;
        if !self.idle {
            self.backoff.note(false);
        }
        self.idle
    }
}

pub struct ProgressThread {
    engines: Engines,
    stopping: Arc<AtomicBool>,
    /// Accepted connections whose handshake has not come.
    connecting: Slab<Channel>,
    /// Whether connections were left in the backlog for lack of descriptors.
    must_accept: bool,
    /// A bit for each engine that this thread is running, and for each whose peers have been told
    /// not to wake it.
    running: u32,
    suppressing: u32,
    /// Each engine's heartbeat at the last tick, and when this thread began to run it.
    beats_at_tick: Vec<u32>,
    beats_at_start: Vec<u32>,
    next_tick: Instant,
    /// Polling mode expires when this passes with no poll.
    tick_millis: u8,
    last_work: Instant,
    /// Whether an earlier turn since the last sleep found work.
    worked_before: bool,
    spinning: SpinPolicy,
    migration: Migration,
}

impl ProgressThread {
    pub fn new(engines: Engines, stopping: Arc<AtomicBool>) -> io::Result<Self> {
        EpollSource::Listener.register(engines.common.member.listener(), &engines.common)?;
        for (engine, cell) in (0..).zip(&*engines.cells) {
            EpollSource::Waker { engine }.register(&*cell.waker, &engines.common)?;
            EpollSource::Timer { engine }
                .register(&cell.engine.lock().cx.timers, &engines.common)?;
        }
        Ok(Self {
            stopping,
            connecting: Slab::new(),
            must_accept: false,
            running: 0,
            suppressing: 0,
            beats_at_tick: vec![0; engines.cells.len()],
            beats_at_start: vec![0; engines.cells.len()],
            next_tick: Instant::now(),
            tick_millis: 1,
            last_work: Instant::now(),
            worked_before: false,
            spinning: SpinPolicy::default(),
            migration: Migration::default(),
            engines,
        })
    }

    pub fn run(mut self) {
        let mut events = [EpollEvent::empty(); 32];
        while !self.stopping.load(Acquire) {
            let ticking = self.engines.cells.iter().any(|cell| cell.waker.is_polling_any());
            let timeout = match () {
                () if self.running != 0 => EpollTimeout::ZERO,
                () if ticking => EpollTimeout::from(self.tick_millis),
                () if self.must_accept => EpollTimeout::from(100_u8),
                () => EpollTimeout::NONE,
            };
            let count = match self.engines.common.epoll.wait(&mut events, timeout) {
                Ok(count) => count,
                Err(nix::Error::EINTR) => 0,
                // The program has closed our descriptors, so nothing can reach us again.
                Err(_) => return,
            };
            for event in &events[..count] {
                notification::deferring(|| self.handle(EpollSource::decode(event.data())));
            }
            if self.must_accept {
                self.accept();
            }
            let now = Instant::now();
            if now >= self.next_tick || !ticking {
                self.tick(now, ticking);
            }
            while self.running != 0 && notification::deferring(|| self.turn()) < now + LOOK_AROUND {
            }
        }
    }

    fn handle(&mut self, source: EpollSource) {
        let cell = |engine: u8| &self.engines.cells[usize::from(engine)];
        match source {
            EpollSource::Listener => self.must_accept = true,
            EpollSource::Hooks => self.engines.common.observe(|hooks| hooks.on_readable()),
            EpollSource::Caller { index } => self.read_first_message(index as usize),
            EpollSource::Timer { engine } => cell(engine).engine.lock().run_timers(Instant::now()),
            EpollSource::Outbound { engine, index } => {
                cell(engine).engine.lock().read_outbound_socket(index)
            }
            EpollSource::Inbound { engine, index } => {
                cell(engine).engine.lock().read_inbound_socket(index)
            }
            EpollSource::Waker { engine } => {
                let waker = &cell(engine).waker;
                let wake = waker.take_wakes();
                if wake.has(Wake::TAKE_OVER) {
                    self.take_over(engine.into());
                } else if wake.has(Wake::REQUEST) && !waker.is_polling(Role::Responder)
                    || wake.has(Wake::RESPONSE) && !waker.is_polling(Role::Requester)
                {
                    self.serve_wakeup(engine.into());
                }
            }
            // In polling mode the program's polls take the packets. The socket is rearmed when that
            // ends.
            EpollSource::Wire { engine } if cell(engine).waker.is_polling_any() => {}
            EpollSource::Wire { engine } => self.serve_wakeup(engine.into()),
        }
    }

    fn serve_wakeup(&mut self, engine: usize) {
        let cell = &self.engines.cells[engine];
        if cell.heartbeat.load(Relaxed) != self.beats_at_start[engine] {
            cell.engine.lock().run_ahead_of_program();
        }
        self.start(engine);
    }

    fn accept(&mut self) {
        loop {
            match self.engines.common.member.accept(|errno| self.explain_declining(errno)) {
                Ok(channel) => {
                    let source = EpollSource::Caller { index: self.connecting.vacant_key() as u32 };
                    match source.register(&channel, &self.engines.common) {
                        Ok(()) => _ = self.connecting.insert(channel),
                        Err(error) => self.decline(&channel, &error),
                    }
                }
                Err(error) => return self.must_accept = error.kind() != ErrorKind::WouldBlock,
            }
        }
    }

    /// Tells a peer why its link cannot be accepted. Its QPs try again, as after a timeout.
    fn decline(&self, channel: &Channel, error: &io::Error) {
        let errno = error.raw_os_error().unwrap_or(nix::libc::EPROTO);
        self.explain_declining(errno);
        let _ = channel.send(&Message::Declined(errno), &[]);
    }

    fn explain_declining(&self, errno: i32) {
        self.engines
            .common
            .link_failures
            .record(None, bnxt_re_backend::Refusal::LinkFailed { errno });
        self.engines.common.journal.record(("declined", errno), || {
            let error = io::Error::from_raw_os_error(errno);
            format!("A peer's link could not be taken, so its requests did not arrive: {error}")
        });
    }

    /// Reads a connection's first message: a new link or an admin request. Others get a hang-up.
    fn read_first_message(&mut self, index: usize) {
        let Some(greeting) = self.connecting.get_mut(index).map(Channel::receive) else { return };
        if matches!(greeting, Received::Nothing) {
            return;
        }
        let channel = self.connecting.remove(index);
        EpollSource::unregister(&channel, &self.engines.common);
        let Received::Message(greeting, mut descriptors) = greeting else { return };
        let Some(file) = descriptors.pop().map(File::from) else {
            // The kernel leaves out a descriptor for which there is no room.
            return self.decline(&channel, &nix::Error::EMFILE.into());
        };
        if let Message::AdminRequest = greeting {
            if self.engines.common.hooks.get().is_none() {
                _ = channel.send(&Message::Declined(nix::libc::ENOTSUP), &[]);
            }
            self.engines.common.observe(|hooks| hooks.on_admin_request(&file));
        } else if let Message::Hello { engine, member, from_engine, .. } = greeting
            && let Some(cell) = self.engines.cells.get(usize::from(engine))
        {
            let (place, common) =
                (EngineAddress { member, engine: from_engine }, &self.engines.common);
            let admitted = match ShmRing::attach(&file) {
                Ok(link) => cell.engine.lock().links.admit(link, channel, place, common),
                Err(error) => Err((channel, error)),
            };
            match admitted {
                Ok(()) => self.start(engine.into()),
                Err((channel, error)) => self.decline(&channel, &error),
            }
        }
    }

    /// The watchdog: ends polling mode for the engines that were not polled during a whole tick.
    fn tick(&mut self, now: Instant, was_ticking: bool) {
        let longest =
            self.engines.cells.iter().map(|cell| cell.oversubscription.tick_millis()).max();
        self.tick_millis = longest.unwrap_or(1);
        self.next_tick = now + Duration::from_millis(self.tick_millis.into());
        for engine in 0..self.engines.cells.len() {
            let cell = &self.engines.cells[engine];
            let beats = cell.heartbeat.load(Relaxed);
            if std::mem::replace(&mut self.beats_at_tick[engine], beats) == beats
                && was_ticking
                && cell.waker.is_polling_any()
                && !cell.oversubscription.is_yielding()
            {
                cell.oversubscription.decay();
                self.engines.expiries.fetch_add(1, Relaxed);
                self.take_over(engine);
            }
        }
    }

    fn take_over(&mut self, engine: usize) {
        let mut held = self.engines.cells[engine].engine.lock();
        let (_, was_neglected) = held.receive_packets();
        held.leave_polling_mode(if was_neglected {
            PollingMode::AFTER_NEGLECT
        } else {
            PollingMode::AFTER_EXPIRY
        });
        drop(held);
        self.start(engine);
    }

    fn start(&mut self, engine: usize) {
        self.beats_at_start[engine] = self.engines.cells[engine].heartbeat.load(Relaxed);
        self.running |= 1 << engine;
        self.last_work = Instant::now();
    }

    /// Runs each engine once, releases those that no longer need this thread, and gives the time.
    fn turn(&mut self) -> Instant {
        let mut worked = false;
        // Reading the clock costs more than a look at the rings.
        let looks = if self.spinning.backoff.is_backed_off() { 1 } else { LOOKS_PER_TURN };
        for index in bits(self.running) {
            let cell = &self.engines.cells[index];
            if cell.heartbeat.load(Relaxed) != self.beats_at_start[index] {
                // The program is polling, so it runs the engine.
                self.release(index);
            } else if let Some(mut engine) = cell.engine.try_lock()
                && (0..looks).any(|_| engine.run())
            {
                // Traffic is flowing, so peers need neither wake this thread nor fence.
                if self.worked_before && self.suppressing & 1 << index == 0 {
                    Role::BOTH.into_iter().for_each(|role| engine.suppress_wakeups(role));
                    self.suppressing |= 1 << index;
                }
                worked = true;
            }
        }
        let now = Instant::now();
        if worked {
            (self.last_work, self.worked_before) = (now, !self.spinning.backoff.is_backed_off());
            self.spinning.found_work();
        } else if self.running != 0
            && !self.spinning.keeps_spinning(now - self.last_work)
            && !self.leaves_shared_core(now)
        {
            bits(self.running).for_each(|index| self.release(index));
        }
        if self.running == 0 {
            (self.worked_before, self.spinning.idle) = (false, false);
        }
        now
    }

    /// Migrates to another core, if the peers that wake this thread keep sharing this one.
    fn leaves_shared_core(&mut self, now: Instant) -> bool {
        let Ok(core) = nix::sched::sched_getcpu() else { return false };
        let mut engines =
            self.engines.cells_in(self.running).filter_map(|cell| cell.engine.try_lock());
        let is_shared = engines.any(|engine| {
            let mut need_wakeup_flags =
                Role::BOTH.into_iter().flat_map(|role| engine.links.need_wakeup_flags(role));
            need_wakeup_flags.any(|need_wakeup| need_wakeup.was_woken_from(core))
        });
        let has_left = is_shared && self.migration.is_due(now) && migration::leave(core).is_ok();
        if has_left {
            self.spinning.backoff.retry_now();
            self.last_work = Instant::now();
            self.migration.arrive(self.last_work);
        }
        has_left
    }

    /// Stops running an engine, unless work came just as its peers were asked for wake-ups.
    fn release(&mut self, index: usize) {
        self.suppressing &= !(1 << index);
        let cell = &self.engines.cells[index];
        if Role::BOTH.into_iter().all(|role| cell.waker.is_polling(role)) {
            return self.running &= !(1 << index);
        }
        let mut engine = cell.engine.lock();
        if !engine.request_wakeups() {
            engine.cx.counters.wakeups += 1;
            self.running &= !(1 << index);
        }
    }
}
