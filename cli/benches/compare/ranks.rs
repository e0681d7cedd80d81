//! The loops of `ranks.c` on `bnxt_re::comm`. Unlike those, they check what arrives.

use anyhow::{Result, ensure};
use bnxt_re::comm::{Endpoint, Job, Lock, Op};
use std::time::Instant;

const WORDS: usize = 1 << 16;
const BATCH: u64 = 1000;

/// Is one of two ranks. The first prints the operations in a second.
pub fn run(work: &str, size: usize, seconds: f64) -> Result<()> {
    let job = Job::join()?;
    let rate = measure(&job, work, size, seconds)?;
    if job.rank() == 0 {
        println!("{rate}");
    }
    Ok(job.leave()?)
}

fn measure(job: &Job, work: &str, size: usize, seconds: f64) -> Result<f64> {
    let is_allocated = work.contains("allocated");
    match work {
        "ping-pong" => messages(job, size, seconds, ping_pong),
        "stream" => messages(job, size, seconds, stream::<false>),
        "stream-in-place" => messages(job, size, seconds, stream::<true>),
        "exchange" => messages(job, size, seconds, exchange),
        _ if work.contains("run") => runs(job, work.contains("put"), size, seconds),
        _ if work.contains("put") => one_sided::<false>(job, is_allocated, seconds),
        _ => one_sided::<true>(job, is_allocated, seconds),
    }
}

fn next_index(random: &mut u64) -> usize {
    *random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (*random >> 48) as usize
}

fn one_sided<const ACCUMULATES: bool>(job: &Job, is_allocated: bool, seconds: f64) -> Result<f64> {
    let mut window = match is_allocated {
        true => job.allocate_window::<u64>(WORDS)?,
        false => job.create_window(&[0; WORDS])?,
    };
    let (mut random, mut done, start) = (1, 0, Instant::now());
    if job.rank() == 0 {
        window.lock(1, Lock::Shared)?;
        while start.elapsed().as_secs_f64() < seconds {
            for _ in 0..BATCH {
                match ACCUMULATES {
                    true => window.accumulate(1, next_index(&mut random), &[1], Op::Sum)?,
                    false => window.put(1, next_index(&mut random), &[1])?,
                }
            }
            window.flush(1)?;
            done += BATCH;
        }
        window.unlock(1)?;
    }
    let rate = done as f64 / start.elapsed().as_secs_f64();
    let (done, found) = (from_first(job, done)?, window.free()?);
    let (mut random, mut expected) = (1, vec![0; WORDS]);
    for _ in 0..done * job.rank() as u64 {
        let word = &mut expected[next_index(&mut random)];
        *word = if ACCUMULATES { *word + 1 } else { 1 };
    }
    ensure!(found == expected, "the window is wrong");
    Ok(rate)
}

/// Puts or gets runs of bytes, side by side, with a flush whenever they have covered the window.
fn runs(job: &Job, puts: bool, size: usize, seconds: f64) -> Result<f64> {
    let (places, bytes) = ((WORDS * 8 / size).clamp(1, BATCH as usize), vec![1; size]);
    let mut window = job.create_window(&vec![u8::from(!puts); places * size])?;
    job.barrier()?;
    let (mut done, mut fetches, mut start) = (0, Vec::new(), None::<Instant>);
    if job.rank() == 0 {
        window.lock(1, Lock::Shared)?;
        // The first round pays for fresh memory, and is not timed.
        while done == 0 || start.is_some_and(|start| start.elapsed().as_secs_f64() < seconds) {
            for place in 0..places {
                match puts {
                    true => window.put(1, place * size, &bytes)?,
                    false => fetches.push(window.get(1, place * size, size)?),
                }
            }
            window.flush(1)?;
            for fetch in fetches.drain(..) {
                ensure!(fetch.wait()?.get(size - 1) == Some(&1), "a get is wrong");
            }
            done += start.map_or(0, |_| places);
            start.get_or_insert_with(Instant::now);
        }
        window.unlock(1)?;
    }
    let rate = start.map_or(0.0, |start| done as f64 / start.elapsed().as_secs_f64());
    ensure!(!window.free()?.contains(&0) || job.rank() == 0, "the window is wrong");
    Ok(rate)
}

fn from_first(job: &Job, value: u64) -> Result<u64> {
    Ok(u64::from_ne_bytes(job.all_gather(&value.to_ne_bytes())?[0][..].try_into()?))
}

#[inline(always)]
fn receive(peer: &Endpoint, size: usize, number: u64) -> Result<()> {
    let message = peer.recv()?;
    let is_right = message.len() == size
        && match message.last_chunk() {
            Some(last) => *last == number.to_ne_bytes(),
            None => message[0] == number as u8,
        };
    ensure!(is_right, "message {number} is wrong");
    Ok(())
}

#[inline(always)]
fn stamp(message: &mut [u8], number: u64) -> &[u8] {
    match message.last_chunk_mut() {
        Some(last) => *last = number.to_ne_bytes(),
        None => message[0] = number as u8,
    }
    message
}

fn stream<const IN_PLACE: bool>(peer: &Endpoint, bytes: &mut [u8], count: u64) -> Result<()> {
    if peer.rank() == 0 {
        return (0..count).try_for_each(|number| receive(peer, bytes.len(), number));
    }
    for number in 0..count {
        if IN_PLACE {
            let mut message = peer.buffer(bytes.len())?;
            stamp(&mut message, number);
            peer.send_buffer(message)?;
        } else {
            peer.send(stamp(bytes, number))?;
        }
    }
    Ok(())
}

fn ping_pong(peer: &Endpoint, bytes: &mut [u8], count: u64) -> Result<()> {
    for turn in 0..count {
        match turn % 2 == peer.rank() as u64 {
            true => receive(peer, bytes.len(), turn)?,
            false => peer.send(stamp(bytes, turn))?,
        }
    }
    Ok(())
}

/// Both ranks send at once, and then receive.
fn exchange(peer: &Endpoint, bytes: &mut [u8], count: u64) -> Result<()> {
    (0..count).try_for_each(|number| {
        peer.send(stamp(bytes, number))?;
        receive(peer, bytes.len(), number)
    })
}

/// Doubles the count until a run is long enough, and gives that run's rate.
fn messages(
    job: &Job,
    size: usize,
    seconds: f64,
    run: fn(&Endpoint, &mut [u8], u64) -> Result<()>,
) -> Result<f64> {
    let (peer, mut bytes, mut count) = (job.endpoint(1 - job.rank())?, vec![1; size], 2);
    loop {
        job.barrier()?;
        let start = Instant::now();
        run(&peer, &mut bytes, count)?;
        job.barrier()?;
        let took = f64::from_bits(from_first(job, start.elapsed().as_secs_f64().to_bits())?);
        // The first runs pay for fresh memory.
        if took >= seconds / 2.0 && count >= 16 {
            return Ok(count as f64 / took);
        }
        count *= 2;
    }
}
