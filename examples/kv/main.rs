//! A key-value store. A PUT is a message to the server, and a GET is a READ of the server's memory,
//! in which the server takes no part.
//!
//! ```sh
//! cargo run --example kv --features tokio -- serve 127.0.0.1:7471 &
//! cargo run --example kv --features tokio -- put 127.0.0.1:7471 colour blue
//! cargo run --example kv --features tokio -- get 127.0.0.1:7471 colour
//! ```
//!
//! With no arguments it does all three in one process. `BNXT_RE_NIC` moves it to a real device.

mod client;
mod server;
mod table;
#[cfg(test)]
mod tests;

use bnxt_re::{Device, ProtectionDomain};
use client::Client;
use server::Server;
use std::io::{Error, ErrorKind, Result};

const USAGE: &str = "usage: kv serve ADDRESS | put ADDRESS KEY VALUE | get ADDRESS KEY";
/// Room for 16,384 entries, in 4 MiB.
const BUCKETS: u32 = 2048;
/// Each client costs the server a QP, its CQs and a buffer.
const MAX_CLIENTS: usize = 256;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = run(&Vec::from_iter(arguments.iter().map(String::as_str))).await;
    u8::from(outcome.inspect_err(|error| eprintln!("kv: {error}")).is_err()).into()
}

async fn run(arguments: &[&str]) -> Result<()> {
    let pd = Device::open()?.alloc_pd()?;
    match *arguments {
        ["serve", address] => {
            let server = Server::bind(&pd, address, BUCKETS, MAX_CLIENTS)?;
            println!("listening at {}", server.local_addr());
            server.run().await
        }
        ["put", address, key, value] => put(&pd, address, key, value).await,
        ["get", address, key] => get(&pd, address, key).await,
        [] => {
            let server = Server::bind(&pd, "127.0.0.1:0", BUCKETS, MAX_CLIENTS)?;
            let address = server.local_addr().to_string();
            tokio::spawn(server.run());
            put(&pd, &address, "colour", "blue").await?;
            get(&pd, &address, "colour").await
        }
        _ => Err(Error::new(ErrorKind::InvalidInput, USAGE)),
    }
}

async fn put(pd: &ProtectionDomain, address: &str, key: &str, value: &str) -> Result<()> {
    Client::connect(pd, address).await?.put(key.as_bytes(), value.as_bytes()).await
}

async fn get(pd: &ProtectionDomain, address: &str, key: &str) -> Result<()> {
    let value = Client::connect(pd, address).await?.get(key.as_bytes()).await?;
    let value = value.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("no key {key:?}")))?;
    println!("{}", String::from_utf8_lossy(&value));
    Ok(())
}
