//! Running one case, in short slices of each measurement.
//!
//! The distance between a virtual machine's cores changes over time, so figures are comparable only
//! if their slices are interleaved.

use super::cache_line::CacheLines;
use super::case::Case;
use super::cores::{self, Pinned};
use super::payload::SLOTS;
use super::queues::{Mode, Queues};
use super::report::Report;
use crate::pair::{Partner, Role};
use anyhow::{Context, Result};
use bnxt_re::Device;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::{Duration, Instant};

/// Round trips for each reading of the clock, which would otherwise be part of the figure.
const GROUP: u64 = 32;
/// Above this size, one round trip is long enough to time.
const GROUPED_SIZE: usize = 4096;
/// The fraction of the time that is spent on warm-up and on sizing the slices, and is not counted.
const WARM_UP: f64 = 0.1;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Phase {
    CacheLine,
    Rdma(Mode),
}

/// Where one process runs.
#[derive(Serialize, Deserialize)]
struct Place {
    /// A real NIC, or else the emulator.
    nic: Option<String>,
    cpu: Option<usize>,
}

/// One process's side of a case.
struct Side<'a> {
    partner: &'a mut Partner,
    queues: Queues,
    lines: CacheLines,
    _pinned: Option<Pinned>,
}

impl<'a> Side<'a> {
    fn open(case: Case, partner: &'a mut Partner, Place { nic, cpu }: Place) -> Result<Self> {
        let device = match nic {
            Some(name) => Device::builder().nic(&name).open(),
            None => Device::open_on(&partner.fabric),
        };
        let queues = Queues::connect(case, &device?, partner)?;
        let lines = CacheLines::open(partner.fabric.path())?;
        // This comes last, so that the progress thread may use any core.
        let _pinned = cpu.map(Pinned::to).transpose().context("cannot pin to a core")?;
        Ok(Self { partner, queues, lines, _pinned })
    }

    /// Runs a slice, and gives the time that each group in it took. The target of a one-sided
    /// stream has nothing to do, and sleeps on its socket.
    fn run(&mut self, phase: Phase, batch: Range<u64>, group: u64) -> Result<Vec<Duration>> {
        match phase {
            Phase::CacheLine => self.lines.next_pair(),
            Phase::Rdma(mode) => self.queues.prepare(mode, batch.clone()),
        }
        let starts = batch.step_by(group as usize);
        let mut readings = Vec::with_capacity(starts.size_hint().0 + 1);
        self.partner.exchange(&())?;
        readings.push(Instant::now());
        for numbers in starts.map(|start| start..start + group) {
            match phase {
                Phase::CacheLine => self.lines.ping_pong(self.partner.is_first, numbers),
                _ => self.queues.exchange(numbers)?,
            }
            readings.push(Instant::now());
        }
        self.queues.drain()?;
        self.partner.exchange(&())?;
        if !matches!(phase, Phase::CacheLine) {
            self.queues.verify()?;
        }
        Ok(readings.array_windows().map(|[start, end]| *end - *start).collect())
    }
}

/// The slices of one phase.
struct Series {
    phase: Phase,
    /// How long a slice should take.
    target_time: Duration,
    /// Messages in each timed group, or none to time a slice as a whole.
    group: Option<u64>,
    max_messages: u64,
    next: Range<u64>,
    /// Each group's messages and time.
    samples: Vec<(u64, Duration)>,
}

impl Series {
    fn new(phase: Phase, millis: u64, group: Option<u64>, has_slots: bool) -> Self {
        let (target_time, next) = (Duration::from_millis(millis), 1..1 + group.unwrap_or(1));
        let max_messages = if has_slots { SLOTS as u64 } else { u64::MAX };
        Self { phase, target_time, group, max_messages, next, samples: Vec::new() }
    }

    fn slice(&mut self, side: &mut Side<'_>) -> Result<()> {
        let count = self.next.end - self.next.start;
        side.partner.send(&Some((self.phase, &self.next)))?;
        let group = self.group.unwrap_or(count);
        let times = side.run(self.phase, self.next.clone(), group)?;
        let scale = self.target_time.div_duration_f64(times.iter().sum()).min(16.0);
        let count = ((count as f64 * scale) as u64).clamp(1, self.max_messages);
        self.next = self.next.end..self.next.end + count.next_multiple_of(self.group.unwrap_or(1));
        self.samples.extend(times.into_iter().map(|time| (group, time)));
        Ok(())
    }

    fn median_ns(mut self) -> f64 {
        let middle = self.samples.len() / 2;
        let (_, (count, time), _) = self.samples.select_nth_unstable_by_key(middle, |s| s.1);
        time.as_nanos() as f64 / *count as f64
    }

    fn per_second(&self) -> f64 {
        let count: u64 = self.samples.iter().map(|sample| sample.0).sum();
        count as f64 / self.samples.iter().map(|sample| sample.1).sum::<Duration>().as_secs_f64()
    }
}

/// Measures a case for about `time`, as the initiator. That takes the first of `nics`, and the
/// target the last.
pub fn measure(case: Case, nics: &[String], time: Duration) -> Result<Report> {
    let mut partner = Partner::start(Role::Bench)?;
    let cpus = cores::choose_two();
    partner
        .send(&(case, Place { nic: nics.last().cloned(), cpu: cpus.map(|[_, theirs]| theirs) }))?;
    let place = Place { nic: nics.first().cloned(), cpu: cpus.map(|[ours, _]| ours) };
    let mut side = Side::open(case, &mut partner, place)?;
    let group = if case.size <= GROUPED_SIZE { GROUP } else { 1 };
    let mut all = [
        Series::new(Phase::CacheLine, 2, Some(GROUP), false),
        Series::new(Phase::Rdma(Mode::Latency), 5, Some(group), case.has_slots(Mode::Latency)),
        Series::new(Phase::Rdma(Mode::Rate), 12, None, case.has_slots(Mode::Rate)),
    ];
    for share in [WARM_UP, 1.0 - WARM_UP] {
        all.iter_mut().for_each(|series| series.samples.clear());
        let start = Instant::now();
        while all[0].samples.is_empty() || start.elapsed() < time.mul_f64(share) {
            all.iter_mut().try_for_each(|series| series.slice(&mut side))?;
        }
    }
    drop(side);
    partner.send(&None::<()>)?;
    partner.finish()?;

    let [cache_line, latency, rate] = all;
    let trips = if case.operation.is_ping_pong() { 2.0 } else { 1.0 };
    Ok(Report {
        case,
        nics: nics.into(),
        latency_ns: latency.median_ns() / trips,
        messages_per_second: rate.per_second(),
        bytes_per_second: rate.per_second() * case.size as f64,
        cache_line_ns: cache_line.median_ns() / 2.0,
    })
}

/// Runs the target's side of a case.
pub fn serve(partner: &mut Partner) -> Result<()> {
    let (case, place) = partner.receive()?;
    let mut side = Side::open(case, partner, place)?;
    while let Some((phase, batch)) = side.partner.receive::<Option<(Phase, Range<u64>)>>()? {
        side.run(phase, batch.clone(), batch.end - batch.start)?;
    }
    Ok(())
}
