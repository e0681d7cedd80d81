//! Plain copies of the same sizes: within a process, and into another by a system call.

use crate::case::Rig;
use crate::cores::Pinned;
use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use nix::sys::uio::{self, RemoteIoVec};
use nix::unistd::Pid;
use std::hint::black_box;
use std::io::{self, BufRead, BufReader, IoSlice};
use std::process::{Command, Stdio};
use std::time::Instant;

const FILLING: u8 = 0x5a;
const COPIES_PER_CLOCK_READ: usize = 32;

/// Page-aligned memory, all of it resident.
fn pages(size: usize, byte: u8) -> Result<MmapMut> {
    let mut memory = MmapMut::map_anon(size)?;
    memory.fill(byte);
    Ok(memory)
}

fn bytes_per_second(size: usize, rig: Rig, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
    let _pinned = Pinned::to(rig.cpus[0])?;
    let mut run = |seconds: f64| {
        let (start, mut copies) = (Instant::now(), 0);
        while copies == 0 || start.elapsed().as_secs_f64() < seconds {
            (0..COPIES_PER_CLOCK_READ).try_for_each(|_| copy())?;
            copies += COPIES_PER_CLOCK_READ;
        }
        Ok((copies * size) as f64 / start.elapsed().as_secs_f64())
    };
    run(rig.seconds / 10.0).and_then(|_warm_up| run(rig.seconds))
}

pub fn memcpy(size: usize, rig: Rig) -> Result<f64> {
    let (from, mut to) = (pages(size, FILLING)?, pages(size, 0)?);
    bytes_per_second(size, rig, || {
        black_box(&mut to[..]).copy_from_slice(black_box(&from));
        Ok(())
    })
}

pub fn process_vm_writev(size: usize, rig: Rig) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(format!("--lend={size}")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut target = command.spawn()?;
    let line = target.stdout.take().and_then(|out| BufReader::new(out).lines().next());
    let base = line.context("the target gave no address")??.parse()?;
    let (pid, from) = (Pid::from_raw(target.id() as i32), pages(size, FILLING)?);
    let rate = bytes_per_second(size, rig, || {
        let to = RemoteIoVec { base, len: size };
        let copied = uio::process_vm_writev(pid, &[IoSlice::new(&from)], &[to])?;
        ensure!(copied == size, "only {copied} bytes were copied");
        Ok(())
    });
    // Waiting closes its input.
    ensure!(target.wait()?.success() || rate.is_err(), "the target failed");
    rate
}

/// Prints the address of some memory, sleeps until the input ends, and checks what arrived.
pub fn lend(size: usize) -> Result<()> {
    let mut memory = pages(size, 0)?;
    println!("{}", memory.as_mut_ptr().expose_provenance());
    io::read_to_string(io::stdin())?;
    ensure!(memory.iter().all(|&byte| byte == FILLING), "process_vm_writev left the wrong data");
    Ok(())
}
