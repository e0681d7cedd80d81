//! The rules of the queue formats that a card holds a driver to, and that this device can do
//! without.

use crate::check::findings::{Findings, Mistake};
use bnxt_re_backend::{QpNum, QpSpec, Transport, WqeFault};
use bnxt_re_emulator::hooks::Wqe;
use bnxt_re_emulator::hooks::{Object, PostedReceive, PostedSend};
use bnxt_re_hw::{Doorbell, HEADER_SLOTS, MsnEntry, PsnEntry, SLOT_BYTES, WqeFlags, WqeType};
use bnxt_re_os::Words;

/// Follows one queue's doorbells round its ring.
pub struct Laps {
    index: u32,
    /// `None` if either will do.
    epoch: Option<bool>,
}

impl Laps {
    pub fn new() -> Self {
        Self { index: 0, epoch: Some(false) }
    }

    /// Starts again at index 0. Broadcom's provider keeps its epoch then, and ours does not.
    pub fn restart(&mut self) {
        *self = Self { index: 0, epoch: self.epoch.filter(|&epoch| !epoch) };
    }

    /// Says how far a doorbell has moved, in a ring of `size`.
    pub fn follow(
        &mut self,
        doorbell: Doorbell,
        size: u32,
        queue: Object,
        findings: &mut Findings,
    ) -> u32 {
        let (before, index) = (self.index, doorbell.index());
        if index >= size {
            findings.error(Mistake::MalformedWqe, queue, || {
                format!("on {queue}, {} [{doorbell}]", WqeFault::Doorbell { index, size })
            });
            return 0;
        }
        let wraps = index < before;
        let epoch = self.epoch.map_or(doorbell.epoch(), |epoch| epoch ^ wraps);
        // Providers from before there were epochs do not set `valid` either.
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

/// What is wrong with a send WQE that has a possible size.
fn flaw(wqe: &Wqe<'_>, transport: Transport) -> Option<String> {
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
        let held: u64 = wqe.entries().map(|sge| u64::from(sge.length.get())).sum();
        return (held != u64::from(length))
            .then(|| format!("its length is {length}, and its scatter entries add up to {held}"));
    }
    if kind.fetches() {
        return Some(WqeFault::Inline(kind).to_string());
    }
    let (size, needed) = (control.slots(), HEADER_SLOTS + length.div_ceil(SLOT_BYTES));
    // Drivers may give an empty message one slot of data.
    (size != needed && (length, size) != (0, needed + 1))
        .then(|| format!("its size is {size} slots, and {length} inline bytes make it {needed}"))
}

/// Says whether a send WQE is well formed.
pub fn check_send(
    qp: QpNum,
    transport: Transport,
    posted: &PostedSend<'_>,
    findings: &mut Findings,
) -> bool {
    let flaw = match &posted.wqe {
        Ok(wqe) => flaw(wqe, transport).map(|flaw| format!("{flaw} [{}]", wqe.header)),
        Err(fault) => Some(fault.to_string()),
    };
    let Some(flaw) = flaw else { return true };
    findings.error(Mistake::MalformedWqe, Object::Qp(qp), || {
        format!("the send WQE at slot {} of QP {qp} is malformed: {flaw}", posted.at.slot())
    });
    false
}

pub fn check_receive(queue: Object, posted: &PostedReceive<'_>, findings: &mut Findings) {
    let (PostedReceive { index, header, .. }, control) = (posted, posted.header.control);
    let flaw = if control.kind != WqeType::RECEIVE {
        "its type must be 0x80"
    } else if posted.entries.is_none() {
        "its size must be 2 slots and one for each scatter entry, and fit the ring's entries"
    } else if control.flags.bits() != 0 || control.reserved != 0 {
        "bytes 1 and 3 must be 0"
    } else {
        return;
    };
    findings.error(Mistake::MalformedWqe, queue, || {
        format!("the receive WQE at index {index} of {queue} is malformed: {flaw} [{header}]")
    });
}

/// An RC QP's PSN or MSN table, in which a card looks for the WQE to resend.
pub struct Table {
    words: Words,
    is_msn: bool,
    next_msn: usize,
    /// Where the MSN entries were before a reset. Broadcom's provider goes on from there.
    former_msn: Option<usize>,
    was_reset: bool,
    is_used: bool,
}

impl Table {
    /// The QP's table, if it has been given one.
    pub fn of(spec: &QpSpec) -> Option<Self> {
        let geometry = spec.send_geometry;
        let (start, is_msn) = (2 * geometry.slots as usize, geometry.variable);
        // The position in an MSN table wraps at half of it.
        let length = (geometry.words() - start) / if is_msn { 2 } else { 1 };
        (spec.transport == Transport::Rc && geometry.words() <= spec.send_ring.all().len()).then(
            || Self {
                words: spec.send_ring.part(start, length),
                is_msn,
                next_msn: 0,
                former_msn: None,
                was_reset: false,
                is_used: false,
            },
        )
    }

    pub fn reset(&mut self) {
        self.former_msn = self.former_msn.or(Some(std::mem::take(&mut self.next_msn)));
        self.was_reset = self.is_used;
    }

    /// Counts the entry of a WQE that will not be sent.
    pub fn skip(&mut self) {
        self.is_used = true;
        self.next_msn = (self.next_msn + 1) % self.words.all().len();
    }

    /// `is_current` is false for providers that do not rewind a PSN table at a reset.
    pub fn check(
        &mut self,
        qp: QpNum,
        posted: &PostedSend<'_>,
        is_current: bool,
        findings: &mut Findings,
    ) {
        let (first, next, slot) = (posted.psn, posted.next_psn, posted.at.slot());
        if self.is_msn {
            let right = MsnEntry::of(first, next, slot as u16);
            let entry = |at| MsnEntry::from_bits(u64::from_le(self.words.load::<1>(at)[0]));
            let former = self.former_msn.take().filter(|&former| entry(former) == right);
            let at = former.unwrap_or(self.next_msn);
            let found = entry(at);
            self.next_msn = at;
            if found != right {
                findings.error(Mistake::WrongTableEntry, Object::Qp(qp), || {
                    format!(
                        "MSN entry {at} of QP {qp} says first PSN {}, next {} and slot {}, and \
                         its WQE has first PSN {first}, next {next} and slot {slot}; a card \
                         would resend the wrong packets",
                        found.first(),
                        found.next(),
                        found.start()
                    )
                });
            }
        } else if is_current || !self.was_reset {
            let at = slot as usize / bnxt_re_hw::STATIC_SLOTS as usize;
            let found = PsnEntry::from_bits(u64::from_le(self.words.load::<1>(2 * at)[0]).into());
            if (found.first(), found.next()) != (first, next) {
                findings.error(Mistake::WrongTableEntry, Object::Qp(qp), || {
                    format!(
                        "PSN entry {at} of QP {qp} says first PSN {} and next {}, and its WQE \
                         has first PSN {first} and next {next}; a card would resend the wrong \
                         packets",
                        found.first(),
                        found.next()
                    )
                });
            }
        }
        self.skip();
    }
}
