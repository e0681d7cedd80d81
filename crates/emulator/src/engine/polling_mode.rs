//! Who runs an engine: the program's polls, or the progress thread.
//!
//! Polls that keep finding work put a role into *polling mode*, and peers then stop waking the
//! progress thread for it. That thread ends polling mode when a tick passes with no poll.

use super::Engine;
use crate::links::Role;
use crate::transport::shm::NeedWakeup;
use bnxt_re_os::sync::tuning::{FIRST_POLLS, TICK};

/// For each role, the useful polls still needed to enter polling mode. At zero, peers also stop
/// fencing.
pub struct PollingMode([u8; 2]);

impl PollingMode {
    pub fn new() -> Self {
        Self([FIRST_POLLS; 2])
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
            self.links.waker.set_polling(role, true);
            self.cx.common.watchdog.start(TICK);
            self.suppress_wakeups(role);
        }
    }

    /// Enters polling mode now, for a waiter. Peers keep their fences until polls have been useful,
    /// so that the waiter can soon sleep again without a `membarrier`.
    pub fn begin_polling(&mut self) {
        for role in Role::BOTH {
            if !self.links.waker.is_polling(role) {
                self.links.waker.set_polling(role, true);
                self.links.need_wakeup_flags(role).for_each(NeedWakeup::announce_awake);
                self.cx.common.watchdog.start(TICK);
            }
        }
    }

    /// Leaves polling mode until after `polls` useful polls, and says whether either role was in it.
    /// If so, [`Self::request_wakeups`] must follow.
    pub fn leave_polling_mode(&mut self, polls: u8) -> bool {
        let was_polling = self.links.waker.is_polling_any();
        Role::BOTH.into_iter().for_each(|role| self.links.waker.set_polling(role, false));
        self.polling_mode.0 = [polls; 2];
        self.end_idle_time();
        self.send_delayed_ack();
        self.stop_deferring();
        was_polling
    }

    pub fn stop_deferring(&mut self) {
        self.links.deferred.is_allowed = false;
        self.links.send_deferred_wakeups(self.cx.common.barrier);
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
        let roles = Role::BOTH.into_iter().filter(|&role| !self.links.waker.is_polling(role));
        let flags = roles.flat_map(|role| self.links.need_wakeup_flags(role));
        let heavy = flags.fold(false, |heavy, flag| heavy | flag.request_wakeup());
        NeedWakeup::fence_before_sleep(self.cx.common.barrier, heavy);
        if !self.links.waker.is_polling_any() {
            self.await_packets();
        }
        self.count_cross_memory_writes();
        self.run()
    }
}
