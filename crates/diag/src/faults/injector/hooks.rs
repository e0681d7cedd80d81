//! The rules' answers to the NIC's questions.

use super::{Injector, Occasions};
use crate::faults::chaos::{Series, seeded_rng};
use crate::faults::rule::{Effect, Harm, Rule};
use crate::faults::words::Trigger;
use bnxt_re_backend::{Call, Error, Identity, Refusal, RuleNumber, Transport};
use bnxt_re_emulator::hooks::{Hooks, InjectedError, Object, PacketFault, QpView, SendFault};
use bnxt_re_emulator::transport::roce::Operation;
use bnxt_re_hw::{Psn, RequesterStatus, WqeType};
use bnxt_re_os::uncancelled;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// How often this process has opened each device with each set of rules.
static OPENINGS: Mutex<BTreeMap<String, Occasions>> = Mutex::new(BTreeMap::new());

/// Whether a request can have an effect. Nobody responds to a datagram, a bind or an invalidation.
fn can_have(effect: Effect, kind: WqeType, transport: Transport) -> bool {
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

fn is_on_request(rule: &Rule, kind: WqeType) -> bool {
    matches!(rule.on, Some(Trigger::Request(of)) if of.is_empty() || of.contains(&kind))
}

impl Injector {
    /// The effects of the rules that fire on one of a QP's occasions.
    fn effects(&self, qp: &QpView<'_>, suits: impl Fn(&Rule) -> bool) -> Vec<(RuleNumber, Effect)> {
        let suits = |rule: &Rule| {
            suits(rule)
                && rule.qp.is_none_or(|wanted| wanted == qp.number)
                && rule.nth_qp.is_none_or(|wanted| wanted == qp.nth)
        };
        let mut state = self.lock();
        let (_, mut occasions) = state.qps.remove(&qp.number).unwrap_or_default();
        let effects = state.evaluate(suits, &mut occasions, qp.nth, self);
        state.qps.insert(qp.number, (qp.nth, occasions));
        effects
    }

    /// The first error, and the sum of the delays, among those effects.
    fn request_fault(&self, qp: &QpView<'_>, suits: impl Fn(&Rule) -> bool) -> SendFault {
        let mut fault = SendFault::default();
        for (rule, effect) in self.effects(qp, suits) {
            match effect {
                Effect::Status(it) => {
                    _ = fault.error.get_or_insert(InjectedError::Status(it, rule))
                }
                Effect::Rnr(times) => _ = fault.error.get_or_insert(InjectedError::Rnr(times)),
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
        if let Object::Qp(qp) = object {
            let state = &mut *self.lock();
            state
                .qps
                .remove(&qp)
                .map(|(nth, _)| state.chaos.decisions.remove(&Series::Requests(nth)));
        }
    }

    fn call_fault(&self, call: Call) -> Option<Error> {
        let mut state = self.lock();
        let mut calls = std::mem::take(&mut state.calls);
        let suits = |rule: &Rule| rule.on == Some(Trigger::Call(call));
        let effects = if call == Call::OpenDevice {
            let mut openings = OPENINGS.lock().unwrap_or_else(PoisonError::into_inner);
            let alike = openings.entry(format!("{}: {}", self.identity, self.initial));
            state.evaluate(suits, alike.or_default(), 0, self)
        } else {
            state.evaluate(suits, &mut calls, 0, self)
        };
        state.calls = calls;
        // A program must still be able to query a dead device, and to clean up.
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
        let suits =
            |rule: &Rule| is_on_request(rule, kind) && can_have(rule.effect, kind, qp.transport);
        let mut fault = self.request_fault(qp, suits);
        // A request that is delayed could not pass the READs before it.
        let delay = self.lock().chaos.delay(self.identity, Series::Requests(qp.nth));
        fault.delay += delay.filter(|_| !may_pass_reads || kind.fetches()).unwrap_or_default();
        Some(fault)
    }

    fn receive_fault(&self, qp: &QpView<'_>) -> Option<InjectedError> {
        self.request_fault(qp, |rule| rule.on == Some(Trigger::Receive)).error
    }

    fn packet_fault(&self, qp: &QpView<'_>, operation: Operation, psn: Psn) -> Option<PacketFault> {
        let suits = |rule: &Rule| {
            let is_hit = match operation {
                Operation::Request(kind) | Operation::Datagram(kind) => is_on_request(rule, kind),
                _ => rule.on == Some(Trigger::Answer),
            };
            matches!(rule.effect, Effect::Packet(_)) && (is_hit || rule.on == Some(Trigger::Packet))
        };
        let &(_, Effect::Packet(harm)) = self.effects(qp, suits).first()? else { return None };
        Some(match harm {
            Harm::Drop => PacketFault::Drop,
            Harm::Duplicate => PacketFault::Duplicate,
            Harm::Reorder => PacketFault::Reorder,
            Harm::Corrupt => {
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
        self.lock().is_capped()
    }

    fn completion_delay(&self, engine: usize) -> Option<Duration> {
        self.lock().chaos.delay(self.identity, Series::Completions(engine))
    }

    fn reorders_read(&self, engine: usize) -> bool {
        self.lock().chaos.delay(self.identity, Series::Reads(engine)).is_some()
    }

    fn on_readable(&self) {
        self.nic.upgrade().inspect(|nic| self.run_timers(nic));
    }
}
