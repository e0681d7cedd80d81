//! Heat spreading over a plate that is cut into strips, one for each rank. Neighbours put their
//! edge rows into each other's windows, and the result must equal a serial run's, bit for bit.
//!
//! ```sh
//! cargo build --release --examples
//! bnxt-re run --ranks 4 -- target/release/examples/halo
//! ```

use bnxt_re::comm::Job;
use std::error::Error;

const WIDTH: usize = 200;
const ROWS_PER_RANK: usize = 25;
const STEPS: usize = 300;

/// `count` rows of the plate from `first` on, at the start, between two rows of zeros.
fn plate(first: usize, count: usize) -> Vec<f64> {
    let heat = |cell: usize| (cell * 7919 % 101) as f64;
    let rows = (first * WIDTH..(first + count) * WIDTH).map(heat);
    [0.0; WIDTH].into_iter().chain(rows).chain([0.0; WIDTH]).collect()
}

/// Moves each cell towards its four neighbours. The outermost ones stay as they are.
fn step(cells: &mut [f64]) {
    let old = cells.to_vec();
    for at in (WIDTH..old.len() - WIDTH).filter(|at| (1..WIDTH - 1).contains(&(at % WIDTH))) {
        let around = old[at - 1] + old[at + 1] + old[at - WIDTH] + old[at + WIDTH];
        cells[at] = 0.2 * (old[at] + around);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let job = Job::join()?;
    let (rank, ranks) = (job.rank(), job.size());
    let (above, below) = (rank.checked_sub(1), Some(rank + 1).filter(|&next| next < ranks));
    let neighbours: Vec<_> = above.into_iter().chain(below).collect();

    // The window holds the row above this strip, and then the row below it.
    let mut halo = job.create_window(&[0.0; 2 * WIDTH])?;
    let mut strip = plate(rank * ROWS_PER_RANK, ROWS_PER_RANK);
    let end = strip.len() - WIDTH;
    for _ in 0..STEPS {
        halo.post(&neighbours)?;
        halo.start(&neighbours)?;
        if let Some(above) = above {
            halo.put(above, WIDTH, &strip[WIDTH..2 * WIDTH])?;
        }
        if let Some(below) = below {
            halo.put(below, 0, &strip[end - WIDTH..end])?;
        }
        halo.complete()?;
        halo.wait()?;
        halo.read(0, &mut strip[..WIDTH])?;
        halo.read(WIDTH, &mut strip[end..])?;
        step(&mut strip);
    }
    halo.free()?;

    let mut serial = plate(0, ranks * ROWS_PER_RANK);
    (0..STEPS).for_each(|_| step(&mut serial));
    if strip[WIDTH..end] != serial[rank * ROWS_PER_RANK * WIDTH..][WIDTH..end] {
        return Err(format!("rank {rank} differs from the serial run").into());
    }
    println!("rank {rank} of {ranks} is right: its strip equals a serial run after {STEPS} steps");
    Ok(job.leave()?)
}
