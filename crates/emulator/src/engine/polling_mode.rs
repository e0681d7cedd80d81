//! Who runs an engine: the program's polls, or the progress thread.
//!
//! Polls that keep finding work put a role into *polling mode*, and peers then stop waking the
//! progress thread for it. That thread ends polling mode when a tick passes with no poll.

use super::Engine;
use crate::links::{Role, Wake};
use crate::transport::shm::NeedWakeup;

/// For each role, the useful polls still needed to enter polling mode. Zero means that it is in it.
pub struct PollingMode([u8; 2]);

impl PollingMode {
    /// The polls needed after polling mode has expired.
    pub const AFTER_EXPIRY: u8 = 2;
    /// The same after it has kept a packet waiting, since a peer on another host cannot end it.
    pub const AFTER_NEGLECT: u8 = u8::MAX;
    /// The same after a CQ has been armed, since the program is probably about to sleep.
    const AFTER_ARMING: u8 = 16;

    pub fn new() -> Self {
        Self([Self::AFTER_EXPIRY; 2])
    }

    #[inline]
    fn is_on(&self, role: Role) -> bool {
        self.0[role as usize] == 0
    }
}

impl Engine {
    /// Counts a poll that has collected responses, or served requests, towards polling mode.
    #[inline]
    pub fn count_useful_poll(&mut self, collected: bool, served: bool) {
        if collected && !self.polling_mode.is_on(Role::Requester) {
            self.approach_polling_mode(Role::Requester);
        }
        if served && !self.polling_mode.is_on(Role::Responder) {
            self.approach_polling_mode(Role::Responder);
        }
    }

    #[cold]
    fn approach_polling_mode(&mut self, role: Role) {
        self.polling_mode.0[role as usize] -= 1;
        if self.polling_mode.is_on(role) {
            let was_ticking = self.links.waker.is_polling_any();
            self.links.waker.set_polling(role, true);
            if !was_ticking {
                self.links.waker.wake(Wake::TICK);
            }
            self.suppress_wakeups(role);
        }
    }

    /// Enters polling mode now, unless it has lately kept a packet waiting. The caller must leave
    /// it before it sleeps.
    pub fn enter_polling_mode(&mut self) {
        let needed = &mut self.polling_mode.0;
        *needed = needed.map(|it| if it > PollingMode::AFTER_ARMING { it } else { it.min(1) });
        self.count_useful_poll(true, true);
    }

    /// Leaves polling mode until after `polls` useful polls, and says whether either role was in it.
    /// If so, [`Self::request_wakeups`] must follow.
    pub fn leave_polling_mode(&mut self, polls: u8) -> bool {
        Role::BOTH.into_iter().for_each(|role| self.links.waker.set_polling(role, false));
        std::mem::replace(&mut self.polling_mode.0, [polls; 2]).contains(&0)
    }

    /// Tells peers that they need not wake anyone for this role.
    pub fn suppress_wakeups(&self, role: Role) {
        self.links
            .need_wakeup_flags(role)
            .for_each(|flag| flag.announce_polling(self.cx.common.barrier));
    }

    /// Asks peers to wake the progress thread for each role that is not in polling mode, and then
    /// looks once more. If that finds work there may be more, and the caller must come back.
    pub fn request_wakeups(&mut self) -> bool {
        let roles = Role::BOTH.into_iter().filter(|&role| !self.polling_mode.is_on(role));
        let flags = roles.flat_map(|role| self.links.need_wakeup_flags(role));
        let heavy = flags.fold(false, |heavy, flag| heavy | flag.request_wakeup());
        NeedWakeup::fence_before_sleep(self.cx.common.barrier, heavy);
        if !self.links.waker.is_polling_any() {
            self.await_packets();
        }
        self.count_cross_memory_writes();
        self.run()
    }

    /// Hands the engine to the progress thread, since the program may be about to sleep.
    pub fn enter_interrupt_mode(&mut self) {
        if self.leave_polling_mode(PollingMode::AFTER_ARMING)
            && self.request_wakeups()
            && self.run()
        {
            self.links.waker.wake(Wake::TAKE_OVER);
        }
    }
}
