//! A histogram whose bins are spread over the ranks, filled by remote accumulates from two threads
//! on each. Every total is checked.
//!
//! ```sh
//! cargo build --release --examples
//! bnxt-re run --ranks 4 -- target/release/examples/histogram
//! ```

use bnxt_re::comm::{Job, Op};
use std::error::Error;

const BINS_PER_RANK: usize = 1000;
const THREADS: usize = 2;
const SAMPLES_PER_THREAD: usize = 500_000;

/// The bins that one thread of the job hits. Any rank can work them out again.
fn samples(thread: usize, bins: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(thread as u64);
    std::iter::repeat_with(move || random.usize(..bins)).take(SAMPLES_PER_THREAD)
}

fn main() -> Result<(), Box<dyn Error>> {
    let job = Job::join()?;
    let (rank, ranks) = (job.rank(), job.size());
    let bins = ranks * BINS_PER_RANK;
    let mut window = job.allocate_window::<u64>(BINS_PER_RANK)?;

    window.lock_all()?;
    std::thread::scope(|scope| {
        let fill = |thread| {
            let window = &window;
            let add = |bin| window.accumulate(bin % ranks, bin / ranks, &[1], Op::Sum);
            scope.spawn(move || samples(rank * THREADS + thread, bins).try_for_each(add))
        };
        let threads: Vec<_> = (0..THREADS).map(fill).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    window.unlock_all()?;
    let counts = window.free()?;

    let mut expected = vec![0; BINS_PER_RANK];
    let all = (0..ranks * THREADS).flat_map(|thread| samples(thread, bins));
    all.filter(|bin| bin % ranks == rank).for_each(|bin| expected[bin / ranks] += 1);
    if counts != expected {
        return Err(format!("rank {rank} has the wrong totals").into());
    }
    let total: u64 = counts.iter().sum();
    println!("rank {rank} of {ranks} is right: {total} samples in its {BINS_PER_RANK} bins");
    Ok(job.leave()?)
}
