//! A requester's send window: its packets that await their responses.

use crate::common::PacketPath;
use crate::links::SendCursor;
use crate::links::congestion::{Congestion, QpShare};
use crate::timers::RequesterId;
use crate::transport::roce::Header;
use crate::transport::shm::Tag;
use bnxt_re_hw::Psn;
use std::collections::VecDeque;

/// In packets. A socket of Linux's default size takes the widest window at any MTU.
const WIDEST: u32 = 64;
const NARROWEST: u32 = 4;
/// An ACK is requested at least this often, so that the window never empties.
const ACK_EVERY: u32 = 30;

/// A request packet. A READ counts for each packet of its response that has yet to come.
#[derive(Clone, Copy)]
pub struct Sent {
    pub tag: Tag,
    pub at: SendCursor,
    pub packets: u32,
    /// Its charge to the congestion window.
    pub cost: u32,
    pub epoch: u64,
}

pub struct SendWindow {
    pub path: PacketPath,
    sent: VecDeque<Sent>,
    /// The PSNs that those cover, and the READs and atomics among them.
    packets: u32,
    fetches: u32,
    pub share: QpShare,
    window: u32,
    /// Packets acknowledged since the window last grew, and sent since an ACK was last requested.
    answered: u32,
    unasked: u32,
    /// One past the highest PSN ever sent. An ACK may be for a packet sent before a retransmission.
    highest: Psn,
    /// Up to this PSN, READs are requested a packet at a time. Some already have been, and a
    /// duplicate must not cover more than its original.
    singles_end: Option<Psn>,
    /// During a retransmission, the slot of the last WQE that had been begun.
    pub last_begun: Option<u32>,
    /// Whether it has retransmitted since the last ACK, so that one loss causes one retransmission.
    pub has_retransmitted: bool,
    /// Whether any packet has been acknowledged since the timer was started.
    pub has_progressed: bool,
    /// An ACK from before a retransmission, for packets that have yet to be sent again.
    pub early_ack: Option<Header>,
    pub id: RequesterId,
    pub is_timed: bool,
    /// A position in the link, past its packets, that a slow or stopped peer has yet to reach.
    pub unread: Option<u32>,
}

/// How far `later` is past `earlier`, as PSNs wrap.
pub fn distance(earlier: Psn, later: Psn) -> u32 {
    Psn::from_bits(later.into_bits().wrapping_sub(earlier.into_bits())).into_bits()
}

/// PSNs less than this far past another are after it, and the rest before.
pub const HALF: u32 = 1 << 23;

impl SendWindow {
    pub fn new(path: PacketPath, first: Psn, id: RequesterId, share: QpShare) -> Self {
        Self {
            path,
            sent: VecDeque::new(),
            packets: 0,
            fetches: 0,
            share,
            window: WIDEST,
            answered: 0,
            unasked: 0,
            highest: first,
            singles_end: None,
            last_begun: None,
            has_retransmitted: false,
            has_progressed: false,
            early_ack: None,
            id,
            is_timed: false,
            unread: None,
        }
    }

    /// Whether its own window lets it send.
    pub fn has_room(&self) -> bool {
        self.packets < self.window
    }

    /// Whether a READ from this PSN on may ask for only one packet, as it must if `is_congested`.
    pub fn must_read_singly(&mut self, psn: Psn, is_congested: bool) -> bool {
        if self.singles_end.is_some_and(|end| (1..HALF).contains(&distance(psn, end))) {
            return true;
        }
        if is_congested {
            self.singles_end = Some(psn.plus(1));
        }
        is_congested
    }

    /// Whether a response is on its way, which will let more be sent.
    pub fn awaits_any_response(&self) -> bool {
        self.packets != 0 && self.has_asked()
    }

    /// How many READs and atomics are outstanding.
    pub fn fetches(&self) -> u32 {
        self.fetches
    }

    /// Whether the next packet, which does not end its message, must ask for an ACK.
    pub fn needs_ack(&self) -> bool {
        self.unasked + 1 >= ACK_EVERY.min(self.window / 2)
            || self.packets + 1 >= self.window
            || self.share.sends_singly()
    }

    /// Whether the last packet asked for an ACK, so that all will be acknowledged with nothing more
    /// sent.
    pub fn has_asked(&self) -> bool {
        self.unasked == 0
    }

    pub fn push(&mut self, sent: Sent, asks: bool, congestion: &mut Congestion) {
        self.has_progressed |= self.sent.is_empty() && !self.has_retransmitted;
        self.unasked = if asks { 0 } else { self.unasked + 1 };
        self.fetches += u32::from(sent.tag.kind().fetches());
        self.packets += sent.packets;
        congestion.on_sent(&mut self.share, sent.cost);
        let end = sent.at.route.psn().plus(sent.packets);
        if distance(self.highest, end) < HALF {
            (self.highest, self.last_begun) = (end, None);
        }
        self.sent.push_back(sent);
    }

    pub fn oldest(&self) -> Option<Sent> {
        self.sent.front().copied()
    }

    /// How many outstanding PSNs come before this one, if it has been sent and not acknowledged.
    pub fn before(&self, psn: Psn) -> Option<u32> {
        let oldest = self.oldest()?.at.route.psn();
        let before = distance(oldest, psn);
        (before < distance(oldest, self.highest)).then_some(before)
    }

    /// Whether this PSN has been sent before, and is to be sent again from `next` on.
    pub fn will_resend(&self, next: Psn, psn: Psn) -> bool {
        self.has_retransmitted && distance(next, psn) < distance(next, self.highest)
    }

    /// The oldest PSN has been acknowledged. For a READ, its response has brought `bytes`.
    pub fn advance(&mut self, bytes: u16, congestion: &mut Congestion) {
        let Some(oldest) = self.sent.front_mut() else { return };
        self.singles_end.take_if(|end| *end == oldest.at.route.psn().plus(1));
        oldest.packets -= 1;
        congestion.on_progress(&mut self.share, if oldest.packets == 0 { oldest.cost } else { 0 });
        if oldest.packets == 0 {
            self.fetches -= u32::from(oldest.tag.kind().fetches());
            self.sent.pop_front();
        } else {
            oldest.tag.set_length(oldest.tag.length() - bytes);
            (oldest.at.route, oldest.at.offset) =
                (oldest.at.route.plus(1), oldest.at.offset + u32::from(bytes));
        }
        self.packets -= 1;
        (self.has_progressed, self.has_retransmitted, self.answered) =
            (true, false, self.answered + 1);
        if self.answered >= self.window {
            (self.answered, self.window) = (0, (self.window + 2).min(WIDEST));
        }
    }

    /// A packet has been lost, perhaps because the peer's socket was full.
    pub fn on_loss(&mut self) {
        self.last_begun = self.last_begun.or(self.sent.back().map(|sent| sent.at.wqe.slot()));
        (self.window, self.answered) = ((self.window / 2).max(NARROWEST), 0);
    }

    /// Forgets its outstanding packets.
    pub fn clear(&mut self, congestion: &mut Congestion) {
        self.sent.clear();
        (self.packets, self.fetches, self.unasked) = (0, 0, 0);
        congestion.release(&mut self.share);
    }
}
