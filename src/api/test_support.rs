//! The layers under the API's handles, for this project's tests. They may change in any release.
//!
//! Calls on them bypass the API's ownership rules.

use super::{Buffers, CompletionQueue, Device};

/// A host on a simulated network, for [`DeviceBuilder::host`](super::DeviceBuilder::host).
pub type SharedHost = std::sync::Arc<dyn bnxt_re_emulator::transport::roce::Host>;

/// The driver's side of a CQ.
pub fn cq(cq: &CompletionQueue) -> &bnxt_re_driver::Cq<Buffers> {
    &cq.0.emulated("this").unwrap().driver
}

/// The NIC behind a device.
pub fn nic(device: &Device) -> &bnxt_re_emulator::Nic {
    device.nic("this").unwrap()
}
