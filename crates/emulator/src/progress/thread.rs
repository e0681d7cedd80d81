//! The progress thread, which runs the engines when the program does not.

use super::Engines;
use crate::common::{EpollSource, bits};
use crate::cq::notification;
use crate::links::{Role, Wake};
use bnxt_re_os::sync::spin::spin;
use bnxt_re_os::sync::tuning::{FIRST_POLLS, MAX_SPIN, PROBE_PERIOD, STREAK, TICK};
use nix::sys::epoll::{EpollEvent, EpollTimeout};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

pub struct ProgressThread {
    engines: Engines,
    stopping: Arc<AtomicBool>,
    /// Whether connections were left in the backlog for lack of descriptors.
    must_accept: bool,
    /// A bit for each engine that this thread is running, and for each whose peers have been told
    /// not to wake it.
    running: u32,
    suppressing: u32,
    /// Each engine's heartbeat at the last tick, and when this thread began to run it.
    beats_at_tick: Vec<u32>,
    beats_at_start: Vec<u32>,
    /// The turns that have found work since this thread last slept.
    useful_turns: u8,
}

impl ProgressThread {
    pub fn new(engines: Engines, stopping: Arc<AtomicBool>) -> io::Result<Self> {
        EpollSource::Listener.register(engines.common.member.listener(), &engines.common)?;
        EpollSource::Watchdog.register(&engines.common.watchdog, &engines.common)?;
        for (engine, cell) in (0..).zip(&*engines.cells) {
            EpollSource::Waker { engine }.register(&*cell.waker, &engines.common)?;
            EpollSource::Timer { engine }
                .register(&cell.engine.lock().cx.timers, &engines.common)?;
        }
        Ok(Self {
            stopping,
            must_accept: false,
            running: 0,
            suppressing: 0,
            beats_at_tick: vec![0; engines.cells.len()],
            beats_at_start: vec![0; engines.cells.len()],
            useful_turns: 0,
            engines,
        })
    }

    pub fn run(mut self) {
        let mut events = [EpollEvent::empty(); 32];
        while !self.stopping.load(Acquire) {
            let timeout = match () {
                () if self.running != 0 => EpollTimeout::ZERO,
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
                self.must_accept = self.engines.accept();
            }
            // However busy the engines are, sockets and timers get their turn.
            let start = Instant::now();
            while self.running != 0 && start.elapsed() < 2 * MAX_SPIN {
                if spin(None, |_| notification::deferring(|| self.turn())).is_none() {
                    notification::deferring(|| bits(self.running).for_each(|it| self.release(it)));
                }
            }
            if self.running == 0 {
                self.useful_turns = 0;
            }
        }
    }

    fn handle(&mut self, source: EpollSource) {
        let cell = |engine: u8| &self.engines.cells[usize::from(engine)];
        match source {
            EpollSource::Listener => self.must_accept = true,
            EpollSource::Watchdog => self.tick(),
            EpollSource::Hooks => self.engines.common.observe(|hooks| hooks.on_readable()),
            EpollSource::Connection { index } => self.engines.read_messages(index as usize),
            EpollSource::Timer { engine } => cell(engine).engine.lock().run_timers(Instant::now()),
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

    /// The watchdog: ends polling mode for the engines that were not polled during a whole tick.
    /// It also takes the engines that have been handed over.
    fn tick(&mut self) {
        let is_whole_tick = self.engines.common.watchdog.acknowledge();
        for engine in 0..self.engines.cells.len() {
            let cell = &self.engines.cells[engine];
            let beats = cell.heartbeat.load(Relaxed);
            let has_expired = is_whole_tick
                && std::mem::replace(&mut self.beats_at_tick[engine], beats) == beats
                && cell.waker.is_polling_any();
            if has_expired {
                cell.has_waiter.store(false, Relaxed);
            }
            if cell.is_handed_over.swap(false, Acquire) || has_expired {
                self.take_over(engine);
            }
        }
        if self.engines.is_any_polling() {
            let ticks = self.engines.cells.iter().map(|cell| cell.oversubscription.tick());
            self.engines.common.watchdog.start(ticks.max().unwrap_or(TICK));
        }
    }

    fn take_over(&mut self, engine: usize) {
        let mut held = self.engines.cells[engine].engine.lock();
        let (_, was_neglected) = held.receive_packets();
        // A peer on another host cannot end polling mode, so its packet has waited for a whole tick.
        held.leave_polling_mode(if was_neglected { PROBE_PERIOD } else { FIRST_POLLS });
        drop(held);
        self.suppressing &= !(1 << engine);
        self.start(engine);
    }

    fn start(&mut self, engine: usize) {
        self.beats_at_start[engine] = self.engines.cells[engine].heartbeat.load(Relaxed);
        self.running |= 1 << engine;
    }

    /// Runs each engine once, and releases those that no longer need this thread. `None` means that
    /// there was no work, and that some may come.
    fn turn(&mut self) -> Option<()> {
        let mut worked = false;
        for index in bits(self.running) {
            let cell = &self.engines.cells[index];
            if cell.heartbeat.load(Relaxed) != self.beats_at_start[index] {
                // The program is polling, so it runs the engine.
                self.release(index);
            } else if let Some(mut engine) = cell.engine.try_lock()
                && engine.run()
            {
                // Traffic is flowing, so peers need neither wake this thread nor fence.
                if self.useful_turns >= STREAK && self.suppressing & 1 << index == 0 {
                    Role::BOTH.into_iter().for_each(|role| engine.suppress_wakeups(role));
                    self.suppressing |= 1 << index;
                }
                worked = true;
            }
        }
        self.useful_turns = self.useful_turns.saturating_add(worked.into());
        (worked || self.running == 0).then_some(())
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
