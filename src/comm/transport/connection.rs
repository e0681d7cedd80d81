//! One QP: its send tokens, and what waits for them.

use super::wire::Context;
use crate::api::Excerpt;
use crate::comm::tally::Tally;
use crate::comm::window::FetchId;
use crate::comm::{Failure, Limits};
use crate::{Buffer, QueuePair, RemoteAddress, Request, Source};
use std::collections::VecDeque;

/// The bytes in unsignalled requests' buffers, of which each counts as an eighth of this or more.
const MOST_LENT: usize = 16 << 10;

/// A way for a fragment to travel. The first two are the connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Eager,
    Max,
    Ring,
}

impl Path {
    pub const CONNECTIONS: [Self; 2] = [Self::Eager, Self::Max];
    pub const ALL: [Self; 3] = [Self::Eager, Self::Max, Self::Ring];

    /// How many fragments may be on it unanswered.
    #[inline(always)]
    pub fn credits(self, limits: &Limits) -> u8 {
        [limits.eager_credits, limits.max_credits, limits.ring_credits][self as usize]
    }

    /// The receives that a connection keeps posted. Credits go alone only once half of some
    /// path's are owed, so at most two such messages for each path can be on their way.
    pub fn receives(self, limits: &Limits) -> u32 {
        u32::from(self.credits(limits)) + if self == Self::Eager { 2 * 3 } else { 0 }
    }

    /// The size of a connection's fragments.
    pub fn bytes(self, limits: &Limits) -> usize {
        if self == Self::Eager { limits.eager_bytes } else { limits.max_bytes }
    }
}

/// What a request's id says.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    /// A connection request.
    Rail {
        is_receive: bool,
    },
    Connection {
        rank: usize,
        path: Path,
        is_receive: bool,
    },
}

impl Owner {
    #[inline(always)]
    pub fn id(self) -> u64 {
        match self {
            Self::Rail { is_receive } => 4 | u64::from(is_receive),
            Self::Connection { rank, path, is_receive } => {
                (rank as u64) << 3 | (path as u64) << 1 | u64::from(is_receive)
            }
        }
    }

    #[inline(always)]
    pub fn of(id: u64) -> Self {
        let (path, is_receive) = (Path::CONNECTIONS[id as usize >> 1 & 1], id & 1 != 0);
        match id & 4 {
            0 => Self::Connection { rank: (id >> 3) as usize, path, is_receive },
            _ => Self::Rail { is_receive },
        }
    }
}

/// What an RDMA READ or WRITE on a window is for.
#[derive(Clone, Copy, Debug)]
pub struct Errand {
    pub window: Context,
    pub purpose: Purpose,
}

/// The operation that it is a piece of.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Get { fetch: FetchId, offset: usize },
    Put { is_last: bool },
}

impl Purpose {
    /// Whether it is the piece that a put is counted by.
    pub fn ends_put(self) -> bool {
        matches!(self, Self::Put { is_last: true })
    }
}

/// A request that waits its turn.
#[derive(Debug)]
pub enum Work {
    /// Records, with room for the trailer.
    Fragment {
        buffer: Buffer,
        sequence: u32,
        tally: Tally,
    },
    Write {
        buffer: Buffer,
        to: RemoteAddress,
    },
    /// A WRITE from the program's own copy of the large message `id`.
    WriteLent {
        excerpt: Excerpt,
        to: RemoteAddress,
        id: u32,
    },
    Access {
        buffer: Buffer,
        at: RemoteAddress,
        errand: Errand,
        tally: Tally,
    },
}

/// What a signalled request's completion means.
#[derive(Clone, Copy, Debug, Default)]
pub struct Posted {
    pub tally: Tally,
    pub errand: Option<Errand>,
    /// The large message whose lent bytes it has written.
    pub lent: Option<u32>,
}

pub struct Connection {
    pub qp: Option<QueuePair>,
    /// Whether both ends are ready.
    pub is_open: bool,
    pub backlog: VecDeque<Work>,
    id: u64,
    tokens: u16,
    /// Requests since the last signalled one, and how many there may be.
    unsignalled: u16,
    most_unsignalled: u16,
    /// What the buffers of those requests weigh.
    lent: usize,
    /// Each signalled request, and the tokens that it gives back.
    in_flight: VecDeque<(Posted, u16)>,
}

impl Connection {
    pub fn new(rank: usize, path: Path, limits: &Limits) -> Self {
        Self {
            qp: None,
            is_open: false,
            backlog: VecDeque::new(),
            id: Owner::Connection { rank, path, is_receive: false }.id(),
            tokens: limits.send_tokens,
            unsignalled: 0,
            most_unsignalled: limits.send_tokens / 2,
            lent: 0,
            in_flight: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn has_token(&self) -> bool {
        self.is_open && self.tokens != 0
    }

    /// Requests that wait, or whose completions are still to come.
    #[inline]
    pub fn load(&self) -> usize {
        self.backlog.len() + self.in_flight.len()
    }

    pub fn awaits_completion(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether some request will give no completion unless another follows it.
    pub fn has_unsignalled(&self) -> bool {
        self.unsignalled != 0
    }

    /// Counts a buffer that is about to be posted, and says whether it is time for a completion to
    /// bring the buffers back.
    #[inline(always)]
    pub fn lend(&mut self, length: usize) -> bool {
        self.lent += length.max(MOST_LENT / 8);
        self.lent >= MOST_LENT
    }

    /// Spends a token. With no `posted`, the request is signalled only to get tokens back.
    #[inline(always)]
    pub fn post<D: Source>(
        &mut self,
        mut request: Request<D>,
        posted: Option<Posted>,
    ) -> Result<(), Failure> {
        let Some(qp) = &mut self.qp else { unreachable!("an open connection has its QP") };
        self.tokens -= 1;
        if posted.is_none() && self.unsignalled < self.most_unsignalled && self.tokens != 0 {
            self.unsignalled += 1;
            request = request.unsignalled();
        } else {
            let tokens = std::mem::take(&mut self.unsignalled) + 1;
            self.lent = 0;
            self.in_flight.push_back((posted.unwrap_or_default(), tokens));
        }
        qp.post_send(request.id(self.id)).map_err(|refused| refused.error.into())
    }

    /// Takes a completion of the send queue.
    #[inline]
    pub fn complete(&mut self) -> Posted {
        let (posted, tokens) = self.in_flight.pop_front().unwrap_or_default();
        self.tokens += tokens;
        posted
    }

    #[inline(always)]
    pub fn post_receive(&mut self, buffer: Buffer) -> Result<(), Failure> {
        let Some(qp) = &mut self.qp else { return Ok(()) };
        qp.post_recv(self.id | 1, buffer).map_err(|refused| refused.error.into())
    }

    /// The operations that have not completed.
    pub fn unfinished(&self) -> Tally {
        let mut total = Tally::NONE;
        self.in_flight.iter().for_each(|(posted, _)| total += posted.tally);
        for work in &self.backlog {
            if let Work::Fragment { tally, .. } | Work::Access { tally, .. } = work {
                total += *tally;
            }
        }
        total
    }
}
