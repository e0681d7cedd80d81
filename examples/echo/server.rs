//! Sends each client's messages back, one client at a time.
//!
//! `cargo run --example echo_server [ADDRESS]`. rdma-core's `rdma_client` can call it too.

use bnxt_re::{Device, Listener, Request};
use std::time::Duration;

fn main() -> bnxt_re::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7471".into());
    let pd = Device::open()?.alloc_pd()?;
    let listener = Listener::bind(pd.device(), address)?;
    println!("listening at {}", listener.local_addr());
    loop {
        let (mut qp, connection) = listener.accept(&pd.qp())?;
        println!("{} has connected", connection.peer_addr());
        qp.post_recv(0, pd.buffer(64)?)?;
        // When the client leaves, the receive is flushed.
        while let Ok(message) = qp.recv_cq().wait(Duration::MAX)?.ok() {
            qp.post_send(Request::send(message.data()))?;
            _ = qp.send_cq().wait(Duration::MAX)?;
            qp.post_recv(0, message.into_buffers())?;
        }
        println!("{} has left", connection.peer_addr());
    }
}
