//! Showing a request's WQE, doorbell and CQE, read back from the queues.

use bnxt_re::hw::{Cqe, HEADER_SLOTS, SLOT_BYTES, STATIC_SLOTS, SendHeader, Sge};
use bnxt_re::{Profile, QueuePair, inspect};
use std::io::{self, Write};

const SLOT_WORDS: usize = SLOT_BYTES as usize / 8;

/// Where a QP's next WQE and next CQE will be.
pub struct Positions {
    slot: u32,
    cqe: u32,
}

/// A doorbell counts slots where WQEs vary in size, and otherwise whole WQEs.
fn slots_per_index(chip: Profile) -> u32 {
    if chip.is_variable() { 1 } else { STATIC_SLOTS }
}

impl Positions {
    pub fn of(qp: &QueuePair) -> bnxt_re::Result<Self> {
        let index = inspect::send_doorbell(qp)?.index();
        let cqe = inspect::next_cqe_index(qp.send_cq())?;
        Ok(Self { slot: index * slots_per_index(qp.pd().device().profile()?), cqe })
    }

    /// Shows the one request, with one scatter entry, that has been posted and completed since.
    pub fn show_request(&self, qp: &QueuePair, out: &mut impl Write) -> io::Result<()> {
        let slot = self.slot;
        let header = inspect::send_words(qp, slot)?;
        let entry = inspect::send_words(qp, slot + HEADER_SLOTS)?;
        writeln!(out, "\n  1. The driver writes a WQE at slot {slot} of the send queue.")?;
        dump(&header, out)?;
        dump(&entry, out)?;
        writeln!(out, "     {}\n     from {}", SendHeader(header), Sge::from_words(entry))?;

        let doorbell = inspect::send_doorbell(qp)?;
        writeln!(out, "\n  2. It rings the doorbell, and the NIC fetches the WQE.")?;
        dump(&[doorbell.into_bits().to_le()], out)?;
        writeln!(out, "     {doorbell}")?;

        let cqe = inspect::cqe_words(qp.send_cq(), self.cqe)?;
        writeln!(out, "\n  3. The target accepts it, and the NIC writes CQE {}.", self.cqe)?;
        dump(&cqe, out)?;
        writeln!(out, "     {}", Cqe::from_words(cqe))
    }
}

/// Prints words as their bytes in memory, a slot to a line.
fn dump(words: &[u64], out: &mut impl Write) -> io::Result<()> {
    let hex = |word: &u64| word.to_ne_bytes().map(|byte| format!("{byte:02x}")).join(" ");
    words.chunks(SLOT_WORDS).try_for_each(|slot| {
        writeln!(out, "       {}", slot.iter().map(hex).collect::<Vec<_>>().join("  "))
    })
}
