//! Copies of the raw words in the queues, for tools that show what the driver and the NIC exchange.
//!
//! [`hw`](crate::hw) decodes them. Each call fails on a real device.

use super::{CompletionQueue, QueuePair};
use bnxt_re_backend::Result;
use bnxt_re_hw::{Cqe, Doorbell, SLOT_BYTES};

const QUEUES: &str = "queues that can be inspected";

/// The doorbell that announces all that has been posted to a QP's send queue.
pub fn send_doorbell(qp: &QueuePair) -> Result<Doorbell> {
    Ok(qp.driver.emulated(QUEUES)?.send.doorbell())
}

/// `N` words of a QP's send queue, from the start of a 16-byte slot.
///
/// # Panics
/// If the words are outside the queue.
pub fn send_words<const N: usize>(qp: &QueuePair, slot: u32) -> Result<[u64; N]> {
    Ok(qp.driver.emulated(QUEUES)?.send.ring().load(slot as usize * SLOT_BYTES as usize / 8))
}

/// The index of the CQE that the next poll will read.
pub fn next_cqe_index(cq: &CompletionQueue) -> Result<u32> {
    Ok(cq.0.emulated(QUEUES)?.ring().1)
}

/// The words of a CQE. One that the NIC is writing may be torn.
///
/// # Panics
/// If the index is outside the queue.
pub fn cqe_words(cq: &CompletionQueue, index: u32) -> Result<[u64; Cqe::WORDS]> {
    Ok(cq.0.emulated(QUEUES)?.ring().0.load(index as usize * Cqe::WORDS))
}
