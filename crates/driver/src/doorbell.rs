//! Ringing doorbells.

use super::raw::DeviceRef;
use bnxt_re_backend::DoorbellPage;
use bnxt_re_hw::Doorbell;
use bnxt_re_os::{DoorbellRegister, QueueRegisters};

/// Rings a doorbell on which the device acts at once, in this thread.
#[inline]
pub fn deliver(device: &(impl DoorbellPage + ?Sized), doorbell: Doorbell) {
    let register = DoorbellRegister::default();
    register.write(doorbell);
    device.doorbell(&register);
}

/// Stores a doorbell in the queue's register, which the device reads when it runs out of entries.
/// If the device watches that register, the doorbell is delivered instead.
#[inline]
pub fn latch(device: &DeviceRef, registers: &QueueRegisters, doorbell: Doorbell) {
    if registers.is_watched() {
        std::hint::cold_path();
        return deliver(&**device, doorbell);
    }
    registers.ring(doorbell);
}
