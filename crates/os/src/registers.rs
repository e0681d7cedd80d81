//! The registers through which a driver's doorbells reach the device.

use super::sync::{AtomicBool, AtomicU32, AtomicU64};
use bnxt_re_hw::Doorbell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use volatile_register::RW;

/// A doorbell that the device acts on at once, in the thread that rings it. It has one owner.
pub struct DoorbellRegister(RW<u64>);

static_assertions::assert_not_impl_any!(DoorbellRegister: Sync);

impl DoorbellRegister {
    /// Stores a doorbell.
    #[inline(always)]
    pub fn write(&self, doorbell: Doorbell) {
        // SAFETY: the register is plain memory, so a store has no other effect.
        unsafe { self.0.write(doorbell.into_bits()) }
    }

    /// The doorbell last stored.
    #[inline(always)]
    pub fn read(&self) -> Doorbell {
        Doorbell::from_bits(self.0.read())
    }
}

impl Default for DoorbellRegister {
    #[inline(always)]
    fn default() -> Self {
        // SAFETY: `RW<u64>` is a cell around an integer, for which zero is valid.
        Self(unsafe { std::mem::zeroed() })
    }
}

/// The registers of an RQ, SRQ or CQ. Threads race on them, so they are atomics.
///
/// These queues' doorbells only say that there is more room. They are latched, and the device
/// looks when it has used up the room that it knew of.
#[derive(Debug, Default)]
pub struct QueueRegisters {
    doorbell: AtomicU64,
    toggle: AtomicU32,
    watched: AtomicBool,
    wants_prompt: AtomicBool,
    prompt: AtomicBool,
}

impl QueueRegisters {
    /// Stores a doorbell, after the ring accesses that it announces.
    #[inline(always)]
    pub fn ring(&self, doorbell: Doorbell) {
        self.doorbell.store(doorbell.into_bits(), Release);
    }

    /// The doorbell last stored.
    #[inline(always)]
    pub fn latched(&self) -> Doorbell {
        Doorbell::from_bits(self.doorbell.load(Acquire))
    }

    /// Asks for each of this queue's doorbells to be delivered. The device then latches them.
    pub fn watch(&self) {
        self.watched.store(true, Relaxed);
    }

    /// Whether the device wants each doorbell delivered.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    /// Asks for a CQ's doorbell for each CQE, just before the program gets its completion.
    pub fn ask_to_be_prompt(&self) {
        self.wants_prompt.store(true, Relaxed);
    }

    /// Promises that, if the device has asked for it.
    pub fn be_prompt_if_asked(&self) {
        self.prompt.store(self.wants_prompt.load(Relaxed), Relaxed);
    }

    /// Whether the driver has promised that.
    pub fn is_prompt(&self) -> bool {
        self.prompt.load(Relaxed)
    }

    /// The two bits that an arming doorbell echoes.
    pub fn toggle(&self) -> u8 {
        (self.toggle.load(Relaxed) & 3) as u8
    }

    /// Sets the toggle, as Thor2 does with each event.
    pub fn set_toggle(&self, toggle: u8) {
        self.toggle.store(toggle.into(), Relaxed);
    }
}
