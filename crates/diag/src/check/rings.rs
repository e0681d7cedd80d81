//! Checks the rules of the queue formats that a card enforces and this device does not need.

use super::Mistake;
use super::report::Findings;
use bnxt_re_backend::{QpNum, QpSpec, Transport, WqeFault};
use bnxt_re_emulator::hooks::{Object, PostedReceive, PostedSend, QpView, Wqe};
use bnxt_re_hw::{Doorbell, HEADER_SLOTS, MsnEntry, PsnEntry, SLOT_BYTES, WqeFlags, WqeType};
use bnxt_re_os::Words;

/// Tracks the index and the epoch of one queue's doorbells.
pub struct DoorbellTracker {
    queue: Object,
    index: u32,
    /// `None` if either epoch is acceptable.
    epoch: Option<bool>,
}

impl DoorbellTracker {
    pub fn new(queue: Object) -> Self {
        Self { queue, index: 0, epoch: Some(false) }
    }

    /// Rewinds to index 0. Broadcom's provider keeps its epoch over a reset, and ours clears it.
    pub fn reset(&mut self) {
        (self.index, self.epoch) = (0, self.epoch.filter(|&epoch| !epoch));
    }

    /// Checks a doorbell for a ring of `size`, and returns how far the index has moved.
    pub fn advance(&mut self, doorbell: Doorbell, size: u32, findings: &mut Findings) -> u32 {
        let (queue, before, index) = (self.queue, self.index, doorbell.index());
        if index >= size {
            findings.error(Mistake::MalformedWqe, queue, || {
                format!("on {queue}, {} [{doorbell}]", WqeFault::Doorbell { index, size })
            });
            return 0;
        }
        let wraps = index < before;
        let epoch = self.epoch.map_or(doorbell.epoch(), |epoch| epoch ^ wraps);
        // Providers that predate epochs do not set `valid` either.
        if doorbell.valid() && doorbell.epoch() != epoch {
            findings.error(Mistake::WrongEpoch, queue, || {
                format!(
                    "a doorbell of {queue} went from index {before} to {index} of {size} with \
                     epoch {}, where {} is right; it starts at 0 and flips at each wrap, and a \
                     card may drop the doorbell as stale [{doorbell}]",
                    u8::from(!epoch),
                    u8::from(epoch)
                )
            });
        }
        (self.index, self.epoch) = (index, Some(epoch));
        index + if wraps { size } else { 0 } - before
    }
}

/// The format violation, if any, in a send WQE of a valid size.
fn violation(wqe: &Wqe<'_>, transport: Transport) -> Option<String> {
    let (control, kind, length) = (wqe.header.control(), wqe.kind, wqe.header.length());
    let is_known = match transport {
        Transport::Ud => matches!(kind, WqeType::SEND | WqeType::SEND_WITH_IMM),
        _ => kind.is_send() || kind.is_write() || kind.fetches() || kind.is_local(),
    };
    if !is_known {
        return Some(WqeFault::Type { kind, transport }.to_string());
    }
    let unknown_flags = wqe.flags.bits() & !WqeFlags::all().bits();
    if unknown_flags != 0 {
        return Some(format!("flags {unknown_flags:#04x} have no meaning"));
    }
    if control.reserved != 0 {
        return Some(format!("byte 3 is {:#04x}, and must be 0", control.reserved));
    }
    if kind.is_local() {
        return None;
    }
    if !wqe.is_inline() {
        let total: u64 = wqe.entries().map(|sge| u64::from(sge.length.get())).sum();
        return (total != u64::from(length))
            .then(|| format!("its length is {length}, and its scatter entries add up to {total}"));
    }
    if kind.fetches() {
        return Some(WqeFault::Inline(kind).to_string());
    }
    let (size, needed) = (control.slots(), HEADER_SLOTS + length.div_ceil(SLOT_BYTES));
    // A driver may give a zero-length message one data slot.
    (size != needed && (length, size) != (0, needed + 1))
        .then(|| format!("its size is {size} slots, and {length} inline bytes make it {needed}"))
}

/// Returns whether a send WQE is well formed, and reports it if not.
pub fn check_send(qp: &QpView<'_>, posted: &PostedSend<'_>, findings: &mut Findings) -> bool {
    let QpView { number: qp, transport, .. } = *qp;
    let violation = match &posted.wqe {
        Ok(wqe) => {
            violation(wqe, transport).map(|violation| format!("{violation} [{}]", wqe.header))
        }
        Err(fault) => Some(fault.to_string()),
    };
    let Some(violation) = violation else { return true };
    findings.error(Mistake::MalformedWqe, Object::Qp(qp), || {
        format!("the send WQE at slot {} of QP {qp} is malformed: {violation}", posted.at.slot())
    });
    false
}

pub fn check_receive(queue: Object, posted: &PostedReceive<'_>, findings: &mut Findings) {
    let (PostedReceive { index, header, .. }, control) = (posted, posted.header.control);
    let violation = if control.kind != WqeType::RECEIVE {
        "its type must be 0x80"
    } else if posted.entries.is_none() {
        "its size must be 2 slots and one for each scatter entry, and fit the ring's entries"
    } else if control.flags.bits() != 0 || control.reserved != 0 {
        "bytes 1 and 3 must be 0"
    } else {
        return;
    };
    findings.error(Mistake::MalformedWqe, queue, || {
        format!("the receive WQE at index {index} of {queue} is malformed: {violation} [{header}]")
    });
}

/// An RC QP's PSN or MSN table, in which a card finds the WQE to retransmit.
pub struct PsnTable {
    words: Words,
    is_msn: bool,
    next_msn: usize,
    /// The MSN position before a reset, from which Broadcom's provider continues.
    old_msn: Option<usize>,
    was_reset: bool,
    is_used: bool,
    /// The last doorbell lacked `valid`. Such providers do not rewind the PSN table at a reset.
    pub is_old_provider: bool,
}

impl PsnTable {
    /// The QP's table, if its send ring has room for one.
    pub fn of(spec: &QpSpec) -> Option<Self> {
        let geometry = spec.send_geometry;
        let (start, is_msn) = (2 * geometry.slots as usize, geometry.variable);
        // The position in an MSN table wraps at half the table's size.
        let length = (geometry.words() - start) / if is_msn { 2 } else { 1 };
        if spec.transport != Transport::Rc || geometry.words() > spec.send_ring.all().len() {
            return None;
        }
        let words = spec.send_ring.part(start, length);
        let (next_msn, old_msn, was_reset, is_used, is_old_provider) = Default::default();
        Some(Self { words, is_msn, next_msn, old_msn, was_reset, is_used, is_old_provider })
    }

    pub fn reset(&mut self) {
        self.old_msn = self.old_msn.or(Some(std::mem::take(&mut self.next_msn)));
        self.was_reset = self.is_used;
    }

    /// Moves past one WQE's entry.
    pub fn advance(&mut self) {
        self.is_used = true;
        self.next_msn = (self.next_msn + 1) % self.words.all().len();
    }

    /// Checks that a WQE's entry has the right PSNs.
    pub fn check(&mut self, qp: QpNum, posted: &PostedSend<'_>, findings: &mut Findings) {
        let (first, next, slot) = (posted.psn, posted.next_psn, posted.at.slot());
        let mut report = |table: &str, at: usize, found: String, expected: String| {
            findings.error(Mistake::WrongTableEntry, Object::Qp(qp), || {
                format!(
                    "{table} entry {at} of QP {qp} says first PSN {found}, and its WQE has first \
                     PSN {expected}; a card would resend the wrong packets"
                )
            });
        };
        let word = |at| u64::from_le(self.words.load::<1>(at)[0]);
        if self.is_msn {
            let expected = MsnEntry::of(first, next, slot as u16);
            let entry = |at| MsnEntry::from_bits(word(at));
            let old = self.old_msn.take().filter(|&old| entry(old) == expected);
            self.next_msn = old.unwrap_or(self.next_msn);
            let it = entry(self.next_msn);
            if it != expected {
                let found = format!("{}, next {} and slot {}", it.first(), it.next(), it.start());
                let expected = format!("{first}, next {next} and slot {slot}");
                report("MSN", self.next_msn, found, expected);
            }
        } else if !(self.is_old_provider && self.was_reset) {
            let at = slot as usize / bnxt_re_hw::STATIC_SLOTS as usize;
            let it = PsnEntry::from_bits(word(2 * at).into());
            if (it.first(), it.next()) != (first, next) {
                let found = format!("{} and next {}", it.first(), it.next());
                report("PSN", at, found, format!("{first} and next {next}"));
            }
        }
    }
}
