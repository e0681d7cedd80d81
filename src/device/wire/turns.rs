//! Giving turns to the QPs that are queued for a [congestion window](super::congestion).

use super::congestion::{Turn, WindowId};
use crate::device::engine::Engine;
use std::time::Instant;

impl Engine {
    /// Lets queued QPs fill each window in which room has been made.
    pub(super) fn serve_queues(&mut self) {
        while let Some(window) = self.cx.congestion.next_ready() {
            while self.give_turn(window, Turn::Offered) == Some(true) {}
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
        let qp = id.find_flight(&mut self.qps);
        let Some(qp) = qp.and_then(|qp| qp.flight().share.is_queued_for(window).then_some(qp))
        else {
            return Some(true);
        };
        qp.flight().share.begin_turn(turn);
        qp.go_on(&mut self.lanes, &mut self.cx);
        let share = &mut qp.flight().share;
        share.turn = None;
        Some(!share.is_queued_for(window))
    }
}
