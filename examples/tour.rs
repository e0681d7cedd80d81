//! The program of `docs/guide/comm.md`: messages, a counter, and each kind of window epoch.
//!
//! ```sh
//! cargo build --release --examples
//! bnxt-re run --ranks 4 -- target/release/examples/tour
//! ```

use bnxt_re::comm::{Error, Job, Kinds, Lock, Op, Result};
use std::time::Duration;

fn main() -> Result<()> {
    let job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    messages(&job, next, previous)?;
    counters(&job, next, previous)?;
    fences(&job, next, previous)?;
    neighbours(&job, next, previous)?;
    locks(&job)?;

    println!("rank {rank} of {size} is right");
    job.leave()
}

fn messages(job: &Job, next: usize, previous: usize) -> Result<()> {
    job.send(next, b"hello")?;
    assert_eq!(&*job.recv_from(previous)?, b"hello");

    // A large message that is built in the endpoint's own memory is sent without a copy.
    let endpoint = job.endpoint(next)?;
    let mut buffer = endpoint.buffer(1 << 20)?;
    buffer.fill(7);
    endpoint.send_buffer(buffer)?;
    let message = job.recv()?;
    assert_eq!((message.source(), message.len(), message[0]), (previous, 1 << 20, 7));
    Ok(())
}

fn counters(job: &Job, next: usize, previous: usize) -> Result<()> {
    let arrived = job.counter();
    job.endpoint(previous)?.bind(&arrived, Kinds::RECEIVE)?;
    // It counts from now on, so nobody may send before everybody has bound.
    job.barrier()?;

    for number in 0..10 {
        job.send(next, &[number])?;
    }
    arrived.wait(10, Some(Duration::from_secs(60)))?;
    for number in 0..10 {
        assert_eq!(*job.recv_from(previous)?, [number]);
    }
    Ok(())
}

fn fences(job: &Job, next: usize, previous: usize) -> Result<()> {
    let mut window = job.allocate_window::<u64>(2)?;
    assert!(matches!(window.put(next, 0, &[1]), Err(Error::NoEpoch { .. })));

    window.fence()?;
    window.put(next, 0, &[job.rank() as u64])?;
    window.accumulate(0, 1, &[1], Op::Sum)?;
    window.fence()?;

    let total = window.get(0, 1, 1)?;
    window.fence()?;
    assert_eq!(total.wait()?, [job.size() as u64]);
    assert_eq!(window.free()?[0], previous as u64);
    Ok(())
}

fn neighbours(job: &Job, next: usize, previous: usize) -> Result<()> {
    let mut window = job.create_window(&[0.5, 0.5])?;
    window.post(&[previous])?;
    window.start(&[next])?;
    window.accumulate(next, 0, &[2.0, -2.0], Op::Max)?;
    window.complete()?;
    window.wait()?;
    assert_eq!(window.free()?, [2.0, 0.5]);
    Ok(())
}

fn locks(job: &Job) -> Result<()> {
    // Rank 0 holds the only element, from which every rank draws a ticket.
    let mut window = job.allocate_window::<u32>(if job.rank() == 0 { 1 } else { 0 })?;
    window.lock(0, Lock::Shared)?;
    let ticket = window.fetch_and_op(0, 0, 1, Op::Sum)?.wait()?;
    window.unlock(0)?;
    window.free()?;

    let mut tickets = job.all_gather(&ticket.to_be_bytes())?;
    tickets.sort();
    assert!(tickets.iter().zip(0_u32..).all(|(ticket, place)| *ticket == place.to_be_bytes()));
    Ok(())
}
