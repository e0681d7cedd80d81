//! The client, which any number of tasks may share. Each of its futures may be dropped at any time.

use crate::table::{self, BUCKET_BYTES, Layout, Lookup, PROTOCOL};
use bnxt_re::{Access, AsyncQueuePair, Buffer, Completion, Connection, ProtectionDomain, Request};
use std::io::{Error, ErrorKind, Result};
use std::time::{Duration, Instant};
use tokio::sync::Mutex;

/// How long a slot may stay torn. Only a server that stops in the middle of a write takes so long.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Client {
    qp: AsyncQueuePair,
    layout: Layout,
    /// Buffers for reuse, since registering memory is slow.
    spare: std::sync::Mutex<Vec<Buffer>>,
    /// The lock keeps to one PUT at a time.
    last_reply: Mutex<Reply>,
}

/// What has become of the last PUT's reply.
#[derive(Default)]
enum Reply {
    #[default]
    Taken,
    Due,
    /// Its receive has failed for this reason. None is posted now, so no other reply can come.
    Failed(String),
}

impl Client {
    pub async fn connect(pd: &ProtectionDomain, address: &str) -> Result<Self> {
        let mut qp = pd.qp().depth(32, 1).rc()?;
        qp.post_recv(0, pd.buffer(1)?)?;
        let settings = Connection::builder().private_data(PROTOCOL).access(Access::empty());
        let connection = settings.connect_async(&mut qp, address).await?;
        let layout = Layout::from_bytes(connection.private_data())
            .ok_or_else(|| Error::new(ErrorKind::InvalidData, "that is not a kv server"))?;
        let (spare, last_reply) = Default::default();
        Ok(Self { qp: AsyncQueuePair::new(qp)?, layout, spare, last_reply })
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let (bucket, start) = (self.layout.start.at(self.layout.bucket_of(key)), Instant::now());
        while start.elapsed() < TIMEOUT {
            let room = self.qp.reserve().await?;
            let read = room.post_send(Request::read(self.buffer(BUCKET_BYTES)?, bucket))?;
            let read = read.await?.ok()?;
            let outcome = match table::look_up(read.data(), key) {
                Lookup::Found(value) => Some(Some(value.to_vec())),
                Lookup::Absent => Some(None),
                Lookup::Torn => None,
            };
            self.recycle(read);
            if let Some(value) = outcome {
                return Ok(value);
            }
        }
        Err(Error::new(ErrorKind::TimedOut, "the key's bucket stays torn"))
    }

    pub async fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let slot = table::encode(key, value)?;
        let mut last_reply = self.last_reply.lock().await;
        match &*last_reply {
            Reply::Taken => {}
            // The last PUT has failed, or its future was dropped.
            Reply::Due => _ = self.reply(&mut last_reply).await?,
            Reply::Failed(reason) => {
                return Err(Error::new(ErrorKind::NotConnected, reason.clone()));
            }
        }
        let room = self.qp.reserve().await?;
        let mut message = self.buffer(slot.len())?;
        message.copy_from_slice(&slot);
        let sent = room.post_send(Request::send(message))?;
        *last_reply = Reply::Due;
        self.recycle(sent.await?.ok()?);
        match self.reply(&mut last_reply).await? {
            Some(table::STORED) => Ok(()),
            Some(table::FULL) => {
                Err(Error::new(ErrorKind::StorageFull, "the key's bucket is full"))
            }
            _ => Err(Error::new(ErrorKind::InvalidData, "the server did not understand the PUT")),
        }
    }

    async fn reply(&self, state: &mut Reply) -> Result<Option<u8>> {
        let code = self.read_and_repost(self.qp.recv().await?);
        *state =
            code.as_ref().map_or_else(|error| Reply::Failed(error.to_string()), |_| Reply::Taken);
        code
    }

    fn read_and_repost(&self, reply: Completion) -> Result<Option<u8>> {
        let reply = reply.ok()?;
        let code = reply.data().first().copied();
        self.qp.post_recv(0, reply.into_buffers())?;
        Ok(code)
    }

    fn buffer(&self, len: usize) -> Result<Buffer> {
        if self.spare.lock().unwrap().is_empty() {
            self.qp.take_abandoned()?.into_iter().for_each(|completion| self.recycle(completion));
        }
        let spare = self.spare.lock().unwrap().pop();
        let mut buffer = spare.map_or_else(|| self.qp.pd().buffer(BUCKET_BYTES), Ok)?;
        buffer.set_len(len);
        Ok(buffer)
    }

    fn recycle(&self, completion: Completion) {
        self.spare.lock().unwrap().extend(completion.into_buffers());
    }
}
