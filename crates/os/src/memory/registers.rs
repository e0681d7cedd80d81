//! The registers through which a driver's doorbells reach the device.

use crate::sync::{AtomicBool, AtomicU32, AtomicU64};
use bnxt_re_hw::Doorbell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use volatile_register::RW;

/// A send queue's doorbell register. The device handles it at once, in the thread that rings it. It
/// has one owner.
pub struct DoorbellRegister(RW<u64>);

static_assertions::assert_not_impl_any!(DoorbellRegister: Sync);

impl DoorbellRegister {
    /// Stores a doorbell.
    #[inline]
    pub fn write(&self, doorbell: Doorbell) {
        // SAFETY: the register is plain memory, so a store has no other effect.
        unsafe { self.0.write(doorbell.into_bits()) }
    }

    /// The doorbell last stored.
    #[inline]
    pub fn read(&self) -> Doorbell {
        Doorbell::from_bits(self.0.read())
    }
}

impl Default for DoorbellRegister {
    #[inline]
    fn default() -> Self {
        // SAFETY: `RW<u64>` is a cell around an integer, for which zero is valid.
        Self(unsafe { std::mem::zeroed() })
    }
}

/// The registers of an RQ, SRQ or CQ. Threads race on them, so they are atomics.
///
/// These queues' doorbells only announce free space. They are latched, and the device reads the
/// register when it has used up the space that it knew of.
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
    #[inline]
    pub fn ring(&self, doorbell: Doorbell) {
        self.doorbell.store(doorbell.into_bits(), Release);
    }

    /// The doorbell last stored.
    #[inline]
    pub fn latched(&self) -> Doorbell {
        Doorbell::from_bits(self.doorbell.load(Acquire))
    }

    /// Device: asks the driver to deliver each doorbell by a call, for diagnostics. The device then
    /// latches it.
    pub fn watch(&self) {
        self.watched.store(true, Relaxed);
    }

    /// Whether the device wants each doorbell delivered.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    /// Device: asks the driver to ring the CQ doorbell for each CQE, just before the program gets
    /// that completion.
    pub fn request_doorbell_per_cqe(&self) {
        self.wants_prompt.store(true, Relaxed);
    }

    /// Driver: agrees to ring for each CQE, if the device has asked.
    pub fn agree_to_doorbell_per_cqe(&self) {
        self.prompt.store(self.wants_prompt.load(Relaxed), Relaxed);
    }

    /// Whether the driver rings for each CQE.
    pub fn rings_per_cqe(&self) -> bool {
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
