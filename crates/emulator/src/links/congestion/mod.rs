//! The congestion windows that an engine's QPs share, and the order in which those QPs send.
//!
//! A socket drops what does not fit its buffer, and no PFC warns the sender. So all QPs that send
//! to one peer share a window that the peer's socket can hold. A QP that finds the window full
//! queues for a turn. It has sent nothing, so it uses up no retry.
//!
//! A QP whose peer is dead would keep its part of the window until it times out. So QPs that
//! retransmit have a window of their own, and [`silence`] stops counting packets that get no
//! response.

mod silence;

use crate::timers::{RequesterId, Timer, Timers};
use crate::transport::roce::DEFAULT_RECEIVE_BUFFER;
use bnxt_re_backend::{Gid, Mtu};
use silence::{Liveness, TICK};
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

/// The bounds of a window, in bytes of socket buffer, and where it starts.
const SMALLEST: u32 = cost(Mtu::B4096.bytes(), 1, Mtu::B4096.bytes());
const LARGEST: u32 = 512 << 10;
const INITIAL: u32 = share_of(DEFAULT_RECEIVE_BUFFER);

/// A socket has to hold the peer's requests beside the responses to our own.
const fn share_of(receive_buffer: u32) -> u32 {
    receive_buffer / 16 * 7
}

/// About what Linux charges a socket for `packets` that carry `bytes`. A packet that travels alone
/// has its buffer rounded up to a power of two, which `padding` allows for.
pub const fn cost(bytes: u32, packets: u32, padding: u32) -> u32 {
    let least = packets << 10;
    (if bytes > least { bytes } else { least }) + packets * 128 + padding
}

/// Whose buffer a QP's packets fill.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Host(Gid),
    /// An engine of this fabric, if the peer QP exists.
    ShmRing(Option<u32>),
}

/// Which of a peer's two windows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Normal,
    /// For QPs that have timed out or had an RNR NAK. Each sends one packet until that succeeds.
    Resend,
}

/// What a QP may do although others are queued before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Fill the window. If not even one packet fits, the QP stays first in the queue.
    Offered,
    Taken,
    /// Send one packet that is not charged to the window.
    Probe,
}

/// One QP's part in the windows.
pub struct QpShare {
    id: RequesterId,
    peer: usize,
    class: Class,
    /// The cost of its outstanding packets.
    bytes: u32,
    /// The epoch in which those packets were charged or last acknowledged. A probe has none.
    epoch: Option<u64>,
    /// The epoch of the QP's marker packet, while that has had no response.
    marker: Option<u64>,
    queued: Option<Class>,
    pub turn: Option<Turn>,
    outage: Option<Outage>,
}

/// A run of timeouts with no response between them.
struct Outage {
    /// [`Congestion::recoveries`] when it began.
    since: u64,
    timeouts: usize,
    lost: u32,
}

#[derive(Default)]
struct Window {
    /// What was charged in even epochs, and in odd ones.
    charged: [u32; 2],
    queue: VecDeque<RequesterId>,
    is_ready: bool,
    has_heard: bool,
    probes_left: usize,
}

impl Window {
    fn load(&self) -> u32 {
        self.charged[0] + self.charged[1]
    }
}

struct PeerState {
    windows: [Window; 2],
    /// The size of each window, and what it may grow to.
    size: u32,
    largest: u32,
    /// Since the last tick: bytes acknowledged, bytes that live QPs had lost, and whether a QP had
    /// to queue.
    answered: u64,
    lost: u64,
    was_full: bool,
    liveness: Liveness,
}

impl PeerState {
    /// Halves the windows after heavy loss, or grows them by an eighth. It runs at each tick.
    fn resize(&mut self) {
        // A socket that overflows loses far more than a noisy link does.
        if self.lost * 16 > self.answered {
            self.size = (self.size / 2).max(SMALLEST);
        } else if self.was_full && self.answered != 0 {
            self.size = (self.size + self.size / 8).min(self.largest);
        }
        (self.answered, self.lost, self.was_full) = (0, 0, false);
    }
}

/// Names one window.
#[derive(Clone, Copy)]
pub struct WindowId(usize, Class);

impl WindowId {
    fn both(peer: usize) -> impl Iterator<Item = Self> {
        [Class::Normal, Class::Resend].into_iter().map(move |class| Self(peer, class))
    }
}

pub struct Congestion {
    peers: Vec<PeerState>,
    indices: BTreeMap<Peer, usize>,
    /// What all peers' responses may take of our own socket.
    budget: u32,
    /// How many peers' normal windows are in use. They divide the budget.
    busy: u32,
    /// The windows that have QPs queued, and have had room made in them.
    ready: Vec<WindowId>,
    /// The peers whose epochs responses may end.
    self_clocked: Vec<usize>,
    is_timed: bool,
    /// While probes or markers are being timed: when the timer last fired, and when the tick ends.
    probing: Option<(Instant, Instant)>,
    /// How many outages have ended in a response.
    recoveries: u64,
    /// At index `n`: the value of `recoveries` when an outage of more than `n` timeouts last ended.
    recovered_at: Vec<u64>,
}

impl QpShare {
    /// Whether it sends a single packet, and then waits for the response.
    pub fn sends_singly(&self) -> bool {
        self.class == Class::Resend || self.turn == Some(Turn::Probe)
    }

    pub fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    pub fn is_queued_for(&self, WindowId(_, class): WindowId) -> bool {
        self.queued == Some(class)
    }

    /// Leaves the queue, to send.
    pub fn begin_turn(&mut self, turn: Turn) {
        (self.queued, self.turn) = (None, Some(turn));
    }

    fn window(&self) -> WindowId {
        WindowId(self.peer, self.class)
    }
}

impl Default for Congestion {
    fn default() -> Self {
        Self {
            peers: Vec::new(),
            indices: BTreeMap::new(),
            budget: INITIAL,
            busy: 0,
            ready: Vec::new(),
            self_clocked: Vec::new(),
            is_timed: false,
            probing: None,
            recoveries: 0,
            recovered_at: Vec::new(),
        }
    }
}

impl Congestion {
    pub fn set_receive_buffer(&mut self, bytes: u32) {
        self.budget = share_of(bytes);
    }

    /// A share for the QP that `id` names in a queue.
    pub fn join(&mut self, peer: Peer, id: RequesterId) -> QpShare {
        let peer = *self.indices.entry(peer).or_insert_with(|| {
            let largest = if matches!(peer, Peer::Host(_)) { LARGEST } else { INITIAL };
            let (windows, answered, lost, was_full, liveness) = Default::default();
            // A host's socket is taken to be no larger than ours.
            let largest = largest.min(self.budget).max(SMALLEST);
            let size = INITIAL.min(largest);
            self.peers.push(PeerState {
                windows,
                size,
                largest,
                answered,
                lost,
                was_full,
                liveness,
            });
            self.peers.len() - 1
        });
        let (bytes, epoch, marker, queued, turn, outage) = Default::default();
        QpShare { id, peer, class: Class::Normal, bytes, epoch, marker, queued, turn, outage }
    }

    fn window(&self, WindowId(peer, class): WindowId) -> &Window {
        &self.peers[peer].windows[class as usize]
    }

    fn window_mut(&mut self, WindowId(peer, class): WindowId) -> &mut Window {
        &mut self.peers[peer].windows[class as usize]
    }

    fn limit(&self, peer: usize) -> u32 {
        let is_idle = self.window(WindowId(peer, Class::Normal)).load() == 0;
        self.peers[peer].size.min(self.budget / (self.busy + u32::from(is_idle))).max(SMALLEST)
    }

    /// The epoch whose count holds a QP's packets, unless they are a probe or too old to count.
    fn charged_in(&self, share: &QpShare) -> Option<u64> {
        share.epoch.filter(|epoch| epoch + 1 >= self.epoch(share))
    }

    /// Whether a QP has to hear from its peer before it sends more, however much room there is.
    fn awaits_response(&self, share: &QpShare) -> bool {
        share.bytes != 0 && (share.class == Class::Resend || self.charged_in(share).is_none())
    }

    /// Whether this is the engine's only busy QP, so that its own send window is limit enough.
    fn is_only_busy_qp(&self, share: &QpShare) -> bool {
        let window = self.window(share.window());
        share.class == Class::Normal
            && self.busy == u32::from(share.bytes != 0)
            && window.load() == share.bytes
            && window.queue.is_empty()
    }

    /// The cost of what a QP may send now.
    pub fn room(&self, share: &QpShare) -> u32 {
        let window = self.window(share.window());
        match share.turn {
            _ if self.awaits_response(share) => 0,
            Some(Turn::Probe) if share.bytes == 0 => SMALLEST,
            _ if self.is_only_busy_qp(share) => u32::MAX,
            None if !window.queue.is_empty() => 0,
            _ => self.limit(share.peer).saturating_sub(window.load()),
        }
    }

    /// Whether a request of this cost is sure to fit when the QP's turn comes.
    pub fn fits_a_turn(&self, share: &QpShare, cost: u32) -> bool {
        !share.sends_singly() && (self.is_only_busy_qp(share) || cost <= self.limit(share.peer) / 2)
    }

    /// Sets what a window counts for one epoch.
    fn recount(&mut self, id: WindowId, epoch: u64, change: impl FnOnce(u32) -> u32) {
        let window = self.window_mut(id);
        let (before, charged) = (window.load(), &mut window.charged[epoch as usize % 2]);
        *charged = change(*charged);
        let after = window.load();
        if after < before {
            self.mark_ready(id);
        }
        if id.1 == Class::Normal {
            self.busy = self.busy + u32::from(after != 0) - u32::from(before != 0);
        }
    }

    fn mark_ready(&mut self, id: WindowId) {
        let window = self.window_mut(id);
        if !window.queue.is_empty() && !std::mem::replace(&mut window.is_ready, true) {
            self.ready.push(id);
        }
    }

    pub fn on_sent(&mut self, share: &mut QpShare, cost: u32) {
        if share.bytes == 0 {
            share.epoch = (share.turn != Some(Turn::Probe)).then_some(self.epoch(share));
        }
        (share.bytes, share.turn) = (share.bytes + cost, share.turn.and(Some(Turn::Taken)));
        // If its marker was lost, the response to this packet would be taken for a very late
        // response to the marker.
        share.marker = None;
        if let Some(epoch) = self.charged_in(share) {
            self.recount(share.window(), epoch, |charged| charged + cost);
        }
    }

    /// Frees a QP's charge, since it expects no response to what it has sent.
    pub fn release(&mut self, share: &mut QpShare) {
        let bytes = std::mem::take(&mut share.bytes);
        if let Some(epoch) = self.charged_in(share) {
            self.recount(share.window(), epoch, |charged| charged - bytes);
        }
        share.epoch = None;
    }

    /// A QP's oldest packet has succeeded, which frees `cost`.
    pub fn on_progress(&mut self, share: &mut QpShare, cost: u32) {
        let rest = share.bytes - cost;
        self.release(share);
        let peer = &mut self.peers[share.peer];
        peer.answered += u64::from(cost);
        // A QP can send no marker while it has packets outstanding, and those may be lost.
        if rest == 0 || peer.liveness.live_qp.is_none() {
            peer.liveness.live_qp = Some(share.id);
        }
        (share.class, share.bytes) = (Class::Normal, rest);
        if rest != 0 {
            share.epoch = Some(self.epoch(share));
            self.recount(share.window(), self.epoch(share), |charged| charged + rest);
        }
    }

    /// A QP has had a response, to a packet that it sent in this epoch.
    pub fn on_response(&mut self, share: &mut QpShare, epoch: u64) {
        self.on_heard(share.peer, epoch);
        let peer = &mut self.peers[share.peer];
        peer.windows[share.class as usize].has_heard |= share.epoch.is_some();
        if let Some(Outage { timeouts, lost, .. }) = share.outage.take() {
            peer.lost += u64::from(lost);
            self.recoveries += 1;
            self.recovered_at.resize(self.recovered_at.len().max(timeouts), 0);
            self.recovered_at[..timeouts].fill(self.recoveries);
        }
    }

    /// A QP is to send its oldest packet again, after a timeout or an RNR NAK.
    pub fn resend(&mut self, share: &mut QpShare) {
        self.release(share);
        share.class = Class::Resend;
    }

    pub fn on_timeout(&mut self, share: &mut QpShare) {
        let lost = if share.epoch.is_some() { share.bytes } else { 0 };
        share
            .outage
            .get_or_insert(Outage { since: self.recoveries, timeouts: 0, lost })
            .timeouts += 1;
        self.resend(share);
    }

    /// How many of a QP's timeouts congestion can explain: the most that another QP has had in a
    /// row, and then recovered from, since this QP's timeouts began.
    pub fn excused_timeouts(&self, share: &QpShare) -> usize {
        let since = share.outage.as_ref().map_or(u64::MAX, |outage| outage.since);
        self.recovered_at.partition_point(|&at| at > since)
    }

    /// Queues a QP that lacks room.
    pub fn wait(&mut self, share: &mut QpShare, timers: &mut Timers) {
        if self.awaits_response(share) || share.queued == Some(share.class) {
            return;
        }
        share.queued = Some(share.class);
        self.peers[share.peer].was_full = true;
        let was_timed = std::mem::replace(&mut self.is_timed, true);
        let window = self.window_mut(share.window());
        // Silence counts only if it lasts a whole tick.
        window.has_heard |= was_timed && window.queue.is_empty();
        match share.turn.take() {
            Some(Turn::Offered) => window.queue.push_front(share.id),
            _ => window.queue.push_back(share.id),
        }
        if !was_timed {
            timers.start(TICK, Timer::Congestion);
        }
    }

    /// A window whose queue is to be served. Half of it must be free, or turns would shrink to a
    /// packet each.
    pub fn next_ready(&mut self) -> Option<WindowId> {
        while let Some(id) = self.ready.pop() {
            self.window_mut(id).is_ready = false;
            if self.window(id).load() <= self.limit(id.0) / 2 {
                return Some(id);
            }
        }
        None
    }

    /// The first QP in a window's queue. It may have stopped waiting since.
    pub fn dequeue(&mut self, id: WindowId) -> Option<RequesterId> {
        self.window_mut(id).queue.pop_front()
    }
}
