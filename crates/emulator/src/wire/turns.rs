//! Giving turns to the QPs that are queued for a [congestion window](super::congestion).

use super::congestion::{Turn, WindowId};
use super::send_window::HALF;
use crate::engine::Engine;
use crate::links::Sender;
use crate::transport::roce::{Header, Operation};
use bnxt_re_hw::WqeType;
use std::time::Instant;

impl Engine {
    /// Lets queued QPs fill each window in which room has been made.
    pub(super) fn serve_queues(&mut self) {
        for id in self.cx.congestion.advance_epochs() {
            self.send_marker(id);
        }
        while let Some(window) = self.cx.congestion.next_ready() {
            while self.give_turn(window, Turn::Offered) == Some(true) {}
        }
    }

    /// Has a QP with nothing outstanding send a WRITE of no bytes, as a duplicate. Its PSN is far
    /// back, so that a responder which has since been connected anew is not expecting it.
    fn send_marker(&mut self, id: Sender) {
        let Some(qp) = id.find_send_window(&mut self.qps).filter(|qp| qp.sq.open) else { return };
        if qp.send_window().oldest().is_none() {
            let (write, old) = (WqeType::RDMA_WRITE, qp.sq.next.route.psn().plus(HALF + HALF / 2));
            let header = Header::only(Operation::Request(write), qp.peer(), old);
            let (slot, send_window) = (qp.slot as usize, qp.send_window());
            self.cx.congestion.on_marker_sent(&mut send_window.share);
            let way = send_window.way;
            self.send_bare(slot, &Header { ack_request: true, ..header }, way);
        }
    }

    /// Acts on the windows' timer.
    pub fn on_congestion_alarm(&mut self, now: Instant) {
        for (window, count) in self.cx.congestion.on_alarm(now, &mut self.cx.timers) {
            (0..count).for_each(|_| _ = self.give_turn(window, Turn::Probe));
        }
        self.serve_queues();
    }

    /// Lets the first QP of a queue send, if there is one, and says whether it left any room.
    fn give_turn(&mut self, window: WindowId, turn: Turn) -> Option<bool> {
        let id = self.cx.congestion.dequeue(window)?;
        self.make_room();
        let qp = id.find_send_window(&mut self.qps);
        let Some(qp) = qp.and_then(|qp| qp.send_window().share.is_queued_for(window).then_some(qp))
        else {
            return Some(true);
        };
        qp.send_window().share.begin_turn(turn);
        qp.go_on(&mut self.links, &mut self.cx);
        let share = &mut qp.send_window().share;
        share.turn = None;
        Some(!share.is_queued_for(window))
    }
}
