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
use std::collections::{BTreeSet, VecDeque};

/// After this many wake-ups for small WRITEs, the requester asks for cross-memory access.
const WAKES_PER_REQUEST: u32 = 32;
/// One cross-memory write in this many goes through the link instead. That wakes the responder,
/// which is quicker if it can stay awake.
const WRITES_PER_WAKE: u32 = 128;
/// The poll budgets for which a one-sided request waits before the peer's progress thread is woken.
const STALLED_BUDGETS: u8 = 4;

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
    /// The count of responses when the last poll budget ran out, and for how many it has stood.
    unmoved: (u32, u8),
    small_write_wakes: u32,
    cross_memory_writes: u32,
    /// Opened at the first request. It holds none if the kernel has refused.
    writer: Option<Option<CrossMemoryWriter>>,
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
            unmoved: (0, 0),
            small_write_wakes: 0,
            cross_memory_writes: 0,
            writer: None,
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
    pub fn wake_if_stalled(&mut self) {
        let taken = self.ring.taken();
        let waited =
            if self.ring.is_waiting() && self.unmoved.0 == taken { self.unmoved.1 } else { 0 };
        self.unmoved = (taken, waited.saturating_add(1));
        if waited == STALLED_BUDGETS && self.ring.outstanding().any(|(it, _)| !it.kind().is_send())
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
        if self.small_write_wakes.is_multiple_of(WAKES_PER_REQUEST)
            && let Some(writer) =
                self.writer.get_or_insert_with(|| CrossMemoryWriter::open(&self.channel))
        {
            let (responder, challenge) = (QpNum(fragment.route.to()), writer.challenge());
            let request = CrossMemoryRequest { responder, key: fragment.key, challenge };
            // If it is lost, another follows.
            let _ = self.channel.send(&Message::WantCrossMemory(request), &[]);
        }
    }

    pub fn cross_memory_writer(&self) -> Option<&CrossMemoryWriter> {
        self.writer.as_ref()?.as_ref()
    }

    /// Counts a WRITE that could use cross-memory access, and says whether it is to.
    pub fn takes_cross_memory_write(&mut self) -> bool {
        self.cross_memory_writes = self.cross_memory_writes.wrapping_add(1);
        !self.cross_memory_writes.is_multiple_of(WRITES_PER_WAKE)
    }
}
