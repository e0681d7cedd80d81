//! The README's example: a SEND and a WRITE between two QPs of one process.
//!
//! `cargo run --example hello`

use bnxt_re::{Access, Device, Request};
use std::time::Duration;

fn main() -> bnxt_re::Result<()> {
    let timeout = Duration::from_secs(5);
    let pd = Device::private()?.alloc_pd()?;
    let (mut a, mut b) = pd.connected_pair()?;

    // SEND: a buffer moves into the post, and comes back in the completion.
    b.post_recv(0, pd.buffer(64)?)?;
    a.post_send(Request::send(b"hello").unsignalled())?;
    assert_eq!(b.recv_cq().wait(timeout)?.ok()?.data(), b"hello");

    // RDMA WRITE: the other end makes no call.
    let region = pd.region(5, Access::REMOTE_WRITE)?;
    a.post_send(Request::write(b"world", region.remote()))?;
    println!("{:?}", a.send_cq().wait(timeout)?.ok()?);
    assert_eq!(region.to_vec(), b"world");
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
