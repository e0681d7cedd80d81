//! Large messages: the receiver opens the memory that the program will get, and the sender
//! writes to it.

use super::connection::{Path, Work};
use super::wire::{Context, Control};
use super::{Channel, Network};
use crate::api::Excerpt;
use crate::comm::Failure;
use crate::comm::message::Body;
use crate::comm::tally::{Kinds, Tally};
use crate::{Access, Buffer, Region, RemoteAddress};
use bnxt_re_os::prefer_huge_pages;
use zerocopy::FromZeros;

/// Enough to hide the round trip, and few enough for their memory to stay in the cache.
const AT_ONCE: usize = 3;
/// The same, for the pieces of a message.
pub const PIECES_AT_ONCE: usize = 8;

/// Some bytes of a large message.
pub enum Piece {
    Owned(Buffer),
    /// The sender waits while [`Transfers::has_lent`].
    Lent(Excerpt),
}

struct Transfer {
    id: u32,
    tally: Tally,
    to: Option<RemoteAddress>,
    /// Pieces that wait for that address, each with its offset.
    pieces: Vec<(Piece, usize)>,
    length: usize,
    supplied: usize,
}

/// The large messages that are on their way to one peer.
#[derive(Default)]
pub struct Transfers {
    open: Vec<Transfer>,
    next_id: u32,
    /// For each lent piece that has yet to be written, its message.
    lent: Vec<u32>,
}

impl Transfers {
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.open.len() < AT_ONCE
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn unfinished(&self) -> Tally {
        Tally { sends: self.open.iter().map(|transfer| transfer.tally.sends).sum(), writes: 0 }
    }

    pub fn has_lent(&self, id: u32) -> bool {
        self.lent.contains(&id)
    }

    /// A lent piece has been written.
    pub fn give_back(&mut self, id: u32) {
        if let Some(at) = self.lent.iter().position(|&of| of == id) {
            self.lent.swap_remove(at);
        }
    }

    fn position(&self, id: u32) -> Result<usize, Failure> {
        let at = self.open.iter().position(|transfer| transfer.id == id);
        at.ok_or(Failure::Protocol("an answer about no message"))
    }
}

/// The memory that a peer's message is being written to.
pub struct Landing {
    id: u32,
    context: Context,
    region: Region,
}

impl Network {
    /// While a large message is landing: a number that grows as it does. Its WRITEs leave no
    /// completion to show that.
    #[cold]
    pub fn landed_bytes(&self) -> Option<u64> {
        let mut channels = self.known.iter().filter_map(|&rank| self.channels[rank].as_deref());
        channels.find(|channel| !channel.stream.incoming.landings.is_empty())?;
        let counters = self.rails.iter().filter_map(|rail| rail.pool.pd.device().counters().ok());
        Some(counters.map(|counters| counters.served.bytes).sum())
    }
}

impl Channel {
    /// Gives a large message its place in the stream. Its bytes follow through [`Self::supply`].
    pub fn announce(&mut self, context: Context, length: usize) -> Result<u32, Failure> {
        let tally = self.begin_message(context, length);
        let transfers = &mut self.stream.outgoing.transfers;
        let id = transfers.next_id;
        transfers.next_id = id.wrapping_add(1);
        let pieces = Vec::new();
        transfers.open.push(Transfer { id, tally, to: None, pieces, length, supplied: 0 });
        self.tell(context, Control::Announce { id, length: length as u64 })?;
        self.ship().map(|()| id)
    }

    /// Whether another piece would soon be sent, rather than pile up.
    pub fn wants_piece(&self) -> bool {
        let waiting = self.stream.outgoing.transfers.open.iter().map(|open| open.pieces.len());
        waiting.sum::<usize>() + self.stream.connections[Path::Max as usize].load() < PIECES_AT_ONCE
    }

    /// Takes the next piece of a large message.
    pub fn supply(&mut self, id: u32, piece: Piece) -> Result<(), Failure> {
        let transfers = &mut self.stream.outgoing.transfers;
        let at = transfers.position(id)?;
        let transfer = &mut transfers.open[at];
        let offset = transfer.supplied;
        transfer.supplied += match &piece {
            Piece::Owned(buffer) => buffer.len(),
            Piece::Lent(excerpt) => {
                transfers.lent.push(id);
                excerpt.len()
            }
        };
        transfer.pieces.push((piece, offset));
        self.advance(at)
    }

    pub(super) fn on_accept(&mut self, id: u32, to: RemoteAddress) -> Result<(), Failure> {
        let at = self.stream.outgoing.transfers.position(id)?;
        self.stream.outgoing.transfers.open[at].to = Some(to);
        self.advance(at)
    }

    fn advance(&mut self, at: usize) -> Result<(), Failure> {
        let open = &mut self.stream.outgoing.transfers.open;
        let Transfer { to: Some(to), id, .. } = open[at] else { return Ok(()) };
        let write = |(piece, offset)| match piece {
            Piece::Owned(buffer) => Work::Write { buffer, to: to.at(offset) },
            Piece::Lent(excerpt) => Work::WriteLent { excerpt, to: to.at(offset), id },
        };
        let backlog = &mut self.stream.connections[Path::Max as usize].backlog;
        backlog.extend(open[at].pieces.drain(..).map(write));
        if open[at].supplied < open[at].length {
            return self.pump(Path::Max);
        }
        let tally = open.remove(at).tally;
        self.tell_after_rdma(Context::PROGRAM, Control::Landed { id }, tally)
    }

    pub(super) fn on_announce(
        &mut self,
        context: Context,
        id: u32,
        length: u64,
    ) -> Result<(), Failure> {
        let size = length as usize;
        self.admit(context, size)?;
        if self.stream.incoming.landings.len() >= AT_ONCE {
            return Err(Failure::Protocol("too many large messages at once"));
        }
        // New memory is not touched until the bytes come.
        let new = || u8::new_vec_zeroed(size).ok().inspect(prefer_huge_pages);
        let mut bytes =
            self.landing_room.take(size).or_else(new).ok_or(Failure::NoMemory(length))?;
        bytes.resize(size, 0);
        let region = self.pool.pd.register(bytes, Access::REMOTE_WRITE)?;
        let at = region.remote();
        self.stream.incoming.landings.push(Landing { id, context, region });
        self.inbox.await_large(context, id);
        self.tell(context, Control::Accept { id, at })?;
        self.ship()
    }

    pub(super) fn on_landed(&mut self, id: u32) -> Result<(), Failure> {
        let landings = &mut self.stream.incoming.landings;
        let at = landings.iter().position(|landing| landing.id == id);
        let landing = landings.remove(at.ok_or(Failure::Protocol("the end of no message"))?);
        self.inbox.fill(id, Body::landed(landing.region.revoke(), self.landing_room.clone()));
        self.counters.count(Kinds::RECEIVE, (landing.context == Context::PROGRAM).into());
        Ok(())
    }
}
