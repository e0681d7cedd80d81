//! The hooks through which the emulator asks which faults to inject.

use super::Injector;
use crate::faults::chaos::{Stream, seeded_rng};
use crate::faults::rule::{Effect, PacketEffect, Rule};
use crate::faults::values::Trigger;
use bnxt_re_backend::{Call, Error, Identity, Refusal, Transport};
use bnxt_re_emulator::hooks::{Hooks, InjectedError, Object, PacketFault, QpView, SendFault};
use bnxt_re_emulator::transport::roce::Operation;
use bnxt_re_hw::{Psn, RequesterStatus, WqeType};
use bnxt_re_os::uncancelled;
use std::time::Duration;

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
    /// Evaluates the rules for a request, and returns the first error and the sum of the delays.
    fn request_fault(&self, qp: &QpView<'_>, filter: impl Fn(&Rule) -> bool) -> SendFault {
        let mut fault = SendFault::default();
        for (rule, effect) in self.lock().evaluate(Some(qp), filter, self) {
            let first = fault.error;
            match effect {
                Effect::Status(it) => fault.error = first.or(Some(InjectedError::Status(it, rule))),
                Effect::Rnr(times) => fault.error = first.or(Some(InjectedError::Rnr(times))),
                Effect::Delay(more) => fault.delay += more,
                Effect::Errno(_) | Effect::Device(_) | Effect::Packet(_) | Effect::Cluster(_) => {}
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
            self.lock().remove_qp(qp);
        }
    }

    fn call_fault(&self, call: Call) -> Option<Error> {
        let mut state = self.lock();
        let effects = state.evaluate(None, |rule| rule.on == Some(Trigger::Call(call)), self);
        let failure = state.failure;
        drop(state);
        for (rule, effect) in effects {
            match effect {
                Effect::Delay(delay) => uncancelled(|| std::thread::sleep(delay)),
                Effect::Errno(errno) => return Some(Error::Injected { call, errno, rule }),
                _ => {}
            }
        }
        match failure? {
            it if it.removal.is_some() => Some(Error::DeviceRemoved { call, rule: it.rule }),
            it => (!call.is_query() && !call.is_teardown()).then_some(Error::DeviceFailed(it.rule)),
        }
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
        // A chaos delay would keep the request from ever overtaking earlier READs.
        let delay = self.lock().chaos.delay(self.identity, Stream::Requests(qp.number), qp.nth);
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
        let effects = self.lock().evaluate(Some(qp), filter, self);
        let &(_, Effect::Packet(effect)) = effects.first()? else { return None };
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

    fn link_delay(&self) -> Option<Duration> {
        self.lock().timeline.delay()
    }

    fn rate_limit(&self, bytes: u32) -> Option<Duration> {
        self.lock().timeline.rate_limit(bytes)
    }

    fn is_rate_limited(&self) -> bool {
        self.lock().timeline.caps() != 0
    }

    fn completion_delay(&self, engine: usize) -> Option<Duration> {
        self.lock().chaos.delay(self.identity, Stream::Completions(engine), 0)
    }

    fn reorders_read(&self, engine: usize) -> bool {
        self.lock().chaos.delay(self.identity, Stream::Reads(engine), 0).is_some()
    }

    fn on_readable(&self) {
        self.nic.upgrade().inspect(|nic| self.on_wakeup(nic));
    }
}
