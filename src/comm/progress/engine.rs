//! The engine, and one progress pass: it polls the rings and the CQs, and hands each record to its
//! layer.

use crate::comm::Failure;
use crate::comm::rma::{WindowAccess, Windows};
use crate::comm::transport::{Context, Control, Event, Kind, Network, WireRecord};
use crate::{Completion, Status};

const BATCH: usize = 16;
/// While the rings keep delivering fragments, the CQs are polled once in this many passes.
const PASSES_PER_CQ_POLL: u32 = 8;

/// All of a job's state. One lock guards it.
pub struct Engine {
    pub network: Network,
    pub windows: Windows,
    pub passes: u32,
    /// Whether the progress thread is asleep, and will not wake at the next tick.
    pub is_parked: bool,
    completions: Vec<Completion>,
}

impl Engine {
    pub fn new(network: Network) -> Self {
        let (windows, completions) = (Windows::default(), Vec::with_capacity(BATCH));
        Self { network, windows, passes: 0, is_parked: false, completions }
    }

    /// An open window, with all that its operations need.
    pub fn access(&mut self, window: Context) -> Option<WindowAccess<'_>> {
        let Self { windows: Windows { open, fetches, .. }, network, .. } = self;
        Some(WindowAccess { state: open.get_mut(&window)?, fetches, network })
    }

    /// Runs one progress pass, and says whether there was any work.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.passes = self.passes.wrapping_add(1);
        self.network.close_fragments();
        let (mut progressed, mut at) = (false, 0);
        while let Some(&rank) = self.network.ring_ranks.get(at) {
            let has_fragment = self.network.existing(rank).is_some_and(|it| it.ring_has_fragment());
            progressed |= has_fragment && self.deliver(rank);
            at += 1;
        }
        if !progressed || self.passes.is_multiple_of(PASSES_PER_CQ_POLL) {
            progressed |= self.poll();
        }
        progressed = self.finish_pass(progressed);
        if progressed {
            self.network.close_fragments();
        }
        progressed
    }

    /// Handles completions in the middle of a stream of sends. Unlike a pass, it does not end the
    /// burst or send the open fragments.
    #[inline(never)]
    pub fn poll_completions(&mut self) -> bool {
        let progressed = self.poll();
        self.finish_pass(progressed)
    }

    #[inline]
    fn finish_pass(&mut self, mut progressed: bool) -> bool {
        if !self.network.newly_failed.is_empty() {
            self.report_failures();
            progressed = true;
        }
        if progressed {
            self.windows.resume(&mut self.network);
        }
        progressed
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        let mut progressed = false;
        for index in 0..self.network.devices.len() {
            match self.network.devices[index].cq.poll_into(&mut self.completions, BATCH) {
                Ok(0) => {}
                Ok(_) => {
                    self.complete(index);
                    progressed = true;
                }
                Err(error) => self.network.fail_all(error),
            }
        }
        progressed
    }

    #[inline(never)]
    fn complete(&mut self, index: usize) {
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            if completion.status() != Status::Success {
                self.drain_rings();
            }
            let rank = match self.network.on_completion(index, completion) {
                None => continue,
                Some(Event::Activity(rank)) => rank,
                Some(Event::RmaDone(rank, rma, buffer)) => {
                    self.windows.on_rma_done(rank, rma, buffer, &mut self.network);
                    rank
                }
            };
            self.deliver(rank);
        }
        self.completions = completions;
    }

    /// Delivers what peers wrote to their rings before a connection failed.
    #[cold]
    fn drain_rings(&mut self) {
        for rank in self.network.ring_ranks.clone() {
            // The first call may stop at a message.
            _ = self.deliver(rank) && self.deliver(rank);
        }
    }

    #[cold]
    fn report_failures(&mut self) {
        while let Some(rank) = self.network.newly_failed.pop() {
            self.windows.on_failure(rank, &mut self.network);
        }
    }

    /// Handles a rank's fragments in order, and says whether there was any.
    #[inline(never)]
    fn deliver(&mut self, rank: usize) -> bool {
        let outcome = self.take_fragments(rank);
        self.network.track(rank, outcome).unwrap_or(true)
    }

    #[inline]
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
            // Stop here: a thread may be waiting for this message, and can take it while it is in
            // the cache.
            if !had_message && channel.inbox.has_message() && channel.holds_no_fragment() {
                break;
            }
        }
        self.network.resume(rank).map(|()| any)
    }

    /// Handles a fragment's records, and says whether the stream is still live.
    #[inline]
    fn take_records(&mut self, rank: usize, mut records: &[u8]) -> Result<bool, Failure> {
        let mut channel = self.network.existing(rank).expect("its fragment has come");
        while !records.is_empty() {
            let record = WireRecord::take(&mut records)?;
            if record.kind == Kind::MESSAGE && !channel.stream.is_closing {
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
    fn take_other(&mut self, rank: usize, record: WireRecord<'_>) -> Result<(), Failure> {
        let channel = self.network.existing(rank).expect("its fragment has come");
        let (context, body) = (record.context, record.body());
        let control = (record.kind == Kind::CONTROL).then(|| Control::decode(body)).transpose()?;
        match (record.kind, control) {
            (_, Some(Control::Disconnect { taken, is_final })) => {
                self.network.on_disconnect(rank, taken, is_final);
                Ok(())
            }
            // Our `Disconnect` has told the peer that these records were not accepted.
            _ if channel.stream.is_closing => Ok(()),
            (_, Some(Control::Window(notice))) => {
                self.windows.on_notice(rank, context, notice, &mut self.network)
            }
            (_, Some(control)) => channel.on_control(context, control),
            (Kind::PART, _) => channel.on_part(record),
            (Kind::RENDEZVOUS_DATA, _) => channel.on_rendezvous_data(body),
            (Kind::OPERATIONS, _) => self.windows.on_operations(context, body, channel),
            (Kind::REPLY, _) => self.windows.fetches.on_reply(body, channel),
            _ => Err(Failure::Protocol("a record of an unknown kind")),
        }
    }
}
