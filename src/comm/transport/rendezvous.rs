//! The rendezvous protocol for large messages. The receiver registers the memory that its program
//! will get, and the sender WRITEs to it.

use super::{Channel, Chunk, Context, Control, Network, SendPath, Work};
use crate::comm::{Body, Failure, Kinds, OpCounts};
use crate::{Access, Region, RemoteAddress};
use bnxt_re_os::prefer_huge_pages;
use zerocopy::FromZeros;

/// Concurrent large messages for each peer: enough to hide the round trip, and few enough for their
/// memory to stay in the cache.
const MAX_RENDEZVOUS: usize = 3;
/// Outstanding chunks for each peer, limited for the same reasons.
pub const MAX_CHUNKS: usize = 8;

struct RendezvousSend {
    id: u32,
    counts: OpCounts,
    to: Option<RemoteAddress>,
    /// Chunks that wait for the receiver's address, each with its offset.
    chunks: Vec<(Chunk, usize)>,
    length: usize,
    supplied: usize,
}

/// The large messages that are being sent to one peer.
#[derive(Default)]
pub struct RendezvousSends {
    open: Vec<RendezvousSend>,
    next_id: u32,
    /// The message id of each borrowed chunk that has yet to be written.
    borrowed: Vec<u32>,
}

impl RendezvousSends {
    pub fn has_room(&self) -> bool {
        self.open.len() < MAX_RENDEZVOUS
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn unfinished(&self) -> OpCounts {
        OpCounts { sends: self.open.iter().map(|send| send.counts.sends).sum(), writes: 0 }
    }

    pub fn has_borrowed(&self, id: u32) -> bool {
        self.borrowed.contains(&id)
    }

    /// A borrowed chunk of the message `id` has been written.
    pub fn on_written(&mut self, id: u32) {
        if let Some(at) = self.borrowed.iter().position(|&of| of == id) {
            self.borrowed.swap_remove(at);
        }
    }

    fn position(&self, id: u32) -> Result<usize, Failure> {
        let at = self.open.iter().position(|send| send.id == id);
        at.ok_or(Failure::Protocol("an answer about no message"))
    }
}

/// The memory that a peer's message is being written to.
pub struct RendezvousRecv {
    id: u32,
    context: Context,
    region: Region,
}

impl Network {
    /// While a large message is arriving at an emulated device, which polls drive, a count of bytes
    /// that shows progress. The sender's WRITEs give no completion here.
    #[cold]
    pub fn rendezvous_bytes(&self) -> Option<u64> {
        let mut channels = self.known.iter().filter_map(|&rank| self.get(rank));
        channels.find(|channel| !channel.stream.incoming.rendezvous.is_empty())?;
        let emulated = self.devices.iter().filter(|device| device.record.is_emulated);
        let counters = emulated.filter_map(|device| device.pool.pd.device().counters().ok());
        counters.map(|counters| counters.served.bytes).reduce(u64::wrapping_add)
    }
}

impl Channel {
    /// Sends the request for a large message, and returns its id. [`Self::supply`] gives the bytes.
    pub fn begin_rendezvous(&mut self, context: Context, length: usize) -> Result<u32, Failure> {
        let counts = self.begin_message(context, length);
        let rendezvous = &mut self.stream.outgoing.rendezvous;
        let id = rendezvous.next_id;
        rendezvous.next_id = id.wrapping_add(1);
        let chunks = Vec::new();
        rendezvous.open.push(RendezvousSend { id, counts, to: None, chunks, length, supplied: 0 });
        self.send_control_now(context, Control::RendezvousRequest { id, length: length as u64 })?;
        Ok(id)
    }

    /// Whether another chunk would be posted soon, rather than pile up.
    pub fn wants_chunk(&self) -> bool {
        let waiting = self.stream.outgoing.rendezvous.open.iter().map(|open| open.chunks.len());
        waiting.sum::<usize>() + self.stream.connections[SendPath::Max as usize].load() < MAX_CHUNKS
    }

    /// Adds the next chunk of a large message.
    pub fn supply(&mut self, id: u32, chunk: Chunk) -> Result<(), Failure> {
        let rendezvous = &mut self.stream.outgoing.rendezvous;
        let at = rendezvous.position(id)?;
        let send = &mut rendezvous.open[at];
        let offset = send.supplied;
        send.supplied += match &chunk {
            Chunk::Owned(buffer) => buffer.len(),
            Chunk::Borrowed(_, length) => {
                rendezvous.borrowed.push(id);
                *length
            }
        };
        send.chunks.push((chunk, offset));
        self.advance(at)
    }

    pub fn on_rendezvous_reply(&mut self, id: u32, to: RemoteAddress) -> Result<(), Failure> {
        let at = self.stream.outgoing.rendezvous.position(id)?;
        self.stream.outgoing.rendezvous.open[at].to = Some(to);
        self.advance(at)
    }

    fn advance(&mut self, at: usize) -> Result<(), Failure> {
        let open = &mut self.stream.outgoing.rendezvous.open;
        let RendezvousSend { to: Some(to), id, .. } = open[at] else { return Ok(()) };
        let write = |(chunk, offset)| Work::Write { chunk, to: to.at(offset), id };
        let backlog = &mut self.stream.connections[SendPath::Max as usize].backlog;
        backlog.extend(open[at].chunks.drain(..).map(write));
        if open[at].supplied < open[at].length {
            return self.post_backlog(SendPath::Max);
        }
        let counts = open.remove(at).counts;
        self.send_after_rdma(Context::PROGRAM, Control::RendezvousDone { id }, counts)
    }

    pub(super) fn on_rendezvous_request(
        &mut self,
        context: Context,
        id: u32,
        length: u64,
    ) -> Result<(), Failure> {
        let size = length as usize;
        self.admit(context, size)?;
        if self.stream.incoming.rendezvous.len() >= MAX_RENDEZVOUS {
            return Err(Failure::Protocol("too many large messages at once"));
        }
        // Zeroed memory from the allocator is not touched until the bytes arrive.
        let new = || u8::new_vec_zeroed(size).ok().inspect(prefer_huge_pages);
        let region = self.pool.register(|pd| {
            let Some(mut bytes) = self.large_buffers.take(size).or_else(new) else {
                return Ok(None);
            };
            bytes.resize(size, 0);
            pd.register(bytes, Access::REMOTE_WRITE).map(Some)
        });
        let region = region?.ok_or(Failure::NoMemory(length))?;
        let at = region.remote();
        self.stream.incoming.rendezvous.push(RendezvousRecv { id, context, region });
        self.inbox.await_large(context, id);
        self.send_control_now(context, Control::RendezvousReply { id, at })
    }

    pub(super) fn on_rendezvous_done(&mut self, id: u32) -> Result<(), Failure> {
        let rendezvous = &mut self.stream.incoming.rendezvous;
        let at = rendezvous.iter().position(|receive| receive.id == id);
        let receive = rendezvous.remove(at.ok_or(Failure::Protocol("the end of no message"))?);
        self.inbox.fill(id, Body::from_vec(receive.region.revoke(), self.large_buffers.clone()));
        self.counters.count(Kinds::RECEIVE, (receive.context == Context::PROGRAM).into());
        Ok(())
    }
}
