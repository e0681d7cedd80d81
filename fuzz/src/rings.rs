//! A driver's end of each kind of ring, with none of a driver's checks.

use crate::input::Input;
use bnxt_re::hw::{
    Cqe, Doorbell, DoorbellType, HEADER_SLOTS, Profile, ReceiveGeometry, STATIC_SLOTS, SendGeometry,
};
use bnxt_re_backend::{CqSpec, ReceiveRing};
use bnxt_re_os::Words;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// Writes words from `at`, wrapping at the ring's end.
pub fn write(ring: &Words, at: usize, words: &[u64]) {
    let ring = ring.all();
    (at..).zip(words).for_each(|(at, &word)| ring[at % ring.len()].store(word, Relaxed));
}

/// Damages one word of a ring, which the device may be reading.
pub fn scribble(ring: &Words, input: &mut Input) {
    let word = &ring.all()[usize::from(input.any::<u16>()) % ring.all().len()];
    word.store(damage(word.load(Relaxed), input), Relaxed);
}

/// Another word: a neighbour, one that differs in a byte, or any.
pub fn damage(word: u64, input: &mut Input) -> u64 {
    match input.below(3) {
        0 => word.wrapping_add_signed(input.any::<i8>().into()),
        1 => word ^ u64::from(input.any::<u8>()) << (8 * input.below(8)),
        _ => input.any(),
    }
}

pub struct SendRing {
    pub ring: Words,
    pub geometry: SendGeometry,
    /// The next free slot.
    pub tail: u32,
}

impl SendRing {
    /// Far smaller than a driver's, so that it soon wraps.
    pub fn new(profile: Profile) -> Self {
        let geometry = SendGeometry { variable: profile.is_variable(), slots: 64, widest: 8 };
        Self { ring: Words::private(geometry.words()).unwrap(), geometry, tail: 0 }
    }

    pub fn push(&mut self, wqe: &[u64]) {
        let SendGeometry { variable, slots, .. } = self.geometry;
        write(&self.ring.part(0, 2 * slots as usize), 2 * self.tail as usize, wqe);
        let stride = if variable { wqe.len() as u32 / 2 } else { STATIC_SLOTS };
        self.tail = (self.tail + stride) % slots;
    }

    pub fn doorbell(&self, id: u32) -> Doorbell {
        let index = if self.geometry.variable { self.tail } else { self.tail / STATIC_SLOTS };
        Doorbell::start(DoorbellType::SQ, id).with_index(index)
    }
}

pub struct Receives {
    pub spec: ReceiveRing,
    pub tail: u32,
}

impl Receives {
    pub fn new(entries_each: u32) -> Self {
        let geometry = ReceiveGeometry { entries: 6, entry_slots: HEADER_SLOTS + entries_each };
        let ring = Words::private(geometry.words()).unwrap();
        Self { spec: ReceiveRing { ring, geometry, registers: Arc::default() }, tail: 0 }
    }

    /// Writes a WQE, and latches its doorbell.
    pub fn push(&mut self, wqe: &[u64], start: Doorbell) -> Doorbell {
        let ReceiveGeometry { entries, entry_slots } = self.spec.geometry;
        write(&self.spec.ring, 2 * (self.tail * entry_slots) as usize, wqe);
        self.tail = (self.tail + 1) % entries;
        let doorbell = start.with_index(self.tail);
        self.spec.registers.ring(doorbell);
        doorbell
    }
}

/// A completion ring, and the next entry to read.
pub struct Completions {
    pub spec: CqSpec,
    at: Doorbell,
}

impl Completions {
    pub fn new(spec: CqSpec) -> Self {
        Self { spec, at: Doorbell::new() }
    }

    pub fn entries(&self) -> u32 {
        (self.spec.ring.all().len() / Cqe::WORDS) as u32
    }

    pub fn read(&mut self) -> Option<Cqe> {
        let words = self.spec.ring.group(Cqe::WORDS * self.at.index() as usize);
        let control = words[Cqe::WORDS - 1].load(Acquire);
        let [a, b, c, _] = words.each_ref().map(|word| word.load(Relaxed));
        let cqe = Cqe::from_words([a, b, c, control]);
        (cqe.control.phase() != self.at.epoch()).then(|| {
            self.at = self.at.advanced(1, self.entries());
            self.spec.registers.ring(self.at);
            cqe
        })
    }
}
