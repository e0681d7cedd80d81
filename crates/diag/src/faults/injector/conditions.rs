//! What the conditions that hold mean: a port that is down, a partition, a bandwidth cap.

use super::{Injector, State};
use crate::faults::rule::Condition;
use bnxt_re_backend::{AsyncEvent, Identity, Refusal, RuleNumber};
use std::time::{Duration, Instant};

/// What a capped device may send at once after a pause, as the time that it takes.
const BURST: Duration = Duration::from_micros(500);

impl State {
    pub(super) fn announce_port(&self, was_down: bool, injector: &Injector) {
        // Whoever is woken by the event may look at sysfs.
        self.notice.iter().for_each(|it| it.show(self.fatal.or(self.port_down()).is_some()));
        match (was_down, self.port_down().is_some()) {
            (false, true) => injector.events.push(AsyncEvent::PortDown),
            (true, false) => injector.events.push(AsyncEvent::PortActive),
            _ => {}
        }
    }

    pub(super) fn port_down(&self) -> Option<RuleNumber> {
        self.holding.values().find(|(_, held)| *held == Condition::PortDown).map(|(rule, _)| *rule)
    }

    pub fn is_partitioned(&self) -> bool {
        self.holding.values().any(|(_, held)| matches!(held, Condition::Partition(_)))
    }

    /// Why nothing passes between this NIC and another.
    pub fn link_fault(&self, own: Identity, peer: Option<Identity>) -> Option<Refusal> {
        if let Some(rule) = self.fatal.or(self.port_down()) {
            return Some(Refusal::PortDown { at: own, rule });
        }
        self.holding.values().find_map(|&(rule, held)| {
            let (Condition::Partition([one, other]), peer) = (held, peer?) else { return None };
            let divides = |a, b| one.includes(a) && other.includes(b);
            (divides(own, peer) || divides(peer, own)).then_some(Refusal::Partitioned(rule))
        })
    }

    /// Whether a cap may hold a request up in mid-message.
    pub fn is_capped(&self) -> bool {
        self.holding.values().any(|(_, held)| matches!(held, Condition::Bandwidth(_)))
    }

    /// Books bytes against the tightest cap, and says how long they must wait.
    pub fn rate_limit(&mut self, bytes: u32) -> Option<Duration> {
        let caps = self.holding.values().filter_map(|(_, held)| match held {
            Condition::Bandwidth(rate) => Some(*rate),
            _ => None,
        });
        let Some(rate) = caps.reduce(f64::min) else {
            self.busy_until = None;
            return None;
        };
        let now = Instant::now();
        let start = self.busy_until.map_or(now, |until| until.max(now - BURST));
        Some(
            *self.busy_until.insert(start + Duration::from_secs_f64(f64::from(bytes) / rate)) - now,
        )
    }
}
