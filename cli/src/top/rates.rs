//! Rates, from two snapshots of a device.

use bnxt_re::{Mtu, Traffic, Transport};
use bnxt_re_emulator::{PacketCount, QpSnapshot, Snapshot};
use serde::Serialize;

/// What a device moved each second, in one direction.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Flow {
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
}

/// A device's snapshots at two times.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub before: &'a Snapshot,
    pub now: &'a Snapshot,
}

/// The messages and bytes between two totals.
fn moved(before: &Traffic, now: &Traffic) -> (u64, u64) {
    let messages = |total: &Traffic| total.sends + total.writes + total.reads + total.atomics;
    (messages(now).saturating_sub(messages(before)), now.bytes.saturating_sub(before.bytes))
}

/// The difference between two readings of a wrapping counter, if it wrapped at most once.
fn advance(before: PacketCount, now: PacketCount) -> Option<u64> {
    let modulus = u64::from(now.modulus);
    (u64::from(now.reading) + modulus).saturating_sub(before.reading.into()).checked_rem(modulus)
}

impl Window<'_> {
    fn per_second(self, amount: u64) -> f64 {
        amount as f64 / self.now.taken.saturating_sub(self.before.taken).as_secs_f64().max(1e-6)
    }

    /// Outwards, then inwards.
    fn traffic(self) -> [(u64, u64); 2] {
        let (before, now) = (&self.before.counters, &self.now.counters);
        [moved(&before.requested, &now.requested), moved(&before.served, &now.served)]
    }

    pub fn flows(self) -> [Flow; 2] {
        self.traffic().map(|(messages, bytes)| Flow {
            messages_per_second: self.per_second(messages),
            bytes_per_second: self.per_second(bytes),
        })
    }

    /// Whether one of its QPs may have used so many PSNs that the 24-bit counter has wrapped.
    pub fn may_wrap(self) -> bool {
        let (messages, bytes) = self.traffic()[0];
        messages + bytes / u64::from(Mtu::B256.bytes()) >= 1 << 22
    }

    /// A QP's packets each second, outwards and inwards.
    pub fn packets(self, before: &QpSnapshot, now: &QpSnapshot) -> [Option<f64>; 2] {
        let counts = [(before.sent, now.sent), (before.received, now.received)];
        let traffic = self.traffic();
        [0, 1].map(|direction| {
            let ((from, to), (messages, _)) = (counts[direction], traffic[direction]);
            let packets = match now.transport {
                // A reconnected QP starts from a new PSN, which looks like a large jump.
                Transport::Rc => advance(from, to).filter(|&packets| packets < 1 << 23),
                Transport::Ud if self.now.qps.len() == 1 => Some(messages),
                Transport::Ud => advance(from, to).filter(|_| messages < to.modulus.into()),
            };
            packets.map(|packets| self.per_second(packets))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_count_wraps() {
        let at = |reading| PacketCount { reading, modulus: 130 };
        assert_eq!([advance(at(5), at(9)), advance(at(128), at(3))], [Some(4), Some(5)]);
        assert_eq!(advance(PacketCount::default(), PacketCount::default()), None);
    }
}
