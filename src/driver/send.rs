//! Posting to a send queue.

use super::qp::Shared;
use super::retire::SendRecord;
use super::{Cq, Payload, Refused, SendRequest, Token, doorbell, header};
use crate::control::{Capabilities, Control, Error, Mtu, QpNum, QpState, Result, Side, Transport};
use crate::memory::Words;
use bnxt_re_hw::{
    Doorbell, DoorbellType, HEADER_SLOTS, MAX_MESSAGE, MsnEntry, Psn, PsnEntry, SLOT_BYTES,
    STATIC_SLOTS, SendGeometry, SendHeader, WqeControl, WqeFlags,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

/// The posting end of a QP's send queue. It takes no lock.
pub struct SendQueue<T: Token> {
    ring: Words,
    table: Words,
    /// The next free index, as the doorbell that would announce it.
    tail: Doorbell,
    /// Where that index wraps.
    indices: u32,
    /// Slots known to be free. It is zero until the QP can send.
    room: u32,
    /// The count of freed slots that `room` includes.
    freed_seen: u32,
    psn: Psn,
    next_msn: u32,
    mtu_shift: u8,
    forced_flags: WqeFlags,
    transport: Transport,
    state: QpState,
    geometry: SendGeometry,
    limits: Capabilities,
    records: rtrb::Producer<SendRecord<T>>,
    shared: Arc<Shared>,
    cq: Arc<Cq<T>>,
    device: Arc<dyn Control>,
}

/// What a send queue is made from.
pub(super) struct Parts<T: Token> {
    pub qp: QpNum,
    pub memory: Words,
    pub geometry: SendGeometry,
    pub transport: Transport,
    pub limits: Capabilities,
    pub signal_all: bool,
    pub records: rtrb::Producer<SendRecord<T>>,
    pub shared: Arc<Shared>,
    pub cq: Arc<Cq<T>>,
}

impl<T: Token> SendQueue<T> {
    pub(super) fn new(parts: Parts<T>) -> Self {
        let Parts { memory, geometry, .. } = parts;
        let ring_words = 2 * geometry.slots as usize;
        Self {
            ring: memory.part(0, ring_words),
            table: memory.part(ring_words, geometry.words() - ring_words),
            tail: Doorbell::start(DoorbellType::SQ, parts.qp.0),
            indices: geometry.indices(),
            room: 0,
            freed_seen: geometry.usable_slots().wrapping_neg(),
            psn: Psn::default(),
            next_msn: 0,
            mtu_shift: Mtu::default().shift(),
            forced_flags: if parts.signal_all { WqeFlags::SIGNALLED } else { WqeFlags::empty() },
            transport: parts.transport,
            state: QpState::Reset,
            geometry,
            limits: parts.limits,
            records: parts.records,
            shared: parts.shared,
            device: parts.cq.device().clone(),
            cq: parts.cq,
        }
    }

    /// Follows a change that the device has accepted.
    pub(super) fn follow(&mut self, change: &crate::control::QpAttributes) {
        self.state = change.state.unwrap_or(self.state);
        self.psn = change.sq_psn.map_or(self.psn, Psn::from_bits);
        self.mtu_shift = change.path_mtu.map_or(self.mtu_shift, Mtu::shift);
        if self.state == QpState::Reset {
            self.tail = Doorbell::start(DoorbellType::SQ, self.tail.id());
            (self.room, self.next_msn) = (0, 0);
            self.freed_seen = self.geometry.usable_slots().wrapping_neg();
        }
    }

    /// Requests whose completion has not been polled.
    pub fn outstanding(&self) -> usize {
        self.records.buffer().capacity() - self.records.slots()
    }

    /// The WQEs, for inspection.
    pub fn ring(&self) -> &Words {
        &self.ring
    }

    /// The doorbell that announces all that has been posted.
    pub fn doorbell(&self) -> Doorbell {
        self.tail
    }

    /// Posts one request.
    #[inline(always)]
    pub fn post<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        self.push(request, data)?;
        self.announce();
        Ok(())
    }

    /// Starts a chain of requests that share a doorbell.
    #[inline(always)]
    pub fn chain(&mut self) -> SendChain<'_, T> {
        SendChain { queue: self, accepted: 0 }
    }

    #[inline(always)]
    fn push<P: Payload<T>>(&mut self, request: &SendRequest, data: P) -> Result<(), Refused<P>> {
        let (header, record) = match self.admit(request, &data) {
            Ok(admitted) => admitted,
            Err(error) => {
                std::hint::cold_path();
                return Err(Refused { error, data });
            }
        };
        let index = self.tail.index();
        let slots = u32::from(record.slots);
        let (first_slot, step) =
            if self.geometry.variable { (index, slots) } else { (index * STATIC_SLOTS, 1) };
        self.write_wqe(2 * first_slot as usize, header, &data);
        if !header.control().kind.is_local() {
            self.write_table(index, request.opcode.0 as u8, record.length);
        }
        self.room -= slots;
        self.tail = self.tail.advanced(step, self.indices);
        // There is a record for each WQE that the ring has room for.
        if let Err(lost) = self.records.push(record.holding(data.into_token())) {
            std::mem::forget(lost);
            unreachable!("the ring had room and its records had none");
        }
        Ok(())
    }

    /// Makes every check, and changes nothing that a refusal would have to undo.
    #[inline(always)]
    fn admit(
        &mut self,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<(SendHeader, SendRecord<()>)> {
        let Some((kind, opcode)) = request.opcode.translate() else {
            return Err(Error::Opcode { opcode: request.opcode.0, transport: self.transport });
        };
        let (entries, length) = data.measure();
        if entries > self.limits.max_send_sge as usize {
            return Err(Error::TooManySges { given: entries, limit: self.limits.max_send_sge });
        }
        let data_slots = if data.is_inline() {
            if length > self.limits.max_inline.into() {
                return Err(Error::InlineTooLong { length, limit: self.limits.max_inline });
            }
            (length as u32).div_ceil(SLOT_BYTES)
        } else {
            if length > MAX_MESSAGE.into() {
                return Err(Error::TooLong { length, limit: MAX_MESSAGE });
            }
            entries as u32
        };
        let (size, length) = (HEADER_SLOTS + data_slots, length as u32);
        let flags = header::flags(request.flags, data.is_inline()) | self.forced_flags;
        let control = WqeControl { kind, flags, size: size as u8, reserved: 0 };
        let header = match self.transport {
            Transport::Rc => header::connected(control, request, entries, length)?,
            Transport::Ud => header::datagram(control, request, length)?,
        };
        let slots = if self.geometry.variable { size } else { STATIC_SLOTS };
        if slots > self.room && !self.find_room(slots) {
            return Err(self.why_no_room());
        }
        let signalled = flags.contains(WqeFlags::SIGNALLED);
        let record =
            SendRecord { id: request.id, token: (), length, opcode, signalled, slots: slots as u8 };
        Ok((header, record))
    }

    #[inline(never)]
    fn find_room(&mut self, slots: u32) -> bool {
        if self.state >= QpState::Rts {
            let freed = self.shared.freed_slots.load(Acquire);
            self.room += freed.wrapping_sub(self.freed_seen);
            self.freed_seen = freed;
        }
        slots <= self.room
    }

    #[cold]
    fn why_no_room(&self) -> Error {
        let qp = QpNum(self.tail.id());
        if self.state < QpState::Rts {
            return Error::NotReady { qp, state: self.state, needed: QpState::Rts };
        }
        Error::SendQueueFull { qp, outstanding: self.outstanding() }
    }

    /// Writes a WQE at word `at`. A variable one may wrap after any slot.
    #[inline(always)]
    fn write_wqe(
        &self,
        mut at: usize,
        SendHeader([a, b, c, d]): SendHeader,
        data: &impl Payload<T>,
    ) {
        let ring = &*self.ring;
        ring.store(at, [a, b]);
        at = ring.after(at, 2);
        ring.store(at, [c, d]);
        at = ring.after(at, 2);
        if data.is_inline() {
            let mut room = ring.bytes().split(8 * at).1;
            for mut piece in data.bytes() {
                if piece.len() > room.len() {
                    std::hint::cold_path();
                    let (fits, rest) = piece.split_at(room.len());
                    room.copy_from_slice(fits);
                    (room, piece) = (ring.bytes(), rest);
                }
                let target;
                (target, room) = room.split(piece.len());
                target.copy_from_slice(piece);
            }
        } else {
            for sge in data.entries() {
                ring.store(at, sge.to_words());
                at = ring.after(at, 2);
            }
        }
    }

    #[inline(always)]
    fn write_table(&mut self, index: u32, opcode: u8, length: u32) {
        let connected = self.transport == Transport::Rc;
        let (mut first, mut next) = Default::default();
        if connected {
            (first, next) = (self.psn, self.psn.plus(Psn::packets(length, self.mtu_shift)));
            self.psn = next;
        }
        if !self.geometry.variable {
            let entry = PsnEntry::new().with_first(first).with_next(next);
            let entry = entry.with_opcode(opcode).with_start(index as u16);
            self.table.store(2 * index as usize, entry.to_words());
        } else if connected {
            let entry = MsnEntry::new().with_first(first).with_next(next).with_start(index as u16);
            self.table.store(self.next_msn as usize, entry.to_words());
            // The position wraps at half of the table, whose size is a power of two.
            self.next_msn = (self.next_msn + 1) & (self.table.all().len() as u32 / 2 - 1);
        } else {
            self.table.store(0, MsnEntry::new().to_words());
        }
    }

    #[inline(always)]
    fn announce(&self) {
        if self.shared.is_flushing(Side::Send) {
            self.cq.request_flush(&self.shared, Side::Send);
        }
        doorbell::deliver(&*self.device, self.tail);
    }
}

/// Requests that one doorbell announces, when this is dropped. A refusal undoes none of them.
pub struct SendChain<'a, T: Token> {
    queue: &'a mut SendQueue<T>,
    accepted: usize,
}

impl<T: Token> SendChain<'_, T> {
    /// Adds a request.
    #[inline(always)]
    pub fn push<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        self.queue.push(request, data)?;
        self.accepted += 1;
        Ok(())
    }

    /// How many requests have been accepted, which is also the index of one just refused.
    #[inline(always)]
    pub fn accepted(&self) -> usize {
        self.accepted
    }
}

impl<T: Token> Drop for SendChain<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.accepted != 0 {
            self.queue.announce();
        }
    }
}
