//! The parts under the API's handles.

use super::{Buffers, CompletionQueue, Device, QueuePair};
use bnxt_re_driver::{Cq, Qp};
use bnxt_re_emulator::Nic;

/// The driver's side of a QP.
pub fn qp(qp: &QueuePair) -> &Qp<Buffers> {
    &qp.driver
}

/// The driver's side of a CQ.
pub fn cq(cq: &CompletionQueue) -> &Cq<Buffers> {
    cq.driver()
}

/// The NIC behind a device.
pub fn nic(device: &Device) -> &Nic {
    device.nic()
}
