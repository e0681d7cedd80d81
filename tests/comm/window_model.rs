//! Plays random epochs on a window, and compares every result, element and count with the model's.

use crate::cases::each_case;
use crate::ranks::*;
use crate::window_script::{Act, Epoch, Kind, Number, Step, length, script};
use bnxt_re::comm::{Job, Kinds, Lock, Op, Result, Window};

/// Compares a fetched value with the model's.
type Check<'a> = Box<dyn FnOnce() + 'a>;

fn take<'a, T: Number>(window: &mut Window<T>, step: &'a Step<T>) -> Result<Option<Check<'a>>> {
    let &Step { target, index, ref act } = step;
    let (fetch, gives) = match *act {
        Act::Put(ref values) => return window.put(target, index, values).map(|()| None),
        Act::Accumulate(ref values, op) => {
            return window.accumulate(target, index, values, op).map(|()| None);
        }
        Act::Flush => return window.flush(target).map(|()| None),
        Act::Get { ref gives } => {
            let fetch = window.get(target, index, gives.len())?;
            return Ok(Some(Box::new(move || {
                assert!(fetch.wait().unwrap() == *gives, "{step:?}")
            })));
        }
        Act::FetchAndOp { value, op, gives } => {
            (window.fetch_and_op(target, index, value, op)?, gives)
        }
        Act::CompareAndSwap { expected, new, gives } => {
            (T::SWAP.unwrap()(window, target, index, expected, new)?, gives)
        }
    };
    Ok(Some(Box::new(move || assert_eq!(fetch.wait().unwrap(), gives, "{step:?}"))))
}

/// Loses counts unless the lock is exclusive.
fn count_up<T: Number>(window: &Window<T>, target: usize) -> Result<()> {
    let last = window.len() - 1;
    let before = window.get(target, last, 1)?.wait()?[0];
    window.put(target, last, &[before.after(Op::Sum, T::of(1))])
}

fn play<T: Number>(job: &Job, window: &mut Window<T>, epoch: &Epoch<T>) -> Result<()> {
    let own = job.rank();
    let targets = &epoch.targets[own];
    let origins = (0..job.size()).filter(|&origin| epoch.targets[origin].contains(&own));
    match epoch.kind {
        Kind::Fence => window.fence()?,
        Kind::Post => window.start(targets).and(window.post(&Vec::from_iter(origins)))?,
        Kind::Shared => targets.iter().try_for_each(|&to| window.lock(to, Lock::Shared))?,
        Kind::LockAll => window.lock_all()?,
        Kind::Exclusive => {
            targets.iter().try_for_each(|&to| window.lock(to, Lock::Exclusive))?;
            targets.iter().try_for_each(|&to| count_up(window, to))?;
        }
    }
    let mut checks = Vec::new();
    for (number, step) in epoch.steps[own].iter().enumerate() {
        match take(window, step)? {
            Some(check) if number % 5 == 0 => check(),
            later => checks.extend(later),
        }
    }
    match epoch.kind {
        Kind::Fence => window.fence()?,
        Kind::Post => window.complete().and(window.wait())?,
        Kind::LockAll => window.unlock_all().and(job.barrier())?,
        _ => targets.iter().try_for_each(|&to| window.unlock(to)).and(job.barrier())?,
    }
    checks.into_iter().for_each(|check| check());
    Ok(())
}

fn agrees_with_the_model<T: Number>(seed: u64) {
    each_case(seed, 16, |case| {
        let (epochs, length) = (script::<T>(case), length::<T>(case));
        spmd(case.ranks, case.limits, move |job| {
            let kinds = [Kinds::WRITE, Kinds::READ, Kinds::REMOTE_WRITE, Kinds::REMOTE_READ];
            let (own, counters) = (job.rank(), kinds.map(|kind| bound(job, kind)));
            let mut window = match case.seed >> own & 1 {
                0 => job.allocate_window(length).unwrap(),
                _ => job.create_window(&vec![T::default(); length]).unwrap(),
            };
            for (number, epoch) in epochs.iter().enumerate() {
                let place = format!("rank {own}, epoch {number} ({:?})", epoch.kind);
                play(job, &mut window, epoch).expect(&place);
                let mut pairs = window.to_vec().into_iter().zip(&epoch.parts[own]).enumerate();
                assert_eq!(pairs.find(|(_, (found, wanted))| found != *wanted), None, "{place}");
                // The ACK of a write may arrive after the end of its epoch.
                counters[0].wait(epoch.counts[own][0], None).unwrap();
                assert_eq!(counters.each_ref().map(|it| it.value()), epoch.counts[own], "{place}");
                job.barrier().unwrap();
            }
            assert!(window.free().unwrap() == epochs.last().unwrap().parts[own]);
            assert_eq!(counters.map(|counter| counter.errors()), [0; 4]);
        });
    });
}

#[test]
fn bytes_agree_with_the_model() {
    agrees_with_the_model::<u8>(2);
}

#[test]
fn signed_integers_agree_with_the_model() {
    agrees_with_the_model::<i16>(3);
}

#[test]
fn words_agree_with_the_model() {
    agrees_with_the_model::<u64>(4);
}

#[test]
fn floats_agree_with_the_model() {
    agrees_with_the_model::<f32>(5);
}
