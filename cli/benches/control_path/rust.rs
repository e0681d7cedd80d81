//! The cases through the Rust API. They print as those of `verbs.c` do.

use anyhow::{Result, ensure};
use bnxt_re::{
    Access, Buffers, ConnectOptions, Device, Endpoint, Path, ProtectionDomain, QueuePair, Request,
    Status,
};
use std::io::{BufRead, BufReader, Write, stdin, stdout};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 200;
const DEPTH: u32 = 128;
const MOST_QPS: usize = 65_000;
const MOST_REGIONS: usize = 100_000;
/// A QP's `timeout` of about that long.
const MILLISECOND: u8 = 8;

fn micros_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

fn resident_bytes() -> Result<f64> {
    let text = std::fs::read_to_string("/proc/self/status")?;
    let rest = text.split_once("VmRSS:").map_or("", |(_, rest)| rest);
    Ok(rest.split_whitespace().next().unwrap_or_default().parse::<f64>()? * 1024.0)
}

fn medians<T>(names: [&str; 2], make: impl Fn() -> bnxt_re::Result<T>) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let object = make()?;
        times[0].push(micros_since(start));
        let start = Instant::now();
        drop(object);
        times[1].push(micros_since(start));
    }
    for (name, times) in names.into_iter().zip(times) {
        println!("{name}, µs\t{}", super::median(times));
    }
    Ok(())
}

/// Gives what `work` made, and prints the time that it took for each of `count` objects.
fn timed<T>(count: usize, figure: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let made = work()?;
    println!("{figure}, µs\t{}", micros_since(start) / count as f64);
    Ok(made)
}

fn print_growth(count: usize, figure: &str, before: f64) -> Result<()> {
    println!("{figure}, bytes\t{}", (resident_bytes()? - before) / count as f64);
    Ok(())
}

pub fn single_calls() -> Result<()> {
    let device = timed(1, "Open the first device", || Ok(Device::open()?))?;
    let pd = device.alloc_pd()?;
    let builder = pd.qp().depth(DEPTH, DEPTH).cq(&device.create_cq(2 * DEPTH)?);
    medians(["Open another", "Close it"], Device::open)?;
    medians(["Create a CQ", "Destroy the CQ"], || device.create_cq(2 * DEPTH))?;
    medians(["Create an SRQ", "Destroy the SRQ"], || pd.srq(DEPTH, 1))?;
    medians(["Create and connect a QP", "Destroy the QP"], || {
        let mut qp = builder.rc()?;
        qp.connect(qp.endpoint()).map(|()| qp)
    })?;
    let path = Path::to(device.gid());
    medians(["Create an address handle", "Destroy the handle"], || pd.address_handle(path))?;
    medians(["Register 4 KiB", "Deregister 4 KiB"], || pd.region(4096, Access::REMOTE))?;
    medians(["Register 1 GiB", "Deregister 1 GiB"], || pd.region(1 << 30, Access::REMOTE))
}

/// QPs with one CQ for their sends and another for their receives.
fn make_qps(pd: &ProtectionDomain, count: usize) -> Result<Vec<QueuePair>> {
    let cq = || pd.device().create_cq(2 * count as u32);
    let builder = pd.qp().depth(DEPTH, DEPTH).send_cq(&cq()?).recv_cq(&cq()?);
    (0..count).map(|_| Ok(builder.rc()?)).collect()
}

fn tell(qps: &[QueuePair], mut pipe: impl Write) -> Result<()> {
    let endpoints: Vec<_> = qps.iter().map(|qp| qp.endpoint().to_string()).collect();
    Ok(writeln!(pipe, "{}", endpoints.join(" "))?)
}

fn hear(pipe: &mut impl BufRead) -> Result<Vec<Endpoint>> {
    let mut line = String::new();
    ensure!(pipe.read_line(&mut line)? != 0, "the other process has gone");
    line.split_whitespace().map(|word| Ok(word.parse()?)).collect()
}

fn connect(qps: &mut [QueuePair], peers: &[Endpoint]) -> Result<()> {
    let options = ConnectOptions { timeout: MILLISECOND, ..ConnectOptions::default() };
    qps.iter_mut().zip(peers).try_for_each(|(qp, &peer)| Ok(qp.connect_with(peer, options)?))
}

fn send_on_each(qps: &mut [QueuePair], expected: Status) -> Result<()> {
    for qp in &mut *qps {
        qp.post_send(Request::send(()))?;
    }
    for qp in qps {
        ensure!(qp.send_cq().wait(Duration::from_secs(60))?.status() == expected);
    }
    Ok(())
}

fn destroy<T>(objects: Vec<T>) -> Result<()> {
    drop(objects);
    Ok(())
}

/// Takes one SEND on each QP, and waits to be killed.
pub fn peer(tenths: usize) -> Result<()> {
    let mut qps = make_qps(&Device::open()?.alloc_pd()?, MOST_QPS / 10 * tenths)?;
    tell(&qps, stdout())?;
    connect(&mut qps, &hear(&mut stdin().lock())?)?;
    for qp in &mut qps {
        qp.post_recv(0, Buffers::default())?;
    }
    tell(&[], stdout())?;
    hear(&mut stdin().lock()).map(drop)
}

pub fn many_objects(tenths: usize) -> Result<()> {
    let mut peer = Command::new(std::env::current_exe()?);
    peer.args([super::PEER, &tenths.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut peer = peer.spawn()?;
    let mut from_peer = BufReader::new(peer.stdout.take().expect("it is piped"));
    let (peers, pd) = (hear(&mut from_peer)?, Device::open()?.alloc_pd()?);

    let (regions, before) = (MOST_REGIONS / 10 * tenths, resident_bytes()?);
    let made: Vec<_> = timed(regions, "A region: register", || {
        (0..regions).map(|_| Ok(pd.region(8, Access::REMOTE)?)).collect::<Result<_>>()
    })?;
    print_growth(regions, "A region: resident", before)?;

    let (count, before) = (peers.len(), resident_bytes()?);
    let mut qps = timed(count, "A QP: create and connect", || {
        let mut qps = make_qps(&pd, count)?;
        connect(&mut qps, &peers).map(|()| qps)
    })?;
    print_growth(count, "A QP: resident", before)?;
    tell(&qps, peer.stdin.as_ref().expect("it is piped"))?;
    hear(&mut from_peer)?;
    timed(count, "A QP: its first receive posted and SEND completed", || {
        for qp in &mut qps {
            qp.post_recv(0, Buffers::default())?;
        }
        send_on_each(&mut qps, Status::Success)
    })?;
    print_growth(count, "A QP: resident after those", before)?;
    peer.kill()?;
    peer.wait()?;
    timed(count, "A QP: a SEND to a dead peer, with 7 retries", || {
        send_on_each(&mut qps, Status::RetriesExceeded)
    })?;
    timed(count, "A QP: destroy, with its flush unpolled", || destroy(qps))?;
    timed(regions, "A region: deregister", || destroy(made))
}
