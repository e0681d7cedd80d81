//! Timers: retransmitting connection requests, and probing for dead peers.
//!
//! A device detects a dead peer only by sending to it. So while a thread may be waiting, each
//! silent peer is sent a probe, which needs no reply from the peer's program.

use super::{Channel, Network, State};
use crate::comm::Failure;
use std::time::{Duration, Instant};

const PROBE_EVERY: Duration = Duration::from_millis(250);
/// During a wait for any message, how many unconnected ranks each probe pings.
const PINGS_PER_PROBE: usize = 8;

impl Network {
    /// The unconnected ranks that the device knows to be gone.
    pub fn absent_peers(&mut self, now: Instant) -> Vec<(usize, Failure)> {
        let is_probe_due = now >= self.next_probe;
        let absence = |&rank: &usize| {
            let channel = self.get(rank)?;
            let is_due = match channel.stream.handshake.retransmit_at {
                Some(at) => now >= at,
                None => is_probe_due && channel.state == State::Closed,
            };
            let device = Some(&self.devices[channel.route.local]).filter(|_| is_due)?;
            Some((rank, Failure::Gone(device.absence_of(&channel.route.remote)?)))
        };
        self.known.iter().filter_map(absence).collect()
    }

    /// Runs the timers that are due, and returns the next deadline. `is_wanted` says whether a
    /// higher layer may be waiting for a peer.
    pub fn run_timers(&mut self, now: Instant, mut is_wanted: bool) -> Option<Instant> {
        let mut next = None;
        for at in 0..self.known.len() {
            let rank = self.known[at];
            let retransmit_at =
                |network: &mut Self| network.existing(rank)?.stream.handshake.retransmit_at;
            if retransmit_at(self).is_some_and(|at| now >= at) {
                _ = self.call(rank, Channel::retransmit);
            }
            next = next.into_iter().chain(retransmit_at(self)).min();
            is_wanted |= self.existing(rank).is_some_and(|channel| channel.is_busy());
        }
        if is_wanted && now >= self.next_probe {
            self.next_probe = now + PROBE_EVERY;
            self.probe();
        }
        next.into_iter().chain(is_wanted.then_some(self.next_probe)).min()
    }

    fn probe(&mut self) {
        let own = self.directory.rank();
        let has_connection = self.each().any(|channel| channel.is_live() && channel.rank != own);
        if std::mem::take(&mut self.awaits_any) && !has_connection {
            // Only a ping's completion wakes the waiter to check again, so some must be sent.
            let (last, size) = (self.next_pinged, self.channels.len());
            let in_turn = (1..=size).map(|step| (last + step) % size);
            let possible = in_turn.filter(|&rank| rank != own && self.may_send(rank));
            for rank in possible.take(PINGS_PER_PROBE).collect::<Vec<_>>() {
                self.next_pinged = rank;
                _ = self.channel(rank).map(|channel| channel.is_awaited = true);
            }
        }
        for at in 0..self.known.len() {
            _ = self.call(self.known[at], |channel: &mut Channel, local| {
                let is_awaited = std::mem::take(&mut channel.is_awaited);
                match channel.state {
                    State::Closed if is_awaited => channel.ping(local),
                    _ if std::mem::take(&mut channel.stream.incoming.has_traffic) => Ok(()),
                    _ if channel.stream.connections[0].awaits_completion() => Ok(()),
                    _ => channel.probe(),
                }
            });
        }
    }
}
