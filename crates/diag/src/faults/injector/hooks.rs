//! The hooks through which the emulator asks which faults to inject.

use super::Injector;
use super::state::MatchCounts;
use crate::faults::chaos::{Stream, seeded_rng};
use crate::faults::rule::{Effect, PacketEffect, Rule};
use crate::faults::values::Trigger;
use bnxt_re_backend::{Call, Error, Identity, Refusal, RuleNumber, Transport};
use bnxt_re_emulator::hooks::{Hooks, InjectedError, Object, PacketFault, QpView, SendFault};
use bnxt_re_emulator::transport::roce::Operation;
use bnxt_re_hw::{Psn, RequesterStatus, WqeType};
use bnxt_re_os::uncancelled;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// The match counts for `open_device`, by device and rule set. They must outlive each NIC.
static OPEN_COUNTS: Mutex<BTreeMap<String, MatchCounts>> = Mutex::new(BTreeMap::new());

/// Whether an effect is possible for a request. A datagram, bind or invalidation gets no response.
fn is_possible(effect: Effect, kind: WqeType, transport: Transport) -> bool {
    use RequesterStatus as S;
    let has_response =
        transport == Transport::Rc && (kind.is_send() || kind.is_write() || kind.fetches());
    match effect {
        Effect::Rnr(_) | Effect::Status(S::RNR_RETRIES_EXCEEDED) => {
            has_response && InjectedError::can_hit_receive(kind)
        }
        Effect::Status(S::RETRIES_EXCEEDED | S::BAD_RESPONSE) => has_response,
        Effect::Status(status) => has_response || !InjectedError::is_remote(status),
        Effect::Packet(_) => false,
        _ => true,
    }
}

fn matches_request(rule: &Rule, kind: WqeType) -> bool {
    matches!(rule.on, Some(Trigger::Request(of)) if of.is_empty() || of.contains(&kind))
}

impl Injector {
    /// Counts an event on a QP, and returns the effects of the rules that fire.
    fn effects(
        &self,
        qp: &QpView<'_>,
        filter: impl Fn(&Rule) -> bool,
    ) -> Vec<(RuleNumber, Effect)> {
        let filter = |rule: &Rule| {
            filter(rule)
                && rule.qp.is_none_or(|wanted| wanted == qp.number)
                && rule.nth_qp.is_none_or(|wanted| wanted == qp.nth)
        };
        let mut state = self.lock();
        let (_, mut counts) = state.qps.remove(&qp.number).unwrap_or_default();
        let effects = state.evaluate(filter, &mut counts, qp.nth, self);
        state.qps.insert(qp.number, (qp.nth, counts));
        effects
    }

    /// Combines the effects for a request: the first error, and the sum of the delays.
    fn request_fault(&self, qp: &QpView<'_>, filter: impl Fn(&Rule) -> bool) -> SendFault {
        let mut fault = SendFault::default();
        for (rule, effect) in self.effects(qp, filter) {
            let first = fault.error;
            match effect {
                Effect::Status(it) => fault.error = first.or(Some(InjectedError::Status(it, rule))),
                Effect::Rnr(times) => fault.error = first.or(Some(InjectedError::Rnr(times))),
                Effect::Delay(more) => fault.delay += more,
                Effect::Errno(_) | Effect::Device(_) | Effect::Packet(_) => {}
            }
        }
        fault
    }
}

impl Hooks for Injector {
    fn observes_traffic(&self) -> bool {
        false
    }

    fn destroyed(&self, object: Object) {
        let Object::Qp(qp) = object else { return };
        let mut state = self.lock();
        if let Some((nth, _)) = state.qps.remove(&qp) {
            state.chaos.decisions.remove(&Stream::Requests(nth));
        }
    }

    fn call_fault(&self, call: Call) -> Option<Error> {
        let mut state = self.lock();
        let mut calls = std::mem::take(&mut state.call_counts);
        let filter = |rule: &Rule| rule.on == Some(Trigger::Call(call));
        let effects = if call == Call::OpenDevice {
            let mut open_counts = OPEN_COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
            let counts = open_counts.entry(format!("{}: {}", self.identity, self.initial));
            state.evaluate(filter, counts.or_default(), 0, self)
        } else {
            state.evaluate(filter, &mut calls, 0, self)
        };
        state.call_counts = calls;
        // Queries and teardown still work after a fatal error.
        let fatal = state.fatal.filter(|_| !call.is_teardown() && !call.is_query());
        drop(state);
        for (rule, effect) in effects {
            match effect {
                Effect::Delay(delay) => uncancelled(|| std::thread::sleep(delay)),
                Effect::Errno(errno) => return Some(Error::Injected { call, errno, rule }),
                _ => {}
            }
        }
        fatal.map(Error::DeviceFailed)
    }

    fn send_fault(
        &self,
        qp: &QpView<'_>,
        kind: WqeType,
        may_pass_reads: bool,
    ) -> Option<SendFault> {
        let filter = |rule: &Rule| {
            matches_request(rule, kind) && is_possible(rule.effect, kind, qp.transport)
        };
        let mut fault = self.request_fault(qp, filter);
        // Chaos does not delay a request that could overtake earlier READs, or it never would.
        let delay = self.lock().chaos.delay(self.identity, Stream::Requests(qp.nth));
        fault.delay += delay.filter(|_| !may_pass_reads || kind.fetches()).unwrap_or_default();
        Some(fault)
    }

    fn receive_fault(&self, qp: &QpView<'_>) -> Option<InjectedError> {
        self.request_fault(qp, |rule| rule.on == Some(Trigger::Receive)).error
    }

    fn packet_fault(&self, qp: &QpView<'_>, operation: Operation, psn: Psn) -> Option<PacketFault> {
        let filter = |rule: &Rule| {
            let is_match = match operation {
                Operation::Request(kind) | Operation::Datagram(kind) => matches_request(rule, kind),
                _ => rule.on == Some(Trigger::Ack),
            };
            matches!(rule.effect, Effect::Packet(_))
                && (is_match || rule.on == Some(Trigger::Packet))
        };
        let &(_, Effect::Packet(effect)) = self.effects(qp, filter).first()? else { return None };
        Some(match effect {
            PacketEffect::Drop => PacketFault::Drop,
            PacketEffect::Duplicate => PacketFault::Duplicate,
            PacketEffect::Reorder => PacketFault::Reorder,
            PacketEffect::Corrupt => {
                let [_, psn @ ..] = psn.into_bits().to_be_bytes();
                PacketFault::Corrupt(seeded_rng(self.identity, psn.map(u64::from)).u32(..))
            }
        })
    }

    fn link_fault(&self, peer: Option<Identity>) -> Option<Refusal> {
        self.lock().link_fault(self.identity, peer)
    }

    fn is_partitioned(&self) -> bool {
        self.lock().is_partitioned()
    }

    fn rate_limit(&self, bytes: u32) -> Option<Duration> {
        self.lock().rate_limit(bytes)
    }

    fn is_rate_limited(&self) -> bool {
        self.lock().bandwidth().is_some()
    }

    fn completion_delay(&self, engine: usize) -> Option<Duration> {
        self.lock().chaos.delay(self.identity, Stream::Completions(engine))
    }

    fn reorders_read(&self, engine: usize) -> bool {
        self.lock().chaos.delay(self.identity, Stream::Reads(engine)).is_some()
    }

    fn on_readable(&self) {
        self.nic.upgrade().inspect(|nic| self.run_timers(nic));
    }
}
