//! Tests on the emulator, with its checker on, and with faults that a real network seldom gives.

use crate::client::Client;
use crate::server::Server;
use crate::table::{self, Lookup};
use bnxt_re::{Connection, Device, Fabric, ProtectionDomain};
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::{JoinHandle, JoinSet};

const MAX_CLIENTS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(20);

/// A server with one bucket, and a device for its clients.
struct Fixture {
    server: ProtectionDomain,
    clients: ProtectionDomain,
    address: String,
    serving: JoinHandle<Result<()>>,
}

impl Fixture {
    /// Gives both devices these fault rules.
    fn new(faults: &str) -> Self {
        let fabric = Fabric::private().unwrap();
        let builder = Device::builder().fabric(&fabric).check().faults(faults.parse().unwrap());
        let [server, clients] =
            [(); 2].map(|()| builder.clone().open().unwrap().alloc_pd().unwrap());
        let bound = Server::bind(&server, "127.0.0.1:0", 1, MAX_CLIENTS).unwrap();
        let address = bound.local_addr().to_string();
        Self { server, clients, address, serving: tokio::spawn(bound.run()) }
    }

    async fn client(&self) -> Client {
        Client::connect(&self.clients, &self.address).await.unwrap()
    }

    fn inject(&self, faults: &str) {
        self.clients.device().inject(&faults.parse().unwrap()).unwrap();
    }

    fn assert_no_findings(&self) {
        for pd in [&self.server, &self.clients] {
            let findings = pd.device().findings().unwrap();
            assert!(findings.is_empty(), "{findings:#?}");
        }
    }
}

#[tokio::test]
async fn a_get_is_one_read_and_no_message() -> Result<()> {
    let fixture = Fixture::new("");
    let client = fixture.client().await;
    client.put(b"colour", b"red").await?;
    client.put(b"colour", b"blue").await?;

    // Any SEND would now fail, and so would a third READ.
    fixture.inject("on=send status=retry_exc_err; on=read nth=3 status=retry_exc_err");
    assert_eq!(client.get(b"colour").await?.unwrap(), b"blue");
    assert_eq!(client.get(b"shape").await?, None);
    fixture.assert_no_findings();
    Ok(())
}

#[tokio::test]
async fn the_limits_are_errors() -> Result<()> {
    let fixture = Fixture::new("");
    let client = fixture.client().await;
    for key in 0..8 {
        client.put(&[key], &[key; table::MAX_ENTRY - 1]).await?;
    }
    assert_eq!(client.put(&[8], b"").await.unwrap_err().kind(), ErrorKind::StorageFull);
    let too_long = client.put(&[0], &[0; table::MAX_ENTRY]).await;
    assert_eq!(too_long.unwrap_err().kind(), ErrorKind::InvalidInput);

    let (settings, mut qp) =
        (Connection::builder().private_data(b"kv/2"), fixture.clients.qp().rc()?);
    let refused = settings.connect_async(&mut qp, &fixture.address).await;
    let Err(bnxt_re::Error::Rejected { private_data, .. }) = refused else { panic!("{refused:?}") };
    assert!(private_data.starts_with(table::PROTOCOL));
    Ok(())
}

#[tokio::test]
async fn a_client_beyond_the_limit_is_rejected_until_another_leaves() -> Result<()> {
    let fixture = Fixture::new("");
    let mut clients = Vec::new();
    for _ in 0..MAX_CLIENTS {
        clients.push(fixture.client().await);
    }
    let connect = || Client::connect(&fixture.clients, &fixture.address);
    let error = connect().await.err().unwrap().to_string();
    assert!(error.contains("too many clients"), "{error}");

    clients.pop();
    let admitted = async { while connect().await.is_err() {} };
    tokio::time::timeout(TIMEOUT, admitted).await?;
    clients[0].put(b"key", b"value").await
}

#[test]
fn no_mix_of_two_versions_passes_for_either() {
    let [old, new] = [1, 2].map(|byte| table::encode(b"key", &[byte; 200]).unwrap());
    let differing = (0..table::SLOT_BYTES).filter(|&at| old[at] != new[at]);
    for at in differing {
        // One byte has landed, or all but that one, or all before it.
        let [mut first, mut last, mut prefix] = [old, new, old];
        (first[at], last[at]) = (new[at], old[at]);
        prefix[..=at].copy_from_slice(&new[..=at]);
        for torn in [first, last, prefix].into_iter().filter(|mix| *mix != new) {
            let bucket = [table::empty_slot(), torn].concat();
            assert_eq!(table::look_up(&bucket, b"key"), Lookup::Torn);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn readers_see_whole_values_in_order_under_chaos() -> Result<()> {
    const LAST: u8 = 200;
    let fixture = Fixture::new("chaos=7");
    let (writer, reader) = (fixture.client().await, Arc::new(fixture.client().await));
    writer.put(b"key", &[0; 200]).await?;
    let read_until_last = |reader: Arc<Client>| async move {
        let mut seen = 0;
        while seen != LAST {
            let value = reader.get(b"key").await.unwrap().unwrap();
            assert!(value[0] >= seen && value == [value[0]; 200], "{value:?} after {seen}");
            seen = value[0];
        }
    };
    // There are more readers than the send queue has room for.
    let readers: JoinSet<_> = (0..40).map(|_| read_until_last(reader.clone())).collect();
    for version in 1..=LAST {
        writer.put(b"key", &[version; 200]).await?;
    }
    readers.join_all().await;
    fixture.assert_no_findings();
    Ok(())
}

#[tokio::test]
async fn lost_packets_lose_no_put() -> Result<()> {
    // The first loss is a PUT, and the second a READ.
    let fixture = Fixture::new("");
    fixture.inject("on=send nth=2 drop=true; on=read nth=3 drop=true");
    let client = fixture.client().await;
    for version in 0..4 {
        client.put(b"key", &[version]).await?;
        assert_eq!(client.get(b"key").await?.unwrap(), [version]);
    }
    assert_eq!(fixture.clients.device().faults_fired()?, [1, 1]);
    Ok(())
}

#[tokio::test]
async fn calls_that_time_out_leave_the_client_usable() -> Result<()> {
    let fixture = Fixture::new("");
    let client = fixture.client().await;
    fixture.inject("on=any nth=1 delay=60s");
    for version in 0..3 {
        let value = [version];
        let both = async { tokio::join!(client.put(b"key", &value), client.get(b"key")) };
        assert!(tokio::time::timeout(Duration::from_millis(5), both).await.is_err());
    }
    fixture.clients.device().clear_faults()?;
    client.put(b"key", b"last").await?;
    assert_eq!(client.get(b"key").await?.unwrap(), b"last");
    fixture.assert_no_findings();
    Ok(())
}

#[tokio::test]
async fn a_failed_connection_is_an_error_for_that_client_alone() -> Result<()> {
    let fixture = Fixture::new("");
    let (unlucky, other) = (fixture.client().await, fixture.client().await);
    other.put(b"key", b"value").await?;
    fixture.inject("on=read nth_qp=1 status=retry_exc_err");
    let error = unlucky.get(b"key").await.unwrap_err().to_string();
    assert!(error.contains("RETRY_EXC_ERR"), "{error}");
    assert_eq!(other.get(b"key").await?.unwrap(), b"value");
    assert_eq!(fixture.client().await.get(b"key").await?.unwrap(), b"value");
    Ok(())
}

#[tokio::test]
async fn a_client_notices_that_its_server_has_stopped() -> Result<()> {
    let fixture = Fixture::new("");
    let client = fixture.client().await;
    fixture.serving.abort();
    assert!(fixture.serving.await.unwrap_err().is_cancelled());
    for _ in 0..5 {
        let put = tokio::time::timeout(TIMEOUT, client.put(b"key", b"value"));
        assert!(put.await.expect("the PUT hangs").is_err());
    }
    let again = Client::connect(&fixture.clients, &fixture.address).await;
    assert_eq!(again.err().unwrap().kind(), ErrorKind::ConnectionRefused);
    Ok(())
}
