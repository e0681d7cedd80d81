//! The rendezvous protocol for large messages. The receiver registers the memory that its program
//! will get, and the sender WRITEs to it. If that memory cannot be registered, the sender copies the
//! message into maximum-size fragments instead, whose receives are already posted.

use super::{Channel, Chunk, Context, Control, Kind, Network, SendPath, Work};
use crate::comm::{Body, Failure, Kinds, OpCounts};
use crate::{Access, Region, RemoteAddress};
use bnxt_re_os::prefer_huge_pages;
use zerocopy::FromZeros;

/// Concurrent large messages for each peer: enough to hide the round trip, and few enough for their
/// memory to stay in the cache.
const MAX_RENDEZVOUS: usize = 3;
/// Outstanding chunks for each peer, limited for the same reasons.
pub const MAX_CHUNKS: usize = 8;

/// The receiver's reply to the request for a large message.
#[derive(Clone, Copy)]
enum Reply {
    Awaited,
    WriteTo(RemoteAddress),
    /// It must go in fragments, which have taken `copied` bytes so far.
    Unregistered {
        copied: usize,
    },
}

struct RendezvousSend {
    id: u32,
    counts: OpCounts,
    reply: Reply,
    /// Chunks that wait for the reply or to be copied, each with its offset.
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

    /// Whether the message `id` has yet to be supplied or posted.
    pub fn is_open(&self, id: u32) -> bool {
        self.position(id).is_ok()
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

    fn set_reply(&mut self, id: u32, reply: Reply) -> Result<usize, Failure> {
        let at = self.position(id)?;
        let Reply::Awaited = self.open[at].reply else {
            return Err(Failure::Protocol("a second answer about a message"));
        };
        self.open[at].reply = reply;
        Ok(at)
    }
}

/// The memory that a peer's message is being written to.
pub struct RendezvousRecv {
    id: u32,
    context: Context,
    destination: Destination,
}

enum Destination {
    Registered(Region),
    /// The bytes that have come in fragments, of `length` in all.
    Unregistered {
        bytes: Vec<u8>,
        length: usize,
    },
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
        let (reply, chunks) = (Reply::Awaited, Vec::new());
        rendezvous.open.push(RendezvousSend { id, counts, reply, chunks, length, supplied: 0 });
        self.send_control_now(context, Control::RendezvousRequest { id, length: length as u64 })?;
        Ok(id)
    }

    /// Whether another chunk would be posted soon, rather than pile up.
    pub fn wants_chunk(&self) -> bool {
        let waiting = self.stream.outgoing.rendezvous.open.iter().map(|open| open.chunks.len());
        waiting.sum::<usize>() + self.stream.connections[SendPath::Max as usize].load() < MAX_CHUNKS
    }

    /// Adds the next chunk of a large message. If the message must go in fragments, its borrowed
    /// chunks are discarded, and it stays open until it is supplied again with owned ones.
    pub fn supply(&mut self, id: u32, chunk: Chunk) -> Result<(), Failure> {
        let rendezvous = &mut self.stream.outgoing.rendezvous;
        let at = rendezvous.position(id)?;
        let send = &mut rendezvous.open[at];
        let offset = send.supplied;
        send.supplied += match &chunk {
            Chunk::Owned(buffer) => buffer.len(),
            Chunk::Borrowed(..) if matches!(send.reply, Reply::Unregistered { .. }) => {
                return Ok(());
            }
            Chunk::Borrowed(_, length) => {
                rendezvous.borrowed.push(id);
                *length
            }
        };
        send.chunks.push((chunk, offset));
        self.advance(at)
    }

    pub fn on_rendezvous_reply(&mut self, id: u32, to: RemoteAddress) -> Result<(), Failure> {
        let at = self.stream.outgoing.rendezvous.set_reply(id, Reply::WriteTo(to))?;
        self.advance(at)
    }

    #[cold]
    pub fn on_rendezvous_unregistered(&mut self, id: u32) -> Result<(), Failure> {
        let rendezvous = &mut self.stream.outgoing.rendezvous;
        let at = rendezvous.set_reply(id, Reply::Unregistered { copied: 0 })?;
        if rendezvous.has_borrowed(id) {
            rendezvous.borrowed.retain(|&of| of != id);
            rendezvous.open[at].chunks.clear();
            rendezvous.open[at].supplied = 0;
        }
        self.advance(at)
    }

    fn advance(&mut self, at: usize) -> Result<(), Failure> {
        let open = &mut self.stream.outgoing.rendezvous.open;
        let (id, to) = match open[at].reply {
            Reply::Awaited => return Ok(()),
            Reply::WriteTo(to) => (open[at].id, to),
            Reply::Unregistered { .. } => return self.send_unregistered(),
        };
        let write = |(chunk, offset)| Work::Write { chunk, to: to.at(offset), id };
        let backlog = &mut self.stream.connections[SendPath::Max as usize].backlog;
        backlog.extend(open[at].chunks.drain(..).map(write));
        if open[at].supplied < open[at].length {
            return self.post_backlog(SendPath::Max);
        }
        self.end_rendezvous(at)
    }

    fn end_rendezvous(&mut self, at: usize) -> Result<(), Failure> {
        let RendezvousSend { id, counts, .. } = self.stream.outgoing.rendezvous.open.remove(at);
        self.send_after_rdma(Context::PROGRAM, Control::RendezvousDone { id }, counts)
    }

    /// Copies the messages that must go in fragments, with only a few outstanding at a time.
    #[inline(never)]
    pub(super) fn send_unregistered(&mut self) -> Result<(), Failure> {
        while self.stream.connections[SendPath::Max as usize].load() < MAX_CHUNKS {
            let open = &mut self.stream.outgoing.rendezvous.open;
            let next = open.iter().enumerate().find_map(|(at, send)| match send.reply {
                Reply::Unregistered { copied } if !send.chunks.is_empty() => Some((at, copied)),
                _ => None,
            });
            let Some((at, copied)) = next else { break };
            let (Chunk::Owned(buffer), offset) = open[at].chunks.remove(0) else {
                unreachable!("its borrowed chunks were discarded")
            };
            let (id, rest) = (open[at].id.to_le_bytes(), &buffer[copied - offset..]);
            let bytes = &rest[..rest.len().min(self.limits.largest_fragment_message() - id.len())];
            self.send_on_max(
                Kind::RENDEZVOUS_DATA,
                Context::PROGRAM,
                [&id, bytes],
                OpCounts::NONE,
            )?;
            let (send, copied) =
                (&mut self.stream.outgoing.rendezvous.open[at], copied + bytes.len());
            send.reply = Reply::Unregistered { copied };
            if bytes.len() < rest.len() {
                send.chunks.insert(0, (Chunk::Owned(buffer), offset));
            } else {
                self.pool.give(buffer);
            }
            if copied == send.length {
                self.end_rendezvous(at)?;
            }
        }
        Ok(())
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
        let region = self.pool.register_optional(|pd| {
            let Some(mut bytes) = self.large_buffers.take(size).or_else(new) else {
                return Ok(None);
            };
            bytes.resize(size, 0);
            pd.register(bytes, Access::REMOTE_WRITE).map(Some)
        });
        let (reply, destination) = if let Ok(region) = region {
            let region = region.ok_or(Failure::NoMemory(length))?;
            (Control::RendezvousReply { id, at: region.remote() }, Destination::Registered(region))
        } else {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(size).map_err(|_| Failure::NoMemory(length))?;
            (
                Control::RendezvousUnregistered { id },
                Destination::Unregistered { bytes, length: size },
            )
        };
        self.stream.incoming.rendezvous.push(RendezvousRecv { id, context, destination });
        self.inbox.await_large(context, id);
        self.send_control_now(context, reply)
    }

    #[cold]
    pub fn on_rendezvous_data(&mut self, body: &[u8]) -> Result<(), Failure> {
        const STRAY: Failure = Failure::Protocol("bytes that belong to no large message");
        let (id, data) = body.split_first_chunk().ok_or(STRAY)?;
        let mut receives = self.stream.incoming.rendezvous.iter_mut();
        let receive = receives.find(|receive| receive.id == u32::from_le_bytes(*id));
        match &mut receive.ok_or(STRAY)?.destination {
            Destination::Unregistered { bytes, length } if data.len() <= *length - bytes.len() => {
                bytes.extend_from_slice(data);
                Ok(())
            }
            _ => Err(STRAY),
        }
    }

    pub(super) fn on_rendezvous_done(&mut self, id: u32) -> Result<(), Failure> {
        let rendezvous = &mut self.stream.incoming.rendezvous;
        let at = rendezvous.iter().position(|receive| receive.id == id);
        let receive = rendezvous.remove(at.ok_or(Failure::Protocol("the end of no message"))?);
        let bytes = match receive.destination {
            Destination::Registered(region) => region.revoke(),
            Destination::Unregistered { bytes, length } if bytes.len() == length => bytes,
            Destination::Unregistered { .. } => {
                return Err(Failure::Protocol("a message cut short"));
            }
        };
        self.inbox.fill(id, Body::from_vec(bytes, self.large_buffers.clone()));
        self.counters.count(Kinds::RECEIVE, (receive.context == Context::PROGRAM).into());
        Ok(())
    }
}
