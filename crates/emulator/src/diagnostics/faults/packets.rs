//! What the rules do to packets, as they are sent.

use super::injector::dice;
use super::rule::{Effect, Harm, Rule};
use super::words::Trigger;
use crate::context::Context;
use crate::links::{Links, Sender};
use crate::qp::Qp;
use crate::transport::roce::Operation;
use crate::wire::{Outbox, Way};
use std::time::Duration;

/// How long a packet waits to be overtaken.
const OVERTAKING: Duration = Duration::from_millis(1);

impl Outbox {
    /// The timer for that. No QP has this slot.
    pub const ALARM: Sender = Sender::new().with_qp(u32::MAX - 1);

    fn release(&mut self, cx: &mut Context) {
        if let Some((way, packet)) = self.overtaken.take() {
            self.batch(way, cx).push_copy(way.envelope, &packet);
        }
    }
}

impl Links {
    /// Sends the packet that no other has come to overtake.
    pub fn release_overtaken(&mut self, cx: &mut Context) {
        self.wire().outbox.release(cx);
    }
}

impl Qp {
    /// Follows each packet that a watched QP has put in the outbox.
    #[cold]
    pub fn spoil(&mut self, operation: Operation, way: Way, outbox: &mut Outbox, cx: &mut Context) {
        let suits = |rule: &Rule| {
            matches!(rule.effect, Effect::Packet(_))
                && match (rule.on, operation) {
                    (Some(Trigger::Packet), _) => true,
                    (
                        Some(Trigger::Request(of)),
                        Operation::Request(kind) | Operation::Datagram(kind),
                    ) => of.is_empty() || of.contains(&kind),
                    (Some(Trigger::Answer), Operation::Request(_) | Operation::Datagram(_)) => {
                        false
                    }
                    (on, _) => on == Some(Trigger::Answer),
                }
        };
        let harm = match cx.common.injector.harms_packets() {
            true => self.effects(suits, &mut cx.common.injector.lock(), cx).first().copied(),
            false => None,
        };
        let batch = outbox.batch(way, cx);
        let last = batch.entries.last_mut().expect("it has just been added");
        let packet = &batch.bytes[last.range.clone()];
        match harm {
            Some((_, Effect::Packet(Harm::Drop))) => drop(batch.entries.pop()),
            Some((_, Effect::Packet(Harm::Corrupt))) => {
                last.damage = Some(
                    dice(cx.common.identity, packet[9..12].iter().map(|&psn| psn.into())).u32(..),
                )
            }
            Some((_, Effect::Packet(Harm::Duplicate))) => {
                let copy = packet.to_vec();
                batch.push_copy(way.envelope, &copy);
            }
            Some((_, Effect::Packet(Harm::Reorder))) => {
                let held = packet.to_vec();
                batch.entries.pop();
                outbox.release(cx);
                outbox.overtaken = Some((way, held));
                return cx.timers.start(OVERTAKING, Outbox::ALARM);
            }
            _ => {}
        }
        outbox.release(cx);
    }
}
