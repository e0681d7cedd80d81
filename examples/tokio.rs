//! Awaits completions in tokio, through a completion queue's descriptor.
//!
//! `cargo run --example tokio`

use bnxt_re::{Completion, CompletionQueue, Device, Request};
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::time::{sleep, timeout};

const MESSAGES: [&[u8]; 3] = [b"one", b"two", b"three"];

struct AsyncCq {
    cq: CompletionQueue,
    descriptor: AsyncFd<OwnedFd>,
}

impl AsyncCq {
    #[allow(unsafe_code)]
    fn new(cq: CompletionQueue) -> io::Result<Self> {
        let descriptor = cq.descriptor()?.try_clone_to_owned()?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
        let descriptor =
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE)? };
        Ok(Self { cq, descriptor })
    }

    /// The next completion. Dropping the future loses none.
    async fn next(&mut self) -> io::Result<Completion> {
        loop {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
            // A second poll finds a completion that came just before the CQ was armed.
            self.cq.arm()?;
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
            self.descriptor.readable().await?.clear_ready();
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pd = Device::private()?.alloc_pd()?;
    let (mut sender, mut receiver) = pd.connected_pair()?;
    for buffer in pd.buffers(MESSAGES.len(), 64)? {
        receiver.post_recv(0, buffer)?;
    }
    let mut sent = AsyncCq::new(sender.send_cq().clone())?;
    let mut received = AsyncCq::new(receiver.recv_cq().clone())?;

    let sending = tokio::spawn(async move {
        for message in MESSAGES {
            sleep(Duration::from_millis(20)).await;
            sender.post_send(Request::send(message))?;
            assert_eq!(sent.next().await?.ok()?.byte_len(), message.len());
        }
        io::Result::Ok(())
    });
    let receiving = tokio::spawn(async move {
        for message in MESSAGES {
            let completion = received.next().await?.ok()?;
            assert_eq!(completion.data(), message);
            println!("received {:?}", String::from_utf8_lossy(completion.data()));
        }
        io::Result::Ok(())
    });
    for task in [sending, receiving] {
        timeout(Duration::from_secs(30), task).await???;
    }
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
