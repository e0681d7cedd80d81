//! Ringing doorbells.

use super::raw::Device;
use bnxt_re_backend::DoorbellPage;
use bnxt_re_hw::Doorbell;
use bnxt_re_os::{DoorbellRegister, QueueRegisters};

/// Has the device act on a doorbell now.
#[inline(always)]
pub fn deliver(device: &(impl DoorbellPage + ?Sized), doorbell: Doorbell) {
    let register = DoorbellRegister::default();
    register.write(doorbell);
    device.doorbell(&register);
}

/// Leaves a doorbell for the device to find when it needs more room.
#[inline(always)]
pub fn latch(device: &Device, registers: &QueueRegisters, doorbell: Doorbell) {
    if registers.is_watched() {
        std::hint::cold_path();
        return deliver(&**device, doorbell);
    }
    registers.ring(doorbell);
}
