//! The thread that runs the NIC when the program does not.

use crate::adaptive_backoff::AdaptiveBackoff;
use crate::common::bits;
use crate::fabric::Place;
use crate::moving::{self, Moving};
use crate::polling_mode::{PollingMode, Role, Wake};
use crate::source::Source;
use crate::transport::shm::{Channel, Message, Received, ShmRing};
use crate::{Nic, NicConfig, deferred_notification, threads};
use bnxt_re_backend::{Call, OsContext, Result};
use bnxt_re_os::{Thread, check_room};
use nix::sys::epoll::{EpollEvent, EpollTimeout};
use slab::Slab;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// How long to spin for more traffic before sleeping. Waking takes about this long.
pub const SPIN: Duration = Duration::from_micros(50);
/// While busy, how often to look at sockets and timers.
const LOOK_AROUND: Duration = Duration::from_micros(200);
const LOOKS_PER_TURN: u32 = 32;

/// A NIC with its background thread, which stops when this is dropped.
pub struct RunningNic {
    nic: Arc<Nic>,
    stopping: Arc<AtomicBool>,
    thread: Option<Thread>,
}

impl RunningNic {
    /// Joins a fabric and starts to answer on it.
    pub fn start(config: NicConfig) -> Result<Self> {
        check_room(|| 0).in_order_to("open a device")?;
        let nic = Arc::new(Nic::new(config)?);
        // An address is held from now on, so that its being in use fails the open and no later call.
        nic.cells[0].engine.lock().listen()?;
        nic.keep_counters()?;
        nic.inject(&nic.common.diagnostics.faults)?;
        nic.admit(Call::OpenDevice)?;
        let stopping = Arc::new(AtomicBool::new(false));
        let progress_thread = ProgressThread::new(nic.clone(), stopping.clone())
            .in_order_to("watch the device's descriptors")?;
        let is_virtual = nic.common.host.as_ref().is_some_and(|host| host.virtual_time().is_some());
        let thread = (!is_virtual)
            .then(|| threads::spawn(c"bnxt-re", || progress_thread.run()))
            .transpose()?;
        Ok(Self { nic, stopping, thread })
    }
}

impl std::ops::Deref for RunningNic {
    type Target = Arc<Nic>;

    #[inline]
    fn deref(&self) -> &Arc<Nic> {
        &self.nic
    }
}

impl Drop for RunningNic {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.nic.fork_generation.is_inherited() {
            // The thread does not exist here. Its reference keeps the NIC from being dropped.
            return;
        }
        self.stopping.store(true, Release);
        self.nic.cells[0].watch.wake(Wake::LEASED);
        thread.join();
        // Another thread may keep the NIC a little longer, but nothing more is to land.
        for cell in &self.nic.cells {
            cell.engine.lock().links.inbound.iter_mut().for_each(|(_, link)| link.revoke(|_| true));
        }
        self.nic.close_channels();
        self.nic.report_closed();
    }
}

/// Decides whether to spin. With no core free that cannot pay: the thread that would send more
/// is the one kept waiting.
#[derive(Default)]
struct Spinning {
    adaptive_backoff: AdaptiveBackoff,
    /// Whether it is spinning now, having found nothing.
    idle: bool,
}

impl Spinning {
    fn found_work(&mut self) {
        if std::mem::take(&mut self.idle) {
            self.adaptive_backoff.note(true);
        }
    }

    /// Having found nothing for this long, whether to look again.
    fn goes_on(&mut self, idle_for: Duration) -> bool {
        if !self.adaptive_backoff.tries() {
            return false;
        }
        self.idle = idle_for < SPIN;
        if !self.idle {
            self.adaptive_backoff.note(false);
        }
        self.idle
    }
}

struct ProgressThread {
    nic: Arc<Nic>,
    stopping: Arc<AtomicBool>,
    /// Connections whose greeting has not come.
    callers: Slab<Channel>,
    /// Whether callers were left waiting for want of a descriptor.
    must_accept: bool,
    /// A bit for each engine that this thread is running, and for each whose peers know it.
    running: u32,
    attending: u32,
    /// Each engine's heartbeat at the last tick, and when this thread began to run it.
    beats_at_tick: Vec<u32>,
    beats_at_start: Vec<u32>,
    next_tick: Instant,
    /// A lease ends when this passes with no poll.
    tick_millis: u8,
    last_work: Instant,
    /// Whether an earlier turn since the last sleep found work.
    worked_before: bool,
    spinning: Spinning,
    moving: Moving,
}

impl ProgressThread {
    fn new(nic: Arc<Nic>, stopping: Arc<AtomicBool>) -> io::Result<Self> {
        Source::Listener.register(nic.common.member.listener(), &nic.common)?;
        for (engine, cell) in (0..).zip(&nic.cells) {
            Source::Waker { engine }.register(&*cell.watch, &nic.common)?;
            Source::Timer { engine }.register(&cell.engine.lock().cx.timers, &nic.common)?;
        }
        Ok(Self {
            stopping,
            callers: Slab::new(),
            must_accept: false,
            running: 0,
            attending: 0,
            beats_at_tick: vec![0; nic.cells.len()],
            beats_at_start: vec![0; nic.cells.len()],
            next_tick: Instant::now(),
            tick_millis: 1,
            last_work: Instant::now(),
            worked_before: false,
            spinning: Spinning::default(),
            moving: Moving::default(),
            nic,
        })
    }

    fn run(mut self) {
        let mut events = [EpollEvent::empty(); 32];
        while !self.stopping.load(Acquire) {
            let ticking = self.nic.cells.iter().any(|cell| cell.watch.holds_any());
            let timeout = match () {
                () if self.running != 0 => EpollTimeout::ZERO,
                () if ticking => EpollTimeout::from(self.tick_millis),
                () if self.must_accept => EpollTimeout::from(100_u8),
                () => EpollTimeout::NONE,
            };
            let count = match self.nic.common.epoll.wait(&mut events, timeout) {
                Ok(count) => count,
                Err(nix::Error::EINTR) => 0,
                // The program has closed our descriptors, so nothing can reach us again.
                Err(_) => return,
            };
            for event in &events[..count] {
                deferred_notification::ring_after(|| self.handle(Source::decode(event.data())));
            }
            if self.must_accept {
                self.accept();
            }
            let now = Instant::now();
            if now >= self.next_tick || !ticking {
                self.tick(now, ticking);
            }
            while self.running != 0
                && deferred_notification::ring_after(|| self.turn()) < now + LOOK_AROUND
            {
            }
        }
    }

    fn handle(&mut self, source: Source) {
        let cell = |engine: u8| &self.nic.cells[usize::from(engine)];
        match source {
            Source::Listener => self.must_accept = true,
            Source::Faults => self.nic.run_fault_timers(),
            Source::Caller { index } => self.greet(index as usize),
            Source::Timer { engine } => cell(engine).engine.lock().run_timers(Instant::now()),
            Source::Outbound { engine, index } => cell(engine).engine.lock().hear_responder(index),
            Source::Inbound { engine, index } => cell(engine).engine.lock().hear_requester(index),
            Source::Waker { engine } => {
                let watch = &cell(engine).watch;
                let wake = watch.take_wakes();
                if wake.has(Wake::TAKE_OVER) {
                    self.take_over(engine.into());
                } else if wake.has(Wake::REQUEST) && !watch.holds(Role::Responder)
                    || wake.has(Wake::ANSWER) && !watch.holds(Role::Requester)
                {
                    self.step_in(engine.into());
                }
            }
            // With a lease, the program's polls take the packets, and its end asks for them again.
            Source::Wire { engine } if cell(engine).watch.holds_any() => {}
            Source::Wire { engine } => self.step_in(engine.into()),
        }
    }

    fn step_in(&mut self, engine: usize) {
        let cell = &self.nic.cells[engine];
        if cell.heartbeat.load(Relaxed) != self.beats_at_start[engine] {
            cell.engine.lock().run_ahead_of_program();
        }
        self.start(engine);
    }

    fn accept(&mut self) {
        loop {
            match self.nic.common.member.accept(|errno| self.explain_declining(errno)) {
                Ok(channel) => {
                    let source = Source::Caller { index: self.callers.vacant_key() as u32 };
                    match source.register(&channel, &self.nic.common) {
                        Ok(()) => _ = self.callers.insert(channel),
                        Err(error) => self.decline(&channel, &error),
                    }
                }
                Err(error) => return self.must_accept = error.kind() != ErrorKind::WouldBlock,
            }
        }
    }

    /// Tells a caller why its lane cannot be taken. Its QPs try again, as after any silence.
    fn decline(&self, channel: &Channel, error: &io::Error) {
        let errno = error.raw_os_error().unwrap_or(nix::libc::EPROTO);
        self.explain_declining(errno);
        let _ = channel.send(&Message::Declined(errno), &[]);
    }

    fn explain_declining(&self, errno: i32) {
        self.nic.common.link_failures.record(None, bnxt_re_backend::Refusal::LinkFailed { errno });
        self.nic.common.journal.record(("declined", errno), || {
            let error = io::Error::from_raw_os_error(errno);
            format!("A peer's link could not be taken, so its requests did not arrive: {error}")
        });
    }

    /// Takes a caller's lane. Hanging up on any other greeting tells it all it needs to know.
    fn greet(&mut self, index: usize) {
        let Some(greeting) = self.callers.get_mut(index).map(Channel::receive) else { return };
        if matches!(greeting, Received::Nothing) {
            return;
        }
        let channel = self.callers.remove(index);
        Source::unregister(&channel, &self.nic.common);
        let Received::Message(greeting, mut descriptors) = greeting else { return };
        let Some(file) = descriptors.pop().map(File::from) else {
            // The kernel leaves out a descriptor for which there is no room.
            return self.decline(&channel, &nix::Error::EMFILE.into());
        };
        if let Message::Inquiry = greeting {
            self.nic.answer(&file);
        } else if let Message::Hello { engine, member, from_engine, .. } = greeting
            && let Some(cell) = self.nic.cells.get(usize::from(engine))
        {
            let (place, common) = (Place { member, engine: from_engine }, &self.nic.common);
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

    /// Ends the leases of engines that were not polled during a whole tick.
    fn tick(&mut self, now: Instant, was_ticking: bool) {
        let longest = self.nic.cells.iter().map(|cell| cell.oversubscription.tick_millis()).max();
        self.tick_millis = longest.unwrap_or(1);
        self.next_tick = now + Duration::from_millis(self.tick_millis.into());
        for engine in 0..self.nic.cells.len() {
            let cell = &self.nic.cells[engine];
            let beats = cell.heartbeat.load(Relaxed);
            if std::mem::replace(&mut self.beats_at_tick[engine], beats) == beats
                && was_ticking
                && cell.watch.holds_any()
                && !cell.oversubscription.excuses_a_tick()
            {
                cell.oversubscription.fade();
                self.nic.expiries.fetch_add(1, Relaxed);
                self.take_over(engine);
            }
        }
    }

    fn take_over(&mut self, engine: usize) {
        let mut held = self.nic.cells[engine].engine.lock();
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
        self.beats_at_start[engine] = self.nic.cells[engine].heartbeat.load(Relaxed);
        self.running |= 1 << engine;
        self.last_work = Instant::now();
    }

    /// Runs each engine once, lets go of those that can do without, and gives the time.
    fn turn(&mut self) -> Instant {
        let mut worked = false;
        // Reading the clock costs more than a look.
        let looks = if self.spinning.adaptive_backoff.is_barred() { 1 } else { LOOKS_PER_TURN };
        for index in bits(self.running) {
            let cell = &self.nic.cells[index];
            if cell.heartbeat.load(Relaxed) != self.beats_at_start[index] {
                // The program is polling, so it is best left alone.
                self.let_go(index);
            } else if let Some(mut engine) = cell.engine.try_lock()
                && (0..looks).any(|_| engine.run())
            {
                // Traffic is flowing, so peers can be spared their fences.
                if self.worked_before && self.attending & 1 << index == 0 {
                    Role::BOTH.into_iter().for_each(|role| engine.attend(role));
                    self.attending |= 1 << index;
                }
                worked = true;
            }
        }
        let now = Instant::now();
        if worked {
            (self.last_work, self.worked_before) =
                (now, !self.spinning.adaptive_backoff.is_barred());
            self.spinning.found_work();
        } else if self.running != 0
            && !self.spinning.goes_on(now - self.last_work)
            && !self.leaves_shared_core(now)
        {
            bits(self.running).for_each(|index| self.let_go(index));
        }
        if self.running == 0 {
            (self.worked_before, self.spinning.idle) = (false, false);
        }
        now
    }

    /// If its wakers keep having to share this core, goes to spin on another.
    fn leaves_shared_core(&mut self, now: Instant) -> bool {
        let Ok(core) = nix::sched::sched_getcpu() else { return false };
        let mut engines = self.nic.cells_in(self.running).filter_map(|cell| cell.engine.try_lock());
        let is_shared = engines.any(|engine| {
            let mut need_wakeup_flags =
                Role::BOTH.into_iter().flat_map(|role| engine.links.need_wakeup_flags(role));
            need_wakeup_flags.any(|need_wakeup| need_wakeup.was_woken_from(core))
        });
        let has_left = is_shared && self.moving.is_due(now) && moving::leave(core).is_ok();
        if has_left {
            self.spinning.adaptive_backoff.unbar();
            self.last_work = Instant::now();
            self.moving.arrive(self.last_work);
        }
        has_left
    }

    /// Stops running an engine, unless work came just as its peers were told.
    fn let_go(&mut self, index: usize) {
        self.attending &= !(1 << index);
        let cell = &self.nic.cells[index];
        if Role::BOTH.into_iter().all(|role| cell.watch.holds(role)) {
            return self.running &= !(1 << index);
        }
        let mut engine = cell.engine.lock();
        if !engine.park() {
            engine.cx.counters.wakeups += 1;
            self.running &= !(1 << index);
        }
    }
}
