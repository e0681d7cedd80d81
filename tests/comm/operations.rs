//! Operations on a window: their bounds, their atomicity and their coalescing.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Job, Limits, Op};

#[test]
fn access_outside_a_window_is_refused_with_nothing_lost() {
    spmd(2, TINY, |job| {
        let mut window = job.allocate_window::<u32>([0, 4][job.rank()]).unwrap();
        assert_eq!([0, 1, 2].map(|rank| window.len_of(rank)), [Some(0), Some(4), None]);
        window.fence().unwrap();
        window.accumulate(1, 2, &[1, 2], Op::Sum).unwrap();
        let refused = window.put(1, 3, &[9, 9]);
        assert_fails!(refused, Error::OutOfBounds { rank: 1, index: 3, count: 2, length: 4 });
        for (rank, index) in [(0, 0), (1, 4), (1, usize::MAX), (1, usize::MAX / 4 + 1)] {
            assert_fails!(window.put(rank, index, &[9]), Error::OutOfBounds { .. });
            assert_fails!(window.accumulate(rank, index, &[9], Op::Or), Error::OutOfBounds { .. });
            assert_fails!(window.get(rank, index, 1), Error::OutOfBounds { .. });
            assert_fails!(window.fetch_and_op(rank, index, 9, Op::Or), Error::OutOfBounds { .. });
            assert_fails!(window.compare_and_swap(rank, index, 0, 9), Error::OutOfBounds { .. });
        }
        assert_fails!(window.get(1, 1, usize::MAX), Error::OutOfBounds { .. });
        assert_fails!(window.read(4, &mut [0]), Error::OutOfBounds { .. });
        assert_fails!(window.write(0, &[9; 5]), Error::OutOfBounds { .. });
        assert_fails!(window.put(2, 0, &[9]), Error::NoSuchRank { rank: 2, size: 2 });
        window.put(0, 0, &[]).unwrap();
        assert!(window.get(1, 4, 0).unwrap().wait().unwrap().is_empty());
        assert_eq!(window.free().unwrap(), [vec![], vec![0, 0, 2, 4]][job.rank()]);
    });
}

#[test]
fn floats_combine_as_numbers_and_have_no_bits() {
    directed(|[job]| {
        let mut window = job.create_window(&[1.5, 1.5, f64::NAN, 1.5, 1.5]).unwrap();
        window.fence().unwrap();
        let steps = [
            (0.25, Op::Sum),
            (-2.0, Op::Product),
            (7.0, Op::Min),
            (f64::NAN, Op::Max),
            (0.1, Op::Replace),
        ];
        for (index, (value, op)) in steps.into_iter().enumerate() {
            window.accumulate(0, index, &[value], op).unwrap();
        }
        says(window.accumulate(0, 0, &[1.0], Op::Xor).unwrap_err(), "Xor needs integers");
        says(window.fetch_and_op(0, 0, 1.0, Op::And).unwrap_err(), "holds f64");
        assert_eq!(window.free().unwrap(), [1.75, -3.0, 7.0, 1.5, 0.1]);
    });
}

#[test]
fn atomics_from_many_ranks_hand_out_each_number_once() {
    spmd(4, TINY, |job| {
        let mut window = job.allocate_window::<u8>(51).unwrap();
        window.lock_all().unwrap();
        let tickets = Vec::from_iter((0..50).map(|_| window.fetch_and_op(0, 50, 1, Op::Sum)));
        let mark = job.rank() as u8 + 1;
        let swaps = Vec::from_iter((0..50).map(|at| window.compare_and_swap(0, at, 0, mark)));
        window.unlock_all().unwrap();
        let [tickets, swaps] = [tickets, swaps].map(|fetches| {
            let values = fetches.into_iter().map(|fetch| fetch.unwrap().wait().unwrap());
            job.all_gather(&Vec::from_iter(values)).unwrap()
        });
        assert!(tickets.iter().all(|own| own.is_sorted()));
        let mut tickets = tickets.concat();
        tickets.sort_unstable();
        assert_eq!(tickets, Vec::from_iter(0..200));
        for (at, &winner) in window.free().unwrap()[..50].iter().enumerate().filter(|_| mark == 1) {
            let seen = [1, 2, 3, 4].map(|mark| if mark == winner { 0 } else { winner });
            assert_eq!([0, 1, 2, 3].map(|rank| swaps[rank][at]), seen);
        }
    });
}

#[test]
fn several_threads_fill_one_fragment() {
    directed_with(
        |_, job| job.limits(Limits::default()),
        |jobs: [Job; 2]| {
            let [mut origin, target] = windows::<u64, 2>(&jobs, 100);
            origin.lock_all().unwrap();
            let before = totals(&jobs[0]).requested;
            at_once(0..4, |thread| {
                (25 * thread..25 * thread + 25)
                    .for_each(|at| origin.put(1, at, &[at as u64]).unwrap())
            });
            origin.unlock_all().unwrap();
            assert_eq!(target.to_vec(), Vec::from_iter(0..100));
            let after = totals(&jobs[0]).requested;
            assert!(after.sends + after.writes - before.sends - before.writes < 25, "{after:?}");
        },
    );
}

#[test]
fn threads_that_race_for_fragments_lose_nothing_and_keep_their_order() {
    spmd(2, Limits { eager_bytes: 256, eager_credits: 8, send_tokens: 8, ..TINY }, |job| {
        let mut window = job.allocate_window::<u64>(9).unwrap();
        window.fence().unwrap();
        at_once(0..4, |thread| {
            let own = 1 + 4 * job.rank() + thread;
            for number in 1..=1000 {
                window.accumulate(number as usize % 2, 0, &[1], Op::Sum).unwrap();
                window.accumulate(0, own, &[number], Op::Replace).unwrap();
                if number % 100 == 0 {
                    let fetch = window.fetch_and_op(0, own, 0, Op::Keep).unwrap();
                    assert_eq!(fetch.wait().unwrap(), number);
                }
            }
        });
        assert_eq!(window.free().unwrap()[0], 4000);
    });
}

#[test]
fn windows_and_messages_do_not_mix() {
    spmd(3, TINY, |job| {
        let (next, own) = ((job.rank() + 1) % 3, job.rank() as u8);
        let mut windows = [(); 2].map(|()| job.allocate_window::<u8>(1).unwrap());
        for (window, offset) in windows.iter_mut().zip([10, 20]) {
            window.fence().unwrap();
            window.put(next, 0, &[offset + next as u8]).unwrap();
            job.send(next, &[offset]).unwrap();
        }
        assert_eq!(windows.map(|window| window.free().unwrap()[0]), [10 + own, 20 + own]);
        assert_eq!([(); 2].map(|()| job.recv().unwrap()[0]), [10, 20]);
    });
}
