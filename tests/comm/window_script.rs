//! Random epochs on a window, with the results that running them one step at a time gives.
//!
//! Each rank's part has a stripe for each origin, and the stripes are reassigned at every epoch. In
//! its stripe an origin does anything. In the common area after the stripes, all accumulate with
//! one commutative operation. The last element is counted up with a get and a put, under exclusive
//! locks.

use crate::cases::Case;
use bnxt_re::comm::{Element, Fetch, Op, Window};
use fastrand::Rng;
use std::fmt::Debug;
use std::ops::Range;

const EPOCHS: usize = 8;
const MOST_STEPS: usize = 60;

pub trait Number: Element + Debug + PartialEq {
    /// Those for which the order makes no difference.
    const COMMUTING: &[Op];
    const SWAP: Option<Swap<Self>>;

    fn of(small: i8) -> Self;
    fn after(self, op: Op, operand: Self) -> Self;
}

type Swap<T> = fn(&Window<T>, usize, usize, T, T) -> bnxt_re::comm::Result<Fetch<T>>;

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const COMMUTING: &[Op] =
                &[Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
            const SWAP: Option<Swap<Self>> = Some(Window::compare_and_swap);

            fn of(small: i8) -> Self {
                small as Self
            }

            fn after(self, op: Op, operand: Self) -> Self {
                let (a, b) = (i128::from(self), i128::from(operand));
                (match op {
                    Op::Sum => a + b,
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::And => a & b,
                    Op::Or => a | b,
                    Op::Xor => a ^ b,
                    Op::Replace => b,
                    _ => a,
                }) as Self
            }
        }
    )*};
}

integers!(u8, i16, u64);

/// They stay small whole numbers, so their sums are exact.
impl Number for f32 {
    const COMMUTING: &[Op] = &[Op::Sum, Op::Min, Op::Max];
    const SWAP: Option<Swap<Self>> = None;

    fn of(small: i8) -> Self {
        small.into()
    }

    fn after(self, op: Op, operand: Self) -> Self {
        (self as i16).after(op, operand as i16).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Fence,
    Post,
    Exclusive,
    Shared,
    LockAll,
}

#[derive(Debug)]
pub enum Act<T> {
    Put(Vec<T>),
    Accumulate(Vec<T>, Op),
    Get { gives: Vec<T> },
    FetchAndOp { value: T, op: Op, gives: T },
    CompareAndSwap { expected: T, new: T, gives: T },
    Flush,
}

#[derive(Debug)]
pub struct Step<T> {
    pub target: usize,
    pub index: usize,
    pub act: Act<T>,
}

pub struct Epoch<T> {
    pub kind: Kind,
    /// For each origin.
    pub targets: Vec<Vec<usize>>,
    pub steps: Vec<Vec<Step<T>>>,
    /// For each rank, once the epoch is over: its part, and its counts of writes, reads, remote
    /// writes and remote reads.
    pub parts: Vec<Vec<T>>,
    pub counts: Vec<[u64; 4]>,
}

struct Model<T> {
    rng: Rng,
    stripe: usize,
    parts: Vec<Vec<T>>,
    counts: Vec<[u64; 4]>,
}

/// The elements in each rank's part.
pub fn length<T>(case: Case) -> usize {
    (case.ranks + 1) * stripe::<T>(case) + 1
}

fn stripe<T>(case: Case) -> usize {
    3 * case.limits.max_bytes / size_of::<T>()
}

pub fn script<T: Number>(case: Case) -> Vec<Epoch<T>> {
    let mut model = Model {
        rng: Rng::with_seed(case.seed),
        stripe: stripe::<T>(case),
        parts: vec![vec![T::default(); length::<T>(case)]; case.ranks],
        counts: vec![[0; 4]; case.ranks],
    };
    (0..EPOCHS).map(|number| model.epoch(number)).collect()
}

impl<T: Number> Model<T> {
    fn epoch(&mut self, number: usize) -> Epoch<T> {
        use Kind::*;
        let (ranks, rng) = (self.parts.len(), &mut self.rng);
        let kind = rng.choice([Fence, Post, Exclusive, Shared, LockAll]).unwrap();
        let common = *rng.choice(T::COMMUTING).unwrap();
        let some = |_| (0..ranks).filter(|_| rng.u8(..4) != 0).collect();
        let targets: Vec<Vec<_>> = (0..ranks).map(some).collect();
        let mut steps = Vec::new();
        for (origin, targets) in targets.iter().enumerate() {
            steps.push(self.steps(origin, targets, (origin + number) % ranks, common));
            for &target in targets.iter().filter(|_| kind == Exclusive) {
                let last = self.parts[target].last_mut().unwrap();
                *last = last.after(Op::Sum, T::of(1));
                [false, true].into_iter().for_each(|reads| self.count(origin, target, reads));
            }
        }
        Epoch { kind, targets, steps, parts: self.parts.clone(), counts: self.counts.clone() }
    }

    fn count(&mut self, origin: usize, target: usize, reads: bool) {
        self.counts[origin][usize::from(reads)] += 1;
        self.counts[target][2 + usize::from(reads)] += 1;
    }

    fn steps(
        &mut self,
        origin: usize,
        targets: &[usize],
        stripe: usize,
        common: Op,
    ) -> Vec<Step<T>> {
        let mut steps = Vec::new();
        let mut unflushed: Vec<(usize, Range<usize>, bool)> = Vec::new();
        for _ in 0..self.rng.usize(..MOST_STEPS) {
            let Some(&target) = self.rng.choice(targets) else { break };
            let is_common = self.rng.u8(..4) == 0;
            let stripe = if is_common { self.parts.len() } else { stripe };
            let (range, act) = self.act(target, stripe, is_common.then_some(common));
            let is_atomic = !matches!(act, Act::Put(_) | Act::Get { .. });
            let conflicts = |(to, other, was_atomic): &(usize, Range<usize>, bool)| {
                let overlaps = other.start < range.end && range.start < other.end;
                *to == target && overlaps && !(is_atomic && *was_atomic)
            };
            if unflushed.iter().any(conflicts) {
                unflushed.retain(|(to, ..)| *to != target);
                steps.push(Step { target, index: 0, act: Act::Flush });
            }
            self.count(origin, target, matches!(act, Act::Get { .. }));
            steps.push(Step { target, index: range.start, act });
            unflushed.push((target, range, is_atomic));
        }
        steps
    }

    /// Makes up an operation in a stripe, and applies it.
    fn act(&mut self, target: usize, stripe: usize, common: Option<Op>) -> (Range<usize>, Act<T>) {
        let rng = &mut self.rng;
        let choice = if common.is_some() { 0 } else { rng.u8(..8) };
        let most = rng.choice([1, 3, 3, 20, self.stripe]).unwrap();
        let count = if choice >= 6 { 1 } else { rng.usize(..=most) };
        // Half of them are near the start of the stripe, so that they overlap.
        let room = rng.choice([4, self.stripe]).unwrap().min(self.stripe - count);
        let start = stripe * self.stripe + rng.usize(..=room);
        let elements = &mut self.parts[target][start..start + count];
        let values: Vec<_> = (0..count).map(|_| T::of(rng.i8(..))).collect();
        let ops = [T::COMMUTING, &[Op::Replace, Op::Keep]].concat();
        let (op, before) = (common.unwrap_or(rng.choice(ops).unwrap()), elements.to_vec());
        let (effect, act) = match choice {
            0..2 => (op, Act::Accumulate(values.clone(), op)),
            2..4 => (Op::Replace, Act::Put(values.clone())),
            4..6 => (Op::Keep, Act::Get { gives: before }),
            6 if T::SWAP.is_some() => {
                let (gives, new) = (before[0], values[0]);
                let expected = if rng.bool() { gives } else { T::of(rng.i8(..)) };
                let effect = if expected == gives { Op::Replace } else { Op::Keep };
                (effect, Act::CompareAndSwap { expected, new, gives })
            }
            _ => (op, Act::FetchAndOp { value: values[0], op, gives: before[0] }),
        };
        elements.iter_mut().zip(values).for_each(|(it, value)| *it = it.after(effect, value));
        (start..start + count, act)
    }
}
