//! A link that carries this engine's requests.

use super::Wake;
use crate::fabric::EngineAddress;
use crate::timers::RequesterId;
use crate::transport::shm::{
    Channel, CrossMemoryRequest, CrossMemoryWriter, Message, RequesterRing, Route, ShmRing,
};
use crate::wqe::WqePosition;
use bnxt_re_backend::QpNum;
use bnxt_re_hw::WqeType;
use bnxt_re_os::Barrier;
use bnxt_re_os::sync::tuning::{MAX_SPIN, PROBE_PERIOD, STREAK};
use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

/// A place in a QP's stream of requests, from which sending can start again.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendCursor {
    pub route: Route,
    pub wqe: WqePosition,
    /// The bytes of the message that come before it.
    pub offset: u32,
}

/// What a requester remembers of a fragment until its response comes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outstanding {
    pub id: RequesterId,
    pub at: SendCursor,
}

pub struct Outbound {
    pub ring: RequesterRing<Outstanding>,
    pub channel: Channel,
    barrier: Barrier,
    pub place: EngineAddress,
    /// The slots of QPs that resume when responses come.
    pub waiters: VecDeque<u32>,
    /// The slots of QPs that may hold a direct mapping or cross-memory access from this link.
    pub holders: BTreeSet<usize>,
    /// The count of responses at which a UD QP found the link stuck.
    pub stuck_at: Option<u32>,
    /// A count of responses that has stood since that time, which is `None` once the peer is woken.
    unmoved: Option<(u32, Option<Instant>)>,
    small_write_wakes: u32,
    cross_memory_writes: u32,
}

impl Outbound {
    pub fn new(ring: ShmRing, channel: Channel, barrier: Barrier, place: EngineAddress) -> Self {
        Self {
            ring: RequesterRing::new(ring),
            channel,
            barrier,
            place,
            waiters: VecDeque::new(),
            holders: BTreeSet::new(),
            stuck_at: None,
            unmoved: None,
            small_write_wakes: 0,
            cross_memory_writes: 0,
        }
    }

    /// Wakes the responder, if it is asleep. It follows each send.
    #[inline]
    pub fn notify_responder(&mut self) {
        if !self.ring.memory().responder().is_polling(self.barrier) {
            self.wake_responder();
        }
    }

    #[cold]
    fn wake_responder(&mut self) {
        if self.ring.memory().responder().needs_waking(self.barrier) {
            self.channel.wake(Wake::REQUEST);
            self.consider_cross_memory();
        }
    }

    /// Wakes the progress thread of a peer that is in polling mode but has stopped polling, if a
    /// one-sided request is waiting. The peer's program has no reason to poll for one.
    pub fn wake_if_stalled(&mut self, now: Instant) {
        let taken = self.ring.taken();
        self.unmoved.take_if(|(count, _)| *count != taken);
        if self.ring.is_waiting()
            && let (_, since) = self.unmoved.get_or_insert((taken, Some(now)))
            && since.take_if(|since| now - *since > MAX_SPIN / 4).is_some()
            && self.ring.outstanding().any(|(tag, _)| !tag.kind().is_send())
        {
            self.channel.wake(Wake::TAKE_OVER);
        }
    }

    /// Asks for cross-memory access, if small WRITEs keep waking the responder.
    fn consider_cross_memory(&mut self) {
        let Some(fragment) = self.ring.last_sent() else { return };
        let (tag, length) = (fragment.tag, fragment.remaining as usize);
        if tag.kind() != WqeType::RDMA_WRITE
            || !tag.first()
            || CrossMemoryWriter::last_piece(fragment.address, length).is_none()
        {
            return;
        }
        self.small_write_wakes = self.small_write_wakes.wrapping_add(1);
        if self.small_write_wakes.is_multiple_of(STREAK.into())
            && let connection = &self.channel.connection
            && let Some(writer) =
                connection.cross_memory.get_or_init(|| CrossMemoryWriter::open(connection))
        {
            let (responder, challenge) = (QpNum(fragment.route.to()), writer.challenge());
            let request = CrossMemoryRequest { responder, key: fragment.key, challenge };
            // If it is lost, another follows.
            let _ = self.channel.send(&Message::WantCrossMemory(request), &[]);
        }
    }

    pub fn cross_memory_writer(&self) -> Option<&CrossMemoryWriter> {
        self.channel.connection.cross_memory.get()?.as_ref()
    }

    /// Counts a WRITE that could use cross-memory access, and says whether it is to. The rest wake
    /// the responder, which is quicker if it can stay awake.
    pub fn takes_cross_memory_write(&mut self) -> bool {
        self.cross_memory_writes = self.cross_memory_writes.wrapping_add(1);
        !self.cross_memory_writes.is_multiple_of(PROBE_PERIOD.into())
    }
}
