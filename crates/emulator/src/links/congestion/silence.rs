//! Freeing a congestion window of packets that will never get a response.
//!
//! Each packet is charged to its peer's current *epoch*, and counts until the next epoch ends. A
//! timer ends epochs slowly. Once a window has been silent for a whole tick, responses end them
//! too: a socket is read in order, so a response shows that all earlier packets have left it. If no
//! live QP has anything to send, a *marker* draws that response: a duplicate request, which any
//! responder acknowledges. If nothing at all responds, each queued QP sends a *probe* outside the
//! window, so that it fails on time.

use crate::links::congestion::{Congestion, QpShare, WindowId};
use crate::timers::{RequesterId, Timer, Timers};
use std::time::{Duration, Instant};

/// Longer than a busy scheduler usually keeps a peer waiting.
pub const TICK: Duration = Duration::from_millis(48);
/// Probes are spread over a tick, this far apart. A marker is first repeated after as long.
const PROBE_INTERVAL: Duration = Duration::from_millis(1);
/// A responder reorders the ACKs of one batch, but not by this many epochs.
const REORDERING: u64 = 3;

/// What a peer's responses have shown.
#[derive(Default)]
pub struct Liveness {
    pub epoch: u64,
    /// Whether responses end epochs.
    is_self_clocked: bool,
    /// Whether a packet of this epoch has had a response, and whether a marker has been sent in it.
    is_confirmed: bool,
    is_marked: bool,
    /// How often the timer has fired in this epoch.
    timer_runs: u32,
    /// The QP that last had a request succeed, which can send a marker.
    pub live_qp: Option<RequesterId>,
    /// Since the last tick: whether a response came, an epoch ended, and unanswered packets were
    /// written off.
    has_heard: bool,
    has_advanced: bool,
    has_written_off: bool,
}

impl Congestion {
    /// The epoch of what a QP sends now.
    pub fn epoch(&self, share: &QpShare) -> u64 {
        self.peers[share.peer].liveness.epoch
    }

    /// A peer has responded to a packet of this epoch.
    pub(super) fn on_heard(&mut self, peer: usize, epoch: u64) {
        let peer = &mut self.peers[peer];
        peer.windows.iter_mut().for_each(|window| window.probes_left = 0);
        let liveness = &mut peer.liveness;
        liveness.has_heard = true;
        liveness.is_confirmed |= epoch == liveness.epoch;
        // The address has several sockets, and this one is read later than the others.
        liveness.is_self_clocked &= epoch + REORDERING >= liveness.epoch || !liveness.has_advanced;
    }

    /// Any packet from its peer is the response to a QP's marker, since nothing else was
    /// outstanding.
    pub fn on_packet(&mut self, share: &mut QpShare) {
        if let Some(epoch) = share.marker.take() {
            self.on_heard(share.peer, epoch);
        }
    }

    fn end_epoch(&mut self, peer: usize) {
        let liveness = &mut self.peers[peer].liveness;
        (liveness.is_confirmed, liveness.is_marked, liveness.timer_runs) = (false, false, 0);
        liveness.epoch += 1;
        let (epoch, mut unanswered) = (liveness.epoch, 0);
        for id in WindowId::both(peer) {
            self.recount(id, epoch, |charged| {
                unanswered += charged;
                0
            });
            self.mark_ready(id);
        }
        self.peers[peer].liveness.has_written_off |= unanswered != 0;
    }

    /// Ends the epochs that responses have confirmed, and gives the QPs that are to send markers.
    pub fn advance_epochs(&mut self) -> Vec<RequesterId> {
        let mut markers = Vec::new();
        for index in 0..self.self_clocked.len() {
            let peer = self.self_clocked[index];
            let has_queue = WindowId::both(peer).any(|id| !self.window(id).queue.is_empty());
            if !has_queue || !self.peers[peer].liveness.is_self_clocked {
                continue;
            }
            if self.peers[peer].liveness.is_confirmed {
                self.end_epoch(peer);
                self.peers[peer].liveness.has_advanced = true;
            }
            let liveness = &self.peers[peer].liveness;
            markers.extend(liveness.live_qp.filter(|_| !liveness.is_marked));
        }
        markers
    }

    pub fn on_marker_sent(&mut self, share: &mut QpShare) {
        let liveness = &mut self.peers[share.peer].liveness;
        // If two markers are outstanding, a response may be the older one's.
        share.marker = share.marker.or(Some(liveness.epoch));
        liveness.is_marked = true;
    }

    /// A marker or its ACK may be lost too. The waits double, in case the socket is not being read.
    fn repeat_markers(&mut self) {
        for &peer in &self.self_clocked {
            let liveness = &mut self.peers[peer].liveness;
            liveness.timer_runs += 1;
            liveness.is_marked &= !liveness.timer_runs.is_power_of_two();
        }
    }

    fn window_ids(&self) -> impl Iterator<Item = WindowId> + use<> {
        (0..self.peers.len()).flat_map(WindowId::both)
    }

    /// Acts on [`Timer::Congestion`], and gives how many QPs of each queue are to send a probe.
    pub fn on_timer(&mut self, now: Instant, timers: &mut Timers) -> Vec<(WindowId, usize)> {
        let mut probes = Vec::new();
        if let Some((last, end)) = self.probing {
            let part = if now < end { (now - last).div_duration_f64(end - last) } else { 1.0 };
            for id in self.window_ids() {
                let left = &mut self.window_mut(id).probes_left;
                let count = (*left as f64 * part).ceil() as usize;
                *left -= count;
                probes.extend((count != 0).then_some((id, count)));
            }
        }
        self.repeat_markers();
        let end = self.probing.take().map(|(_, end)| end).filter(|&end| now < end);
        let end = end.unwrap_or_else(|| {
            self.self_clocked.clear();
            (0..self.peers.len()).for_each(|peer| self.tick(peer));
            now + TICK
        });
        self.is_timed = self.window_ids().any(|id| !self.window(id).queue.is_empty());
        if self.is_timed {
            let is_probing = !self.self_clocked.is_empty()
                || self.window_ids().any(|id| self.window(id).probes_left != 0);
            self.probing = is_probing.then_some((now, end));
            timers.start(if is_probing { PROBE_INTERVAL } else { end - now }, Timer::Congestion);
        }
        probes
    }

    fn tick(&mut self, index: usize) {
        if !std::mem::take(&mut self.peers[index].liveness.has_advanced) {
            self.end_epoch(index);
        }
        let peer = &mut self.peers[index];
        let liveness = &mut peer.liveness;
        // Probes wait until a marker has had its chance.
        let may_be_dead = !std::mem::take(&mut liveness.has_heard)
            && (liveness.is_self_clocked || liveness.live_qp.is_none());
        liveness.is_self_clocked &= std::mem::take(&mut liveness.has_written_off);
        for window in &mut peer.windows {
            let is_stuck = !std::mem::take(&mut window.has_heard) && !window.queue.is_empty();
            window.probes_left = if is_stuck && may_be_dead { window.queue.len() } else { 0 };
            liveness.is_self_clocked |= is_stuck;
        }
        self.self_clocked.extend(liveness.is_self_clocked.then_some(index));
        peer.resize();
    }
}
