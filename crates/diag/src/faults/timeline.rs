//! When the conditions of one device begin and end.

use super::rule::{Condition, Effect, Rule};
use bnxt_re_backend::{Identity, Refusal, RuleNumber};
use bnxt_re_os::Words;
use nix::time::{ClockId, clock_gettime};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The burst allowed under a bandwidth cap after an idle period, as transmission time.
const BURST: Duration = Duration::from_micros(500);

/// The monotonic clock, which unlike an `Instant` can be passed to another process.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Into::into)
}

/// The time, in nanoseconds, at which the bytes already sent under a bandwidth cap will have left.
pub enum BusyUntil {
    Private(u64),
    /// One word, which all the NIC's processes map.
    Shared(Words),
}

/// One occurrence of a condition.
pub struct Period {
    /// The id of the rule that caused it.
    pub rule: u64,
    /// The id of its file in the fabric, if it is shared.
    pub shared: Option<u64>,
    pub number: RuleNumber,
    pub condition: Condition,
    pub busy_until: BusyUntil,
    begins: Duration,
    ends: Option<Duration>,
    has_begun: bool,
}

impl Period {
    /// The period of a rule that fires at `time`, unless it has no condition for this device.
    pub fn new(
        rule: &Rule,
        (id, number): (u64, RuleNumber),
        time: Duration,
        device: Identity,
    ) -> Option<Self> {
        let Effect::Device(condition) = rule.effect else { return None };
        let (begins, ends) = rule.window(time);
        let (busy_until, shared, has_begun) = (BusyUntil::Private(0), None, false);
        let period =
            Self { rule: id, shared, number, condition, busy_until, begins, ends, has_begun };
        condition.concerns(device).then_some(period)
    }

    /// When it next begins or ends. Rules that were given together take effect in their order.
    fn next_change(&self) -> Option<(Duration, u32)> {
        Some((if self.has_begun { self.ends? } else { self.begins }, self.number.0))
    }

    /// Charges bytes to a bandwidth cap, and returns how long the sender must wait.
    fn charge(&mut self, bytes: u32) -> Option<Duration> {
        let Condition::Bandwidth(rate) = self.condition else { return None };
        let (now, transmission) = (now(), (f64::from(bytes) * 1e9 / rate).ceil() as u64);
        let earliest = now.saturating_sub(BURST).as_nanos() as u64;
        let start = match &mut self.busy_until {
            BusyUntil::Private(until) => {
                std::mem::replace(until, earliest.max(*until) + transmission).max(earliest)
            }
            BusyUntil::Shared(word) => {
                word.all()[0].fetch_max(earliest, Relaxed);
                word.all()[0].fetch_add(transmission, Relaxed)
            }
        };
        Some(Duration::from_nanos(start.saturating_add(transmission)).saturating_sub(now))
    }
}

/// What one [`Timeline::step`] has done.
pub enum Step {
    /// A period of the rule with this id has begun.
    Began(u64),
    Ended,
}

/// The periods that are in force or still to come.
#[derive(Default)]
pub struct Timeline(pub Vec<Period>);

impl Timeline {
    pub fn next_change(&self) -> Option<Duration> {
        self.0.iter().filter_map(Period::next_change).min().map(|(time, _)| time)
    }

    /// Makes the earliest change that is due. Taking them one by one lets a process that is late
    /// raise every event.
    pub fn step(&mut self, now: Duration) -> Option<Step> {
        let changes =
            self.0.iter().enumerate().filter_map(|(at, it)| Some((it.next_change()?, at)));
        let (order, at) = changes.min().filter(|((time, _), _)| *time <= now)?;
        let Period { rule, condition, has_begun, .. } = self.0[at];
        self.0[at].has_begun = true;
        if has_begun || condition == Condition::PortUp {
            self.0.remove(at);
        }
        if condition == Condition::PortUp {
            self.0.retain(|it| {
                it.condition != Condition::PortDown || (it.begins, it.number.0) > order
            });
        }
        Some(if has_begun { Step::Ended } else { Step::Began(rule) })
    }

    fn in_force(&self) -> impl Iterator<Item = &Period> {
        self.0.iter().filter(|period| period.has_begun)
    }

    /// The first period in force that has one of these conditions.
    pub fn find(&self, conditions: &[Condition]) -> Option<&Period> {
        self.in_force().find(|period| conditions.contains(&period.condition))
    }

    /// Whether sysfs should show the port as down.
    pub fn is_down(&self) -> bool {
        self.find(&[Condition::PortDown, Condition::Fatal]).is_some()
    }

    /// The partition, if any, between two devices.
    pub fn partition(&self, own: Identity, peer: Identity) -> Option<Refusal> {
        self.in_force().find_map(|period| {
            let Condition::Partition([one, other]) = period.condition else { return None };
            let separates = |a, b| one.matches(a) && other.matches(b);
            (separates(own, peer) || separates(peer, own))
                .then_some(Refusal::Partitioned(period.number))
        })
    }

    /// The sum of the delays in force, if there are any.
    pub fn delay(&self) -> Option<Duration> {
        let delays = self.in_force().filter_map(|period| match period.condition {
            Condition::Delay(delay) => Some(delay),
            _ => None,
        });
        delays.reduce(|sum, delay| sum + delay)
    }

    /// How many bandwidth caps are in force.
    pub fn caps(&self) -> usize {
        self.in_force().filter(|it| matches!(it.condition, Condition::Bandwidth(_))).count()
    }

    /// Charges bytes to each bandwidth cap, and returns how long the sender must wait.
    pub fn rate_limit(&mut self, bytes: u32) -> Option<Duration> {
        self.0.iter_mut().filter(|it| it.has_begun).filter_map(|it| it.charge(bytes)).max()
    }
}
