//! Work requests: their ids, and what is kept about them before and after they are posted.

use super::{Context, SendPath};
use crate::comm::OpCounts;
use crate::{BorrowedSlice, Buffer, RemoteAddress};

/// Identifies a get or an atomic. The serial number tells it from later users of the slot.
#[derive(Clone, Copy, Debug)]
pub struct FetchId {
    pub slot: usize,
    pub serial: u64,
}

/// The fields of a work request's id.
#[derive(Clone, Copy, Debug)]
pub enum WrId {
    /// A connection management datagram.
    Datagram { is_receive: bool },
    /// A request on one of a rank's connections.
    Connection { rank: usize, path: SendPath, is_receive: bool },
}

impl WrId {
    pub const fn id(self) -> u64 {
        match self {
            Self::Datagram { is_receive } => 4 | is_receive as u64,
            Self::Connection { rank, path, is_receive } => {
                (rank as u64) << 3 | (path as u64) << 1 | is_receive as u64
            }
        }
    }

    pub fn of(id: u64) -> Self {
        let (path, is_receive) = (SendPath::CONNECTIONS[id as usize >> 1 & 1], id & 1 != 0);
        match id & 4 {
            0 => Self::Connection { rank: (id >> 3) as usize, path, is_receive },
            _ => Self::Datagram { is_receive },
        }
    }
}

/// Identifies an RDMA READ or WRITE on a window.
#[derive(Clone, Copy, Debug)]
pub struct RmaTransfer {
    pub window: Context,
    pub chunk: RmaChunk,
}

/// Which part of a get or a put a transfer is.
#[derive(Clone, Copy, Debug)]
pub enum RmaChunk {
    Get { fetch: FetchId, offset: usize },
    Put { is_last: bool },
}

/// Some bytes of a large message.
pub enum Chunk {
    Owned(Buffer),
    /// A slice and its length. The sender must wait until it has been written.
    Borrowed(BorrowedSlice, usize),
}

/// A request in a connection's backlog.
pub enum Work {
    /// Records, with room for the trailer.
    Fragment { buffer: Buffer, sequence: u32, counts: OpCounts },
    /// A WRITE of part of the large message `id`.
    Write { chunk: Chunk, to: RemoteAddress, id: u32 },
    /// A READ or a WRITE on a window.
    Access { buffer: Buffer, at: RemoteAddress, rma: RmaTransfer, counts: OpCounts },
    /// Holds back what follows until the earlier READs have completed. A responder may deliver a
    /// SEND while it still serves a READ, or before the READ is retransmitted.
    Fence,
}

/// What to do when a signalled request completes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Posted {
    pub counts: OpCounts,
    pub rma: Option<RmaTransfer>,
    /// The large message whose borrowed bytes the request writes.
    pub borrowed: Option<u32>,
}
