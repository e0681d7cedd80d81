//! The value by which a CQE names its QP.

use super::Token;
use super::retire::Attached;
use crate::control::Side;
use slab::Slab;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PLACE_BITS: u32 = 20;

/// A QP's places in the tables of its two CQs, and a serial number. Unlike a pointer, any
/// value can be looked up safely. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    /// What a table entry holds until its QP exists. No place matches it.
    pub const PENDING: Self = Self(u64::MAX);

    pub fn new(send_place: usize, receive_place: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Relaxed) << 1 | 1;
        Self(send_place as u64 | (receive_place as u64) << PLACE_BITS | serial << (2 * PLACE_BITS))
    }

    #[inline(always)]
    pub fn place(self, side: Side) -> usize {
        (self.0 >> (PLACE_BITS * side as u32)) as usize & ((1 << PLACE_BITS) - 1)
    }

    #[inline(always)]
    pub fn find<T: Token>(
        self,
        side: Side,
        qps: &mut Slab<Attached<T>>,
    ) -> Option<&mut Attached<T>> {
        qps.get_mut(self.place(side)).filter(|attached| attached.handle == self)
    }

    pub fn find_either<T: Token>(self, qps: &mut Slab<Attached<T>>) -> Option<&mut Attached<T>> {
        let side = if self.find(Side::Send, qps).is_some() { Side::Send } else { Side::Receive };
        self.find(side, qps)
    }
}
