//! Writing CQEs, arming, and raising completion events.

use super::notification;
use bnxt_re_backend::{Cause, CqId, CqSpec, CqUsage, Error, EventQueue, Fill, Result};
use bnxt_re_hw::{Cqe, CqeControl, CqeType, Doorbell, DoorbellType, MAX_CQE};
use bnxt_re_os::{QueueRegisters, Words};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// A CQ at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CqSnapshot {
    /// Completions that the program has not taken.
    pub unread: Fill,
    /// If not, it is an upper bound from the last doorbell, which a driver may put off.
    pub is_exact: bool,
    /// All the CQEs that it has been given.
    pub written: u64,
    /// Whether the program has asked for an event.
    pub is_armed: bool,
}

/// Which completions raise the next event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    Solicited,
    Any,
}

/// A CQE found no room. The CQ takes no more.
#[derive(Debug)]
pub struct Overrun;

/// The device's end of a completion ring.
pub struct CqWriter {
    ring: Words,
    /// The next entry to write. The epoch is the opposite of its phase.
    tail: Doorbell,
    entries: u32,
    /// Entries known to be free.
    room: u32,
    armed: Armed,
    /// The sum of all the room ever found. Less `room`, that is the count of CQEs written.
    room_ever: u64,
    /// The count of CQEs written at the last solicited one.
    last_solicited: Option<u64>,
    /// The same count at the CQE that raised the last event, until the CQ is armed again.
    announced: Option<u64>,
    overrun: bool,
    /// Until the driver has moved to a resized ring, its doorbells refer to the old one.
    resizing: bool,
    toggles: bool,
    id: CqId,
    registers: Arc<QueueRegisters>,
    usage: Option<Arc<CqUsage>>,
    channel: Option<Arc<EventQueue<CqId>>>,
}

fn count_entries(ring: &Words) -> Result<u32> {
    let entries = ring.all().len() / Cqe::WORDS;
    match (2..=MAX_CQE as usize + 1).contains(&entries) {
        true => Ok(entries as u32),
        false => Err(Error::Invalid(format!("a CQ's ring cannot have {entries} entries"))),
    }
}

impl CqWriter {
    /// A writer at the start of a zeroed ring. `toggles` says whether events move the toggle.
    pub fn new(id: CqId, CqSpec { ring, registers }: CqSpec, toggles: bool) -> Result<Self> {
        let entries = count_entries(&ring)?;
        Ok(Self {
            ring,
            tail: Doorbell::new(),
            entries,
            room: entries - 1,
            armed: Armed::No,
            room_ever: (entries - 1).into(),
            last_solicited: None,
            announced: None,
            overrun: false,
            resizing: false,
            toggles,
            id,
            registers,
            usage: None,
            channel: None,
        })
    }

    /// The size of its ring, in which one entry stays free.
    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// Sets the completion channel.
    pub fn attach(&mut self, channel: Arc<EventQueue<CqId>>) {
        self.channel = Some(channel);
    }

    /// Sets the driver's counts, which make snapshots exact.
    pub fn set_usage(&mut self, usage: Arc<CqUsage>) {
        self.usage = Some(usage);
    }

    /// Why the CQ has stopped, if it has.
    pub fn failure(&self) -> Option<Cause> {
        self.overrun.then_some(Cause::Overrun { cq: self.id, entries: self.entries - 1 })
    }

    /// The CQ's state, by the driver's counts or else by its last doorbell.
    pub fn snapshot(&self) -> CqSnapshot {
        let used = self.unread_from(self.registers.latched().index());
        let exact = self.usage.as_ref().map(|usage| usage.fill(self.written()));
        CqSnapshot {
            unread: exact.unwrap_or(Fill { used, size: self.entries - 1 }),
            is_exact: exact.is_some(),
            written: self.written(),
            is_armed: self.armed != Armed::No,
        }
    }

    /// Writes a CQE, whose phase is not yet set. Failures count as solicited.
    #[inline(always)]
    pub fn push(&mut self, cqe: Cqe, solicited: bool) -> Result<(), Overrun> {
        if self.room == 0 {
            self.find_room()?;
        }
        self.room -= 1;
        self.write(cqe);
        if solicited {
            self.last_solicited = Some(self.written());
        }
        if self.armed != Armed::No && (solicited || self.armed == Armed::Any) {
            self.announce();
        }
        Ok(())
    }

    /// Starts a run of up to `max` unsolicited CQEs, which the driver sees all at once.
    #[inline]
    pub fn batch(&mut self, max: u32) -> CqBatch<'_> {
        if self.room == 0 && !self.overrun {
            self.refresh_room();
        }
        let first = self.tail.index();
        let (end, phase) =
            (first + max.min(self.room).min(self.entries - first), self.tail.epoch());
        CqBatch { next: first, end, phase, valid_phase: !phase, writer: self }
    }

    fn written(&self) -> u64 {
        self.room_ever - u64::from(self.room)
    }

    #[inline(always)]
    fn write(&mut self, cqe: Cqe) {
        self.write_at(self.tail.index(), cqe, !self.tail.epoch());
        self.tail = self.tail.advanced(1, self.entries);
    }

    #[inline(always)]
    fn write_at(&self, index: u32, cqe: Cqe, phase: bool) {
        let [a, b, c, control] = self.ring.group(Cqe::WORDS * index as usize);
        a.store(cqe.body[0], Relaxed);
        b.store(cqe.body[1], Relaxed);
        c.store(cqe.body[2], Relaxed);
        control.store(cqe.control.with_phase(phase).into_bits().to_le(), Release);
    }

    /// Entries from the driver's index up to the tail. An index out of range frees nothing.
    fn unread_from(&self, head: u32) -> u32 {
        if head >= self.entries {
            return self.entries - 1;
        }
        (self.tail.index() + self.entries - head) % self.entries
    }

    #[cold]
    fn refresh_room(&mut self) {
        self.room = self.entries - 1 - self.unread_from(self.registers.latched().index());
        self.room_ever += u64::from(self.room);
    }

    #[cold]
    fn find_room(&mut self) -> Result<(), Overrun> {
        if !self.overrun {
            self.refresh_room();
            self.overrun = self.room == 0;
        }
        if self.overrun {
            // A waiter must not sleep on a CQ that will never get another CQE.
            self.wake();
            return Err(Overrun);
        }
        Ok(())
    }

    /// Raises the event if the CQ is armed, for a completion that the driver makes itself, such as
    /// a flush.
    pub fn wake(&mut self) {
        if self.armed != Armed::No {
            self.notify();
        }
    }

    #[cold]
    fn announce(&mut self) {
        self.announced = Some(self.written());
        self.notify();
    }

    #[cold]
    fn notify(&mut self) {
        self.armed = Armed::No;
        if self.toggles {
            self.registers.set_toggle(self.registers.toggle() + 1);
        }
        if let Some(channel) = &self.channel {
            notification::raise(channel, self.id);
        }
    }

    /// Acts on any of the CQ's doorbells.
    pub fn doorbell(&mut self, doorbell: Doorbell) {
        let wanted = match doorbell.kind() {
            DoorbellType::CQ_ARM_ANY => Armed::Any,
            DoorbellType::CQ_ARM_SOLICITED => Armed::Solicited,
            DoorbellType::CQ_CUT_OFF_ACK => return self.resizing = false,
            _ => Armed::No,
        };
        self.armed = self.armed.max(wanted);
        if self.resizing {
            return;
        }
        self.registers.ring(doorbell);
        let unread = self.unread_from(doorbell.index());
        // Programs take an event, arm, and only then poll. One CQE must not give them two events.
        let announced = self.announced.take_if(|_| wanted != Armed::No);
        if unread == 1 && announced == Some(self.written()) {
            return;
        }
        if wanted == Armed::Any && unread != 0
            || wanted == Armed::Solicited
                && self.last_solicited.is_some_and(|last| self.written() - last < unread.into())
        {
            self.notify();
        }
    }

    /// Ends the ring with a cut-off CQE, in the entry that is kept free, and goes on in another.
    pub fn resize(&mut self, ring: Words) -> Result<()> {
        let entries = count_entries(&ring)?;
        if let Some(cause) = self.failure() {
            return Err(Error::Invalid(format!("the CQ cannot be resized: {cause}")));
        }
        self.write(Cqe { body: [0; 3], control: CqeControl::new().with_kind(CqeType::CUT_OFF) });
        self.room_ever = self.written() + u64::from(entries - 1);
        self.registers.ring(Doorbell::new());
        (self.ring, self.tail, self.entries, self.room) =
            (ring, Doorbell::new(), entries, entries - 1);
        self.resizing = true;
        Ok(())
    }
}

/// CQEs that the driver cannot see yet, because the first one's phase bit is not valid.
pub struct CqBatch<'a> {
    writer: &'a mut CqWriter,
    next: u32,
    /// The batch stops short of an overrun, and of the end of the ring.
    end: u32,
    phase: bool,
    valid_phase: bool,
}

impl CqBatch<'_> {
    /// How many more CQEs it takes.
    #[inline]
    pub fn room(&self) -> u32 {
        self.end - self.next
    }

    #[inline]
    pub fn len(&self) -> u32 {
        self.next - self.writer.tail.index()
    }

    /// Adds a CQE to a batch that is not full.
    #[inline(always)]
    pub fn push(&mut self, cqe: Cqe) {
        self.writer.write_at(self.next, cqe, self.phase);
        (self.next, self.phase) = (self.next + 1, self.valid_phase);
    }

    /// Makes the CQEs visible to the driver. There must be at least one.
    #[inline]
    pub fn publish(self) {
        let (len, writer) = (self.len(), self.writer);
        let [.., control] =
            writer.ring.group::<{ Cqe::WORDS }>(Cqe::WORDS * writer.tail.index() as usize);
        control.store(
            control.load(Relaxed) ^ CqeControl::new().with_phase(true).into_bits().to_le(),
            Release,
        );
        (writer.tail, writer.room) = (writer.tail.advanced(len, writer.entries), writer.room - len);
        match (writer.armed, len) {
            (Armed::Any, 1) => writer.announce(),
            (Armed::Any, _) => writer.notify(),
            _ => {}
        }
    }
}

impl Drop for CqWriter {
    fn drop(&mut self) {
        if let Some(channel) = &self.channel {
            channel.discard(self.id);
        }
    }
}
