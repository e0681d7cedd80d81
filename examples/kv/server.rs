//! The server, which owns the table and serves PUTs with a task for each client.

use crate::table::{self, BUCKET_BYTES, Layout, PROTOCOL, SLOT_BYTES};
use bnxt_re::{
    Access, AsyncQueuePair, ConnectRequest, Connection, Listener, ProtectionDomain, Region,
    Request, Status,
};
use std::io::Result;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use tokio::task::JoinSet;

pub struct Server {
    pd: ProtectionDomain,
    listener: Listener,
    store: Arc<Store>,
    max_clients: usize,
}

struct Store {
    /// The lock keeps PUTs apart. Clients read without it.
    region: Mutex<Region>,
    layout: Layout,
}

impl Server {
    pub fn bind(
        pd: &ProtectionDomain,
        address: &str,
        buckets: u32,
        max_clients: usize,
    ) -> Result<Self> {
        let slots = table::empty_slot().repeat(buckets as usize * BUCKET_BYTES / SLOT_BYTES);
        let region = pd.register(slots, Access::REMOTE_READ)?;
        let layout = Layout { start: region.remote(), buckets };
        let settings = Connection::builder().access(Access::REMOTE_READ);
        let listener = settings.private_data(&layout.to_bytes()).bind(pd.device(), address)?;
        Ok(Self {
            pd: pd.clone(),
            listener,
            store: Arc::new(Store { region: region.into(), layout }),
            max_clients,
        })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// Serves clients. Dropping the future disconnects them all.
    pub async fn run(self) -> Result<()> {
        let mut clients = JoinSet::new();
        loop {
            tokio::select! {
                // Clients that have left make room before the next one is counted.
                biased;
                Some(finished) = clients.join_next() => {
                    if let (peer, Err(error)) = finished? {
                        eprintln!("kv: dropped {peer}: {error}");
                    }
                }
                request = self.listener.request_async() => {
                    let (request, pd, store) = (request?, self.pd.clone(), self.store.clone());
                    if clients.len() >= self.max_clients {
                        request.reject(table::BUSY)?;
                        continue;
                    }
                    let peer = request.peer_addr();
                    clients.spawn(async move { (peer, serve(request, &pd, &store).await) });
                }
            }
        }
    }
}

async fn serve(request: ConnectRequest, pd: &ProtectionDomain, store: &Store) -> Result<()> {
    if !request.private_data().starts_with(PROTOCOL) {
        return Ok(request.reject(PROTOCOL)?);
    }
    // A client has one PUT at a time, so one receive is enough.
    let mut qp = pd.qp().depth(1, 1).rc()?;
    qp.post_recv(0, pd.buffer(SLOT_BYTES)?)?;
    request.accept(&mut qp)?;
    let qp = AsyncQueuePair::new(qp)?;
    loop {
        let put = qp.recv().await?;
        if put.status() == Status::Flushed {
            // The client has left.
            return Ok(());
        }
        let put = put.ok()?;
        let reply = [store.put(put.data())];
        qp.post_recv(0, put.into_buffers())?;
        _ = qp.post_send(Request::send(&reply))?.await?.ok()?;
    }
}

impl Store {
    fn put(&self, slot: &[u8]) -> u8 {
        let Some((key, _)) = table::decode(slot).filter(|(key, _)| !key.is_empty()) else {
            return table::MALFORMED;
        };
        let (region, start) = (self.region.lock().unwrap(), self.layout.bucket_of(key));
        let mut bucket = [0; BUCKET_BYTES];
        region.read(start, &mut bucket);
        // Slots fill in order and never empty, so a key's own slot comes before any empty one.
        let fits = |old| table::decode(old).is_some_and(|(old, _)| old == key || old.is_empty());
        let Some(index) = bucket.chunks(SLOT_BYTES).position(fits) else { return table::FULL };
        region.write(start + index * SLOT_BYTES, slot);
        table::STORED
    }
}
