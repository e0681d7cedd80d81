//! A client counts in a server's memory with fetch-and-add, while the server sleeps.
//!
//! `cargo run --example two_processes`

use bnxt_re::{Access, Device, Endpoint, Fabric, RemoteAddress, Request};
use std::env;
use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const COUNT: u64 = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    match env::args().nth(1) {
        None => server(),
        Some(endpoint) => client(endpoint.parse()?),
    }
}

fn server() -> Result<(), Box<dyn Error>> {
    // Programs in two terminals would both call `Device::open`, and meet on the default fabric.
    let fabric = Fabric::private()?;
    let pd = Device::open_on(&fabric)?.alloc_pd()?;
    let mut qp = pd.qp().rc()?;

    // Endpoints travel by any means: here, an argument one way and a pipe the other.
    let mut client = Command::new(env::current_exe()?)
        .arg(qp.endpoint().to_string())
        .env(Fabric::VARIABLE, fabric.path())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut line = String::new();
    BufReader::new(client.stdout.take().ok_or("no pipe")?).read_line(&mut line)?;
    qp.connect(line.parse()?)?;

    let counter = pd.region(8, Access::REMOTE_ATOMIC)?;
    qp.post_send(Request::send(pd.buffer_from(&counter.remote().to_bytes())?))?;
    let _sent = qp.send_cq().wait(TIMEOUT)?.ok()?;

    // The device's progress thread serves the client meanwhile.
    assert!(client.wait()?.success());
    assert_eq!(counter.word(0).load(Ordering::Acquire), COUNT);
    println!("the client counted to {COUNT} in the server's memory");
    Ok(())
}

fn client(server: Endpoint) -> Result<(), Box<dyn Error>> {
    let pd = Device::open()?.alloc_pd()?;
    let mut qp = pd.qp().rc()?;
    qp.post_recv(0, pd.buffer(12)?)?;
    qp.connect(server)?;
    println!("{}", qp.endpoint());

    let invitation = qp.recv_cq().wait(TIMEOUT)?.ok()?;
    let counter = RemoteAddress::from_bytes(invitation.data().try_into()?);
    let mut buffer = pd.buffer(8)?;
    for before in 0..COUNT {
        qp.post_send(Request::fetch_add(buffer, counter, 1))?;
        let done = qp.send_cq().wait(TIMEOUT)?.ok()?;
        assert_eq!(done.fetched(), Some(before));
        buffer = done.into_buffer().ok_or("no buffer")?;
    }
    Ok(())
}
