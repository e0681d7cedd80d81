//! Holds arriving packets for the delay that a hook has put on the NIC's link.
//!
//! The delay is at the receiver so that a packet survives its sender's exit, as on a cable.

use super::Engine;
use crate::links::DelayedPackets;
use crate::timers::Timer;
use bnxt_re_backend::Identity;

/// The most bytes that an engine holds. Like a full queue in a switch, it drops the rest.
const MAX_BYTES: usize = 64 << 20;

impl Engine {
    /// Moves the inbox's packets to the delay line, if they must wait or others are still waiting.
    #[cold]
    pub(super) fn delay_packets(
        &mut self,
        is_remote: bool,
        from: Option<Identity>,
        are_new: bool,
    ) -> bool {
        let delay = self.cx.common.fault(|hooks| hooks.link_delay());
        let wire = self.links.wire();
        let (line, inbox) = (&mut wire.delay_line, wire.inbox.as_mut().expect("it is not in use"));
        if delay.is_none() && line.batches.is_empty() {
            return false;
        }
        let bytes: usize = inbox.entries.iter().map(|entry| entry.range.len()).sum();
        if line.bytes + bytes <= MAX_BYTES {
            let packets = inbox.packets().map(|(&envelope, it)| (envelope, it.to_vec())).collect();
            line.batches.push_back(DelayedPackets { packets, is_remote, from, are_new });
            line.bytes += bytes;
            let end = line.released + line.batches.len() as u64;
            self.cx.timers.start(delay.unwrap_or_default(), Timer::DelayedPackets(end));
        }
        inbox.entries.clear();
        true
    }

    /// Serves the delayed batches, in order, until `end` of them have ever been served.
    pub(super) fn release_packets(&mut self, end: u64) {
        while let Some(wire) = self.links.wire.as_deref_mut()
            && wire.delay_line.released < end
            && let Some(batch) = wire.delay_line.batches.pop_front()
        {
            let inbox = wire.inbox.as_mut().expect("it is not in use");
            wire.delay_line.released += 1;
            for (envelope, packet) in &batch.packets {
                wire.delay_line.bytes -= packet.len();
                inbox.push_copy(*envelope, packet);
            }
            self.serve_inbox(batch.is_remote, batch.from, batch.are_new);
        }
    }
}
