//! A server and three clients in tokio, which await connections and completions.
//!
//! `cargo run --example tokio --features tokio`

use bnxt_re::{AsyncQueuePair, Device, Listener, ProtectionDomain, Request, Result};
use std::net::SocketAddr;
use tokio::task::JoinSet;

async fn serve(listener: Listener, pd: ProtectionDomain) -> Result<()> {
    loop {
        let (qp, _) = listener.accept_async(&pd.qp()).await?;
        tokio::spawn(echo(AsyncQueuePair::new(qp)?));
    }
}

/// Sends each message back. When the client leaves, the receive is flushed, which ends the task.
async fn echo(qp: AsyncQueuePair) -> Result<()> {
    qp.post_recv(0, qp.pd().buffer(64)?)?;
    loop {
        let message = qp.recv().await?.ok()?;
        _ = qp.post_send(Request::send(message.data()))?.await?.ok()?;
        qp.post_recv(0, message.into_buffers())?;
    }
}

async fn greet(pd: ProtectionDomain, server: SocketAddr, greeting: &str) -> Result<()> {
    let mut qp = pd.qp().rc()?;
    qp.post_recv(0, pd.buffer(64)?)?;
    qp.connect_to_async(server).await?;
    let qp = AsyncQueuePair::new(qp)?;

    _ = qp.post_send(Request::send(greeting.as_bytes()))?.await?.ok()?;
    assert_eq!(qp.recv().await?.ok()?.data(), greeting.as_bytes());
    println!("{greeting:?} came back");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let pd = Device::open()?.alloc_pd()?;
    let listener = Listener::bind(pd.device(), "127.0.0.1:0")?;
    let server = listener.local_addr();
    tokio::spawn(serve(listener, pd.clone()));

    let clients = ["one", "two", "three"].map(|greeting| greet(pd.clone(), server, greeting));
    JoinSet::from_iter(clients).join_all().await.into_iter().collect()
}

#[test]
fn runs() {
    main().unwrap();
}
