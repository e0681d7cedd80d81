//! One process's queues and memory: their set-up, and the checks outside the timed loops.

use super::case::{Case, Memory, Operation};
use super::payload::{self, SLOTS, SMALL};
use crate::pair::Partner;
use anyhow::{Result, ensure};
use bnxt_re::{Access, Buffer, CompletionQueue, Device, QueuePair, Region, RemoteAddress};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

/// Requests that each work queue holds.
pub const DEPTH: u32 = 256;
const SMALL_RECEIVES: usize = 128;
/// A stream keeps about this much in flight, which stays in the cache.
const BYTES_IN_FLIGHT: usize = 128 << 10;
/// Beyond this size, a second message in flight gains nothing for its memory.
const HUGE: usize = 64 << 20;

/// The two ways in which requests are timed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// One at a time.
    Latency,
    /// As many as the queue takes.
    Rate,
}

/// A mode's region, and the other process's.
struct Area {
    own: Region,
    theirs: RemoteAddress,
}

pub struct Queues {
    pub case: Case,
    pub is_initiator: bool,
    pub qp: QueuePair,
    pub send_cq: CompletionQueue,
    pub recv_cq: CompletionQueue,
    /// Buffers that are not posted.
    pub spare: Vec<Buffer>,
    /// Send completions that are still to come.
    pub pending: usize,
    /// The numbers of the messages between one full check and the next.
    pub batch: Range<u64>,
    pub mode: Mode,
    /// The last large SEND of the batch, kept for the full check.
    pub last_received: Option<Buffer>,
    areas: [Area; 2],
    _idle: Vec<QueuePair>,
}

impl Case {
    /// Requests with buffers that a stream keeps in flight.
    fn window(&self) -> usize {
        // A request on device memory is done when its post returns.
        match self.memory == Memory::Device || self.size > HUGE {
            true => 1,
            false => (BYTES_IN_FLIGHT / self.size).clamp(2, 64),
        }
    }

    /// Whether each message of a batch has its own slot in the target's region.
    pub fn has_slots(&self, mode: Mode) -> bool {
        let is_streamed_write = self.operation == Operation::Write && mode == Mode::Rate;
        self.size <= SMALL && (is_streamed_write || self.operation == Operation::Read)
    }
}

impl Queues {
    pub fn connect(case: Case, device: &Device, partner: &mut Partner) -> Result<Self> {
        let pd = device.alloc_pd()?;
        let (send_cq, recv_cq) = (device.create_cq(2 * DEPTH)?, device.create_cq(2 * DEPTH)?);
        let shape = pd.qp().depth(DEPTH, DEPTH).send_cq(&send_cq).recv_cq(&recv_cq);
        let mut qps = (0..=case.idle_qps).map(|_| shape.rc()).collect::<Result<Vec<_>, _>>()?;
        // The warm-up may be one long message, and no buffer's page faults are to be timed.
        let buffers = |count| -> Result<Vec<Buffer>> {
            let mut buffers = pd.buffers(count, case.size)?;
            buffers.iter_mut().for_each(|buffer| buffer.fill(0));
            Ok(buffers)
        };
        if case.operation == Operation::Send {
            let receives = if case.size <= SMALL { SMALL_RECEIVES } else { case.window() };
            for buffer in buffers(receives)? {
                qps[0].post_recv(0, buffer)?;
            }
        }
        partner.connect(&mut qps)?;
        let mut area = |mode| -> Result<Area> {
            let places = if case.has_slots(mode) { SLOTS } else { 1 };
            let len = (places * case.size).next_multiple_of(8);
            let own = match case.memory {
                Memory::Ordinary => pd.region(len, Access::REMOTE)?,
                Memory::Device => pd.shared_region(len, Access::REMOTE)?,
            };
            Ok(Area { theirs: partner.exchange(&own.remote())?, own })
        };
        Ok(Self {
            areas: [area(Mode::Latency)?, area(Mode::Rate)?],
            case,
            is_initiator: partner.is_first,
            qp: qps.swap_remove(0),
            send_cq,
            recv_cq,
            spare: buffers(case.window())?,
            pending: 0,
            batch: 0..0,
            mode: Mode::Latency,
            last_received: None,
            _idle: qps,
        })
    }

    /// This process's region.
    pub fn region(&self) -> &Region {
        &self.areas[self.mode as usize].own
    }

    /// Where messages start in a region. A single message is aligned to end on a word, which a
    /// WRITE stores last.
    pub fn offset(&self) -> usize {
        if self.case.has_slots(self.mode) { 0 } else { self.case.size.wrapping_neg() % 8 }
    }

    /// Where messages start in the other process's region.
    pub fn remote(&self) -> RemoteAddress {
        self.areas[self.mode as usize].theirs.at(self.offset())
    }

    fn transmits(&self) -> bool {
        self.case.operation.is_ping_pong() && (self.is_initiator || self.mode == Mode::Latency)
    }

    /// Fills the source buffers, or the region that is to be read, with a batch's data.
    pub fn prepare(&mut self, mode: Mode, batch: Range<u64>) {
        (self.mode, self.batch) = (mode, batch);
        if self.case.operation == Operation::Read && !self.is_initiator {
            self.region().write(self.offset(), &payload::image(self.case.size, &self.batch));
        } else if self.case.size > SMALL && self.transmits() {
            self.spare.iter_mut().for_each(|buffer| payload::fill_large(buffer, &self.batch));
        }
    }

    /// Compares every byte that the batch has left in this process.
    pub fn verify(&mut self) -> Result<()> {
        let (size, last) = (self.case.size, self.batch.end - 1);
        let image = || payload::image(size, &self.batch);
        let is_right = match self.case.operation {
            Operation::Send => self.last_received.as_ref().is_none_or(|got| **got == image()),
            Operation::Write if !self.is_initiator || self.mode == Mode::Latency => {
                let is_overwritten = size <= SMALL && self.mode == Mode::Latency;
                let expected =
                    if is_overwritten { payload::image(size, &(last..last + 1)) } else { image() };
                let mut got = vec![0; expected.len()];
                self.region().read(self.offset(), &mut got);
                got == expected
            }
            Operation::Read if self.is_initiator && size > SMALL => {
                self.spare.last().is_some_and(|got| **got == image())
            }
            Operation::Cas | Operation::Faa if !self.is_initiator => {
                self.region().word(0).load(Acquire) == last
            }
            // Nothing arrived here, or the timed loop checked all of it.
            _ => true,
        };
        ensure!(is_right, "{}: messages {:?} left the wrong data", self.case, self.batch);
        if let Some(buffer) = self.last_received.take() {
            self.qp.post_recv(0, buffer)?;
        }
        Ok(())
    }
}
