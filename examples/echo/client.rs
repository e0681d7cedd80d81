//! Sends a message to `echo_server`, and prints the reply.
//!
//! `cargo run --example echo_client [ADDRESS]`. It can call rdma-core's `rdma_server` too.

use bnxt_re::{Device, Request};
use std::time::Duration;

fn main() -> bnxt_re::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7471".into());
    let pd = Device::open()?.alloc_pd()?;
    let mut qp = pd.qp().rc()?;
    qp.post_recv(0, pd.buffer(64)?)?;
    qp.connect_to(address)?;
    qp.post_send(Request::send(b"hello").unsignalled())?;
    let reply = qp.recv_cq().wait(Duration::from_secs(5))?.ok()?;
    println!("received \"{}\"", reply.data().escape_ascii());
    Ok(())
}
