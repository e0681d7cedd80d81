//! A window as a plain vector, and the making of valid operations on it.

use crate::input::Input;
use bnxt_re::comm::test_support::{Operation, RmaOpcode};
use bnxt_re::comm::{Element, Op};

pub const WINDOW_BYTES: usize = 2048;
pub const MOST_FETCHED: usize = 256;

/// An element, whose arithmetic the model does in 128 bits.
pub trait Number: Element + Into<i128> {
    fn wrap(wide: i128) -> Self;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn wrap(wide: i128) -> Self {
                wide as Self
            }
        }
    )*};
}

numbers!(u64, i64, i32, u16, i8);

type Rule = fn(i128, i128) -> i128;

const RULES: [(Op, Rule); 9] = [
    (Op::Replace, |_, new| new),
    (Op::Sum, i128::wrapping_add),
    (Op::Product, i128::wrapping_mul),
    (Op::Min, i128::min),
    (Op::Max, i128::max),
    (Op::And, |old, new| old & new),
    (Op::Or, |old, new| old | new),
    (Op::Xor, |old, new| old ^ new),
    (Op::Keep, |old, _| old),
];

/// What a fragment gives, besides its changes to the window.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub writes: u32,
    pub reads: u32,
    pub replies: Vec<([u8; 8], Vec<u8>)>,
    /// The bodies of the records that are neither operations nor controls.
    pub others: Vec<Vec<u8>>,
}

pub struct Model<T> {
    elements: Vec<T>,
    pub outcome: Outcome,
}

fn bytes_of<T: Number>(values: &[T]) -> Vec<u8> {
    values.iter().flat_map(|value| value.as_bytes()).copied().collect()
}

impl<T: Number> Model<T> {
    pub fn new() -> Self {
        let elements = (0..WINDOW_BYTES / size_of::<T>()).map(|at| T::wrap(at as i128 - 100));
        Self { elements: elements.collect(), outcome: Outcome::default() }
    }

    pub fn bytes(&self) -> Vec<u8> {
        bytes_of(&self.elements)
    }

    /// Does an operation, and gives its bytes.
    pub fn step(&mut self, input: &mut Input) -> Vec<u8> {
        let opcode = input.pick(&[
            RmaOpcode::Update,
            RmaOpcode::Get,
            RmaOpcode::FetchAndOp,
            RmaOpcode::CompareAndSwap,
        ]);
        let ((op, rule), is_part) = (input.pick(&RULES), input.any::<bool>());
        let count = match opcode {
            RmaOpcode::Update if input.any() => input.below(256),
            RmaOpcode::Get => input.any::<u16>() as usize % (MOST_FETCHED / size_of::<T>() + 1),
            _ => 1,
        };
        // Counted from the end, where a mistake in the bounds would show.
        let last = self.elements.len() - count;
        let index = last - input.any::<u16>() as usize % (last + 1);
        let (target, seed) = (&mut self.elements[index..][..count], input.any::<i64>());
        let (before, value) =
            (bytes_of(target), |at: usize| T::wrap(i128::from(seed) ^ at as i128));
        let operands = match opcode {
            RmaOpcode::Get => (before.len() as u64).to_ne_bytes().to_vec(),
            RmaOpcode::CompareAndSwap => {
                let expected = if input.any() { target[0] } else { value(1) };
                if expected.into() == target[0].into() {
                    target[0] = value(0);
                }
                bytes_of(&[expected, value(0)])
            }
            RmaOpcode::Update | RmaOpcode::FetchAndOp => {
                for (at, old) in target.iter_mut().enumerate() {
                    *old = T::wrap(rule((*old).into(), value(at).into()));
                }
                bytes_of(&Vec::from_iter((0..count).map(value)))
            }
        };
        let header = Operation::of(opcode, op, index * size_of::<T>(), operands.len());
        let mut bytes = header.with_is_part(is_part).into_bits().to_ne_bytes().to_vec();
        let Outcome { writes, reads, replies, .. } = &mut self.outcome;
        *(if opcode == RmaOpcode::Get { reads } else { writes }) += u32::from(!is_part);
        if opcode != RmaOpcode::Update {
            let ticket = (replies.len() as u64).to_ne_bytes();
            replies.push((ticket, before));
            bytes.extend(ticket);
        }
        bytes.extend(operands);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes
    }
}
