//! The element types of a window, and the operations that combine two elements.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// How an accumulate combines the target's element with the origin's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Takes the origin's value.
    Replace,
    /// Adds. Integers wrap.
    Sum,
    /// Multiplies. Integers wrap.
    Product,
    /// Keeps the smaller. A NaN loses to any number.
    Min,
    /// Keeps the larger. A NaN loses to any number.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// Keeps the target's value, so that a fetch-and-op is an atomic read.
    Keep,
}

impl Op {
    pub(super) const ALL: [Self; 9] = {
        use Op::*;
        [Replace, Sum, Product, Min, Max, And, Or, Xor, Keep]
    };

    pub(crate) fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor)
    }
}

mod sealed {
    pub trait Combine: Copy + Default + Send + Sync + 'static {
        const NAME: &str;
        const HAS_BITS: bool;

        fn combine(self, op: super::Op, operand: Self) -> Self;
    }
}

/// A number that a window can hold: an integer of 8 to 64 bits, `f32` or `f64`.
pub trait Element: sealed::Combine + FromBytes + IntoBytes + Immutable + KnownLayout {}

/// An [`Element`] that compare-and-swap takes.
pub trait Integer: Element {}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {}
        impl Integer for $type {}
        impl sealed::Combine for $type {
            const NAME: &str = stringify!($type);
            const HAS_BITS: bool = true;

            #[inline]
            fn combine(self, op: Op, operand: Self) -> Self {
                match op {
                    Op::Replace => operand,
                    Op::Sum => self.wrapping_add(operand),
                    Op::Product => self.wrapping_mul(operand),
                    Op::Min => self.min(operand),
                    Op::Max => self.max(operand),
                    Op::And => self & operand,
                    Op::Or => self | operand,
                    Op::Xor => self ^ operand,
                    Op::Keep => self,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Element for $type {}
        impl sealed::Combine for $type {
            const NAME: &str = stringify!($type);
            const HAS_BITS: bool = false;

            #[inline]
            fn combine(self, op: Op, operand: Self) -> Self {
                match op {
                    Op::Replace => operand,
                    Op::Sum => self + operand,
                    Op::Product => self * operand,
                    Op::Min => self.min(operand),
                    Op::Max => self.max(operand),
                    Op::And | Op::Or | Op::Xor | Op::Keep => self,
                }
            }
        }
    )*};
}

integers!(u8, i8, u16, i16, u32, i32, u64, i64);
floats!(f32, f64);
