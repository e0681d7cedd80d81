//! One RC QP, with its send tokens (free send queue slots) and its backlog.

use super::device::INLINE_BYTES;
use super::{Posted, RmaChunk, SendPath, Work, WrId};
use crate::comm::{Failure, Limits, OpCounts};
use crate::{Buffer, QueuePair, Request, Source};
use std::collections::VecDeque;

/// The bytes that unsignalled requests may hold before one is signalled. Each request counts as at
/// least an eighth of this.
const MAX_UNSIGNALLED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Connection {
    pub qp: Option<QueuePair>,
    /// Whether both QPs are connected.
    pub is_open: bool,
    pub backlog: VecDeque<Work>,
    /// The longest fragment that is posted inline.
    pub inline_bytes: usize,
    id: u64,
    tokens: u16,
    /// Requests posted since the last signalled one, and the limit on them.
    unsignalled: u16,
    max_unsignalled: u16,
    /// The bytes that those requests hold, as counted for `MAX_UNSIGNALLED_BYTES`.
    unsignalled_bytes: usize,
    /// Each outstanding signalled request, and the tokens that its completion returns.
    in_flight: VecDeque<(Posted, u16)>,
}

impl Connection {
    pub fn new(rank: usize, path: SendPath, limits: &Limits) -> Self {
        let (id, tokens) =
            (WrId::Connection { rank, path, is_receive: false }.id(), limits.send_tokens);
        Self { id, tokens, max_unsignalled: tokens / 2, ..Self::default() }
    }

    pub fn attach(&mut self, qp: QueuePair) {
        self.inline_bytes = qp.capabilities().max_inline.min(INLINE_BYTES) as usize;
        self.qp = Some(qp);
    }

    pub fn has_token(&self) -> bool {
        self.is_open && self.tokens != 0
    }

    /// The requests in the backlog, plus the outstanding signalled ones.
    pub fn load(&self) -> usize {
        self.backlog.len() + self.in_flight.len()
    }

    pub fn awaits_completion(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Takes the head of the backlog, unless it must wait for a credit or for READs.
    #[inline]
    pub fn next_work(&mut self, has_credit: bool) -> Option<Work> {
        let is_read = |(posted, _): &(Posted, u16)| {
            posted.rma.is_some_and(|rma| matches!(rma.chunk, RmaChunk::Get { .. }))
        };
        self.backlog.pop_front_if(|work| match work {
            Work::Fragment { .. } => has_credit,
            Work::Fence => !self.in_flight.iter().any(is_read),
            Work::Write { .. } | Work::Access { .. } => true,
        })
    }

    /// Whether the last request was unsignalled, so that only a later one can confirm it.
    pub fn has_unsignalled(&self) -> bool {
        self.unsignalled != 0
    }

    /// Counts a buffer that is about to be posted. Says whether to signal its request, so that the
    /// completion returns the earlier buffers.
    pub fn count_unsignalled(&mut self, length: usize) -> bool {
        self.unsignalled_bytes += length.max(MAX_UNSIGNALLED_BYTES / 8);
        self.unsignalled_bytes >= MAX_UNSIGNALLED_BYTES
    }

    /// Posts a request, which uses a token. With no `posted`, it is signalled only to recover
    /// tokens.
    #[inline(always)]
    pub fn post<D: Source>(
        &mut self,
        mut request: Request<D>,
        posted: Option<Posted>,
    ) -> Result<(), Failure> {
        let Some(qp) = &mut self.qp else { unreachable!("an open connection has its QP") };
        self.tokens -= 1;
        if posted.is_none() && self.unsignalled < self.max_unsignalled && self.tokens != 0 {
            self.unsignalled += 1;
            request = request.unsignalled();
        } else {
            let tokens = std::mem::take(&mut self.unsignalled) + 1;
            self.unsignalled_bytes = 0;
            self.in_flight.push_back((posted.unwrap_or_default(), tokens));
        }
        qp.post_send(request.id(self.id)).map_err(|refused| refused.error.into())
    }

    /// Retires the oldest signalled request, and recovers its tokens.
    pub fn complete(&mut self) -> Posted {
        let (posted, tokens) = self.in_flight.pop_front().unwrap_or_default();
        self.tokens += tokens;
        posted
    }

    pub fn post_receive(&mut self, buffer: Buffer) -> Result<(), Failure> {
        let Some(qp) = &mut self.qp else { return Ok(()) };
        qp.post_recv(self.id | 1, buffer).map_err(|refused| refused.error.into())
    }

    /// The operations that have not completed.
    pub fn unfinished(&self) -> OpCounts {
        let mut total = OpCounts::NONE;
        self.in_flight.iter().for_each(|(posted, _)| total += posted.counts);
        for work in &self.backlog {
            if let Work::Fragment { counts, .. } | Work::Access { counts, .. } = work {
                total += *counts;
            }
        }
        total
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::{Context, FetchId, RmaTransfer};
    use super::*;

    #[test]
    fn a_fence_waits_for_reads_and_for_nothing_else() {
        let get = RmaChunk::Get { fetch: FetchId { slot: 0, serial: 0 }, offset: 0 };
        let put = RmaChunk::Put { is_last: true };
        let mut connection = Connection::default();
        for chunk in [put, get, put] {
            let rma = Some(RmaTransfer { window: Context::of_window(0), chunk });
            connection.in_flight.push_back((Posted { rma, ..Posted::default() }, 1));
        }
        connection.backlog.push_back(Work::Fence);
        for _ in 0..2 {
            assert!(connection.next_work(true).is_none());
            connection.complete();
        }
        assert!(matches!(connection.next_work(false), Some(Work::Fence)));
        assert!(connection.awaits_completion());
    }
}
