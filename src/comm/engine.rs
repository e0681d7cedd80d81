//! One turn of progress: completions become fragments, and their records reach their layer.

use super::Failure;
use super::transport::wire::{Control, Kind, Record};
use super::transport::{Event, Network};
use super::window::Windows;
use crate::{Completion, Status};

const BATCH: usize = 16;
/// While rings keep bringing fragments, the CQs are polled on one turn in this many.
const CQ_SHARE: u32 = 8;

/// All of a job's state. One lock guards it.
pub struct Engine {
    pub network: Network,
    pub windows: Windows,
    pub turns: u32,
    /// Whether the progress thread is asleep with no tick to come.
    pub is_parked: bool,
    completions: Vec<Completion>,
}

impl Engine {
    pub fn new(network: Network) -> Self {
        let (windows, completions) = (Windows::default(), Vec::with_capacity(BATCH));
        Self { network, windows, turns: 0, is_parked: false, completions }
    }

    /// Does what can be done now, and says whether anything moved.
    #[inline(never)]
    pub fn turn(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        self.network.ship_drafts();
        let (mut moved, mut at) = (false, 0);
        while let Some(&rank) = self.network.ringed.get(at) {
            moved |= self.network.has_ring_news(rank) && self.deliver(rank);
            at += 1;
        }
        if !moved || self.turns.is_multiple_of(CQ_SHARE) {
            moved |= self.poll();
        }
        moved = self.follow_up(moved);
        if moved {
            self.network.ship_drafts();
        }
        moved
    }

    /// As a turn, in the middle of a stream of sends: it ends no burst, and ships no draft.
    #[inline(never)]
    pub fn reap(&mut self) -> bool {
        let moved = self.poll();
        self.follow_up(moved)
    }

    #[inline(always)]
    fn follow_up(&mut self, mut moved: bool) -> bool {
        if !self.network.newly_failed.is_empty() {
            self.mourn();
            moved = true;
        }
        if moved {
            self.windows.resume(&mut self.network);
        }
        moved
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        let mut moved = false;
        for rail in 0..self.network.rails.len() {
            match self.network.rails[rail].cq.poll_into(&mut self.completions, BATCH) {
                Ok(0) => {}
                Ok(_) => {
                    self.complete(rail);
                    moved = true;
                }
                Err(error) => self.network.break_down(error),
            }
        }
        moved
    }

    #[inline(never)]
    fn complete(&mut self, rail: usize) {
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            if completion.status() != Status::Success {
                self.empty_rings();
            }
            let rank = match self.network.on_completion(rail, completion) {
                None => continue,
                Some(Event::Stirred(rank)) => rank,
                Some(Event::Accessed(rank, errand, buffer)) => {
                    self.windows.on_accessed(rank, errand, buffer, &mut self.network);
                    rank
                }
            };
            self.deliver(rank);
        }
        self.completions = completions;
    }

    /// What a peer wrote before its connection failed still counts.
    #[cold]
    fn empty_rings(&mut self) {
        for rank in self.network.ringed.clone() {
            // The first may stop at a message.
            _ = self.deliver(rank) && self.deliver(rank);
        }
    }

    #[cold]
    fn mourn(&mut self) {
        while let Some(rank) = self.network.newly_failed.pop() {
            self.windows.on_failure(rank, &mut self.network);
        }
    }

    /// Takes a rank's fragments in order, and says if there was one.
    #[inline(never)]
    fn deliver(&mut self, rank: usize) -> bool {
        let outcome = self.take_fragments(rank);
        self.network.settle(rank, outcome).unwrap_or(true)
    }

    #[inline(always)]
    fn take_fragments(&mut self, rank: usize) -> Result<bool, Failure> {
        let mut any = false;
        while let Some(channel) = self.network.existing(rank) {
            let had_message = channel.inbox.has_message();
            let Some(fragment) = channel.next_fragment()? else { break };
            any = true;
            if !self.take_records(rank, fragment.records())? {
                return Ok(true);
            }
            let channel = self.network.existing(rank).expect("its stream goes on");
            channel.recycle(fragment)?;
            // A thread may be waiting for this message, and gets it while it is in the cache.
            if !had_message && channel.inbox.has_message() && channel.holds_no_fragment() {
                break;
            }
        }
        self.network.resume(rank).map(|()| any)
    }

    /// Acts on a fragment's records, and says whether the stream goes on.
    #[inline(always)]
    pub fn take_records(&mut self, rank: usize, mut records: &[u8]) -> Result<bool, Failure> {
        let mut channel = self.network.existing(rank).expect("its fragment has come");
        while !records.is_empty() {
            let record = Record::take(&mut records)?;
            if record.kind == Kind::MESSAGE && !channel.stream.is_parting {
                channel.on_message(record)?;
                continue;
            }
            self.take_other(rank, record)?;
            match self.network.existing(rank).filter(|channel| channel.is_live()) {
                Some(live) => channel = live,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn take_other(&mut self, rank: usize, record: Record<'_>) -> Result<(), Failure> {
        let channel = self.network.existing(rank).expect("its fragment has come");
        let (context, body) = (record.context, record.body());
        let control = (record.kind == Kind::CONTROL).then(|| Control::decode(body)).transpose()?;
        match (record.kind, control) {
            (_, Some(Control::Goodbye { taken, for_good })) => {
                self.network.on_goodbye(rank, taken, for_good);
                Ok(())
            }
            // Our goodbye has told the peer that these were not taken.
            _ if channel.stream.is_parting => Ok(()),
            (_, Some(Control::Window(notice))) => {
                self.windows.on_notice(rank, context, notice, &mut self.network)
            }
            (_, Some(control)) => channel.on_control(context, control),
            (Kind::PART, _) => channel.on_part(record),
            (Kind::OPERATIONS, _) => self.windows.on_operations(context, body, channel),
            (Kind::REPLY, _) => self.windows.fetches.on_reply(body, channel),
            _ => Err(Failure::Protocol("a record of an unknown kind")),
        }
    }
}
