//! Posting to a send queue.

use super::fullness::Fullness;
use super::opcode::{Form, Translation};
use super::raw::Device;
use super::raw::records::Producer;
use super::retire::SendRecord;
use super::shared::Shared;
use super::wqe::{BRIEF, Fault, Rules, Shape};
use super::{Cq, Payload, Refused, SendRequest, Token, doorbell};
use bnxt_re_backend::{
    Attempt, Capabilities, DoorbellPage, DriverDiagnostic, Error, Mtu, QpNum, QpState, Result,
    Side, Transport,
};
use bnxt_re_hw::{
    Doorbell, DoorbellType, HEADER_SLOTS, MAX_SGE, MsnEntry, Psn, PsnEntry, STATIC_SLOTS,
    SendGeometry,
};
use bnxt_re_os::Words;
use bnxt_re_os::sync::AtomicU64;
use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The posting end of a QP's send queue. It takes no lock.
pub struct SendQueue<T: Token> {
    rules: Rules,
    ring: Words,
    ledger: Ledger,
    records: Producer<SendRecord<T>>,
    transport: Transport,
    state: QpState,
    geometry: SendGeometry,
    shared: Arc<Shared>,
    cq: Arc<Cq<T>>,
    page: Device<dyn DoorbellPage>,
    fullness: Fullness,
}

/// What each accepted request moves on.
struct Ledger {
    /// The next free index, as the doorbell that would announce it.
    tail: Doorbell,
    /// A running count of the slots that have been filled.
    filled_slots: u64,
    /// By transport, how far that count is known to be free to go. It stays 0 but for the QP's own,
    /// in RTS, which is all that [`SendQueue::push_usual`] serves.
    usual_limits: [u64; 2],
    psn: Psn,
    mtu: u32,
    table: Words,
    next_msn: usize,
}

/// What a send queue is made from.
pub(super) struct Parts<T: Token> {
    pub qp: QpNum,
    pub memory: Words,
    pub geometry: SendGeometry,
    pub transport: Transport,
    pub limits: Capabilities,
    pub signal_all: bool,
    pub records: Producer<SendRecord<T>>,
    pub shared: Arc<Shared>,
    pub cq: Arc<Cq<T>>,
}

impl<T: Token> SendQueue<T> {
    pub(super) fn new(parts: Parts<T>) -> Self {
        let device = parts.cq.device().clone();
        let Parts { memory, geometry, .. } = parts;
        let ring_words = 2 * geometry.slots as usize;
        // The position in an MSN table wraps at half of it.
        let table_words = (geometry.words() - ring_words) / if geometry.variable { 2 } else { 1 };
        Self {
            rules: Rules::new(parts.limits, parts.signal_all),
            ring: memory.part(0, ring_words),
            ledger: Ledger {
                tail: Doorbell::start(DoorbellType::SQ, parts.qp.0),
                filled_slots: 0,
                usual_limits: [0; 2],
                psn: Psn::default(),
                mtu: Mtu::default().bytes(),
                table: memory.part(ring_words, table_words),
                next_msn: 0,
            },
            records: parts.records,
            transport: parts.transport,
            state: QpState::Reset,
            geometry,
            shared: parts.shared,
            page: Device::new(device.doorbell_page(parts.qp).unwrap_or_else(|| device.clone())),
            cq: parts.cq,
            fullness: Fullness::default(),
        }
    }

    /// Follows a change that the device has accepted.
    pub(super) fn follow(&mut self, change: &bnxt_re_backend::QpAttributes) {
        let ledger = &mut self.ledger;
        self.state = change.state.unwrap_or(self.state);
        ledger.psn = change.sq_psn.map_or(ledger.psn, Psn::from_bits);
        ledger.mtu = change.path_mtu.map_or(ledger.mtu, Mtu::bytes);
        if self.state == QpState::Reset {
            ledger.tail = Doorbell::start(DoorbellType::SQ, ledger.tail.id());
            (ledger.filled_slots, ledger.next_msn) = (0, 0);
            self.records.rewind();
            self.fullness = Fullness::default();
        }
        ledger.usual_limits = [0; 2];
    }

    /// Requests whose completion has not been polled.
    pub fn outstanding(&self) -> usize {
        self.records.waiting()
    }

    /// The WQEs, for inspection.
    pub fn ring(&self) -> &Words {
        &self.ring
    }

    /// The doorbell that announces all that has been posted.
    pub fn doorbell(&self) -> Doorbell {
        self.ledger.tail
    }

    #[inline(always)]
    pub(super) fn enqueue<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        let Err(data) = self.enqueue_fast(request, data) else { return Ok(()) };
        cold_path();
        // Only this path needs the request in memory, so it makes a copy of its own.
        self.enqueue_slow(&{ *request }, data)
    }

    #[inline(always)]
    pub(super) fn enqueue_fast<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        match request.opcode.translate() {
            Some(translation) if data.is_single() => self.push_whole(translation, request, data),
            _ => Err(data),
        }
    }

    /// Each arm has its own copy of the code, from which the compiler drops what the arm settles.
    #[inline(always)]
    fn push_whole<P: Payload<T>>(
        &mut self,
        translation: &Translation,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        macro_rules! push_as {
            ($transport:expr, $form:expr) => {
                match (self.geometry.variable, Translation { form: $form, ..*translation }) {
                    (false, known) => self.push_usual(false, $transport, known, request, data),
                    (true, known) => self.push_usual(true, $transport, known, request, data),
                }
            };
        }
        if request.datagram.is_some() {
            return push_as!(Transport::Ud, Form::Carries);
        }
        let is_brief = !data.is_inline() || BRIEF.contains(&(data.measure().1 as usize));
        if translation.form == Form::Carries && is_brief {
            return push_as!(Transport::Rc, Form::Carries);
        }
        // This only lays the code out, so that the first test is not folded into a jump table.
        cold_path();
        match translation.form {
            Form::Carries => push_as!(Transport::Rc, Form::Carries),
            Form::Reads => push_as!(Transport::Rc, Form::Reads),
            Form::Atomic => push_as!(Transport::Rc, Form::Atomic),
            Form::Local => Err(data),
        }
    }

    /// Posts a valid request whose WQE ends before the ring does, or else changes nothing.
    #[inline(always)]
    fn push_usual<P: Payload<T>>(
        &mut self,
        variable: bool,
        transport: Transport,
        translation: Translation,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        if let Ok(shape) = self.rules.check(transport, translation, request, &data)
            && let (slots, step) = footprint(variable, &shape)
            && let filled = self.ledger.filled_slots + u64::from(slots)
            && self.has_usual_room(transport, filled)
            && let Some(vacancy) = self.records.vacancy()
            && let tail = self.ledger.tail
            && let Some(room) = self.ring.get(first_word(variable, tail), 2 * slots as usize + 1)
        {
            let record = vacancy.stage(record(filled, &shape, request));
            (self.ledger.filled_slots, self.ledger.tail) = (filled, tail.plus(step));
            shape.write(&room.all()[..shape.words()], request, &data);
            self.ledger.write_table(variable, tail, &shape, request);
            record.publish(|record| hold(record, data));
            return Ok(());
        }
        cold_path();
        Err(data)
    }

    #[inline(never)]
    fn enqueue_slow<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        let shape = match self.admit(0, request, &data) {
            Ok(shape) => shape,
            Err(error) => return Err(Refused { error: self.refuse(request, error), data }),
        };
        let vacancy = self.records.vacancy().expect("there are more records than the ring holds");
        let (ring, variable, tail) = (self.ring.all(), self.geometry.variable, self.ledger.tail);
        let at = first_word(variable, tail);
        let (slots, step) = footprint(variable, &shape);
        self.ledger.tail = tail.advanced(step, self.geometry.indices());
        self.ledger.filled_slots += u64::from(slots);
        let record = vacancy.stage(record(self.ledger.filled_slots, &shape, request));
        self.ledger.write_table(variable, tail, &shape, request);
        match ring.get(at..at + shape.words()) {
            Some(wqe) => shape.write(wqe, request, &data),
            None => {
                let whole: [AtomicU64; 2 * (HEADER_SLOTS as usize + MAX_SGE)] = Default::default();
                let whole = &whole[..shape.words()];
                shape.write(whole, request, &data);
                for (to, from) in ring[at..].iter().chain(ring).zip(whole) {
                    to.store(from.load(Relaxed), Relaxed);
                }
            }
        }
        record.publish(|record| hold(record, data));
        Ok(())
    }

    /// Fails unless a chain of these requests would be accepted whole. It posts nothing.
    pub fn check_all<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a SendRequest, impl Payload<T>)>,
    ) -> Result<()> {
        let mut slots = 0;
        for (request, data) in requests {
            let admitted = self.admit(slots, request, &data);
            let shape = admitted.map_err(|error| self.refuse(request, error))?;
            slots += footprint(self.geometry.variable, &shape).0;
        }
        Ok(())
    }

    /// Has the device explain a call on this QP that a front end has refused.
    #[cold]
    pub fn refuse_for_qp(&self, call: &'static str, error: Error) -> Error {
        Attempt::of(call).on(QpNum(self.ledger.tail.id())).refused(error, &**self.cq.device())
    }

    #[cold]
    fn refuse(&self, request: &SendRequest, error: Error) -> Error {
        let call = Attempt::of("post_send").on(QpNum(self.ledger.tail.id())).with_id(request.id);
        let slots = self.shared.freed_slots.load(Acquire)..self.ledger.filled_slots;
        self.cq.device().explain(match error {
            Error::SendQueueFull { outstanding: requests @ 1.., .. }
                if self.fullness.is_all_unsignalled(&self.ring, self.geometry, slots) =>
            {
                DriverDiagnostic::NeverSignalled { call, requests }
            }
            _ => DriverDiagnostic::Refused { call, error: &error },
        });
        error
    }

    /// Makes every check, as if `ahead` more slots had been filled, and changes nothing.
    #[inline(always)]
    fn admit(&self, ahead: u32, request: &SendRequest, data: &impl Payload<T>) -> Result<Shape> {
        let (qp, transport) = (QpNum(self.ledger.tail.id()), self.transport);
        let shape = (request.opcode.translate().ok_or(Fault::Opcode))
            .and_then(|translation| self.rules.check(transport, *translation, request, data))
            .map_err(|fault| self.rules.explain(fault, transport, request, data.measure()))?;
        if self.state < QpState::Rts {
            return Err(Error::NotReady { qp, state: self.state, needed: QpState::Rts });
        }
        let (slots, _) = footprint(self.geometry.variable, &shape);
        if self.ledger.filled_slots + u64::from(ahead + slots) > self.slot_limit() {
            return Err(Error::SendQueueFull { qp, outstanding: self.outstanding() });
        }
        Ok(shape)
    }

    /// How far the count of filled slots can go now.
    #[inline(always)]
    fn slot_limit(&self) -> u64 {
        self.shared.freed_slots.load(Acquire) + u64::from(self.geometry.usable_slots())
    }

    #[inline(always)]
    fn has_usual_room(&mut self, transport: Transport, filled: u64) -> bool {
        let own = usize::from(transport == Transport::Ud);
        if filled <= self.ledger.usual_limits[own] {
            return true;
        }
        cold_path();
        if (self.transport, self.state) == (transport, QpState::Rts) {
            self.ledger.usual_limits[own] = self.slot_limit();
        }
        filled <= self.ledger.usual_limits[own]
    }

    #[inline(always)]
    pub(super) fn ring_doorbell(&self) {
        if self.shared.may_be_flushing(Side::Send) {
            self.cq.flush_if_failed(&self.shared, Side::Send);
        }
        doorbell::deliver(&*self.page, self.ledger.tail);
    }
}

/// The slots that a WQE occupies, and how far it moves the doorbell's index.
#[inline(always)]
fn footprint(variable: bool, shape: &Shape) -> (u32, u32) {
    if variable { (shape.slots, shape.slots) } else { (STATIC_SLOTS, 1) }
}

/// Where in the ring the WQE after this doorbell starts.
#[inline(always)]
fn first_word(variable: bool, tail: Doorbell) -> usize {
    2 * tail.index() as usize * if variable { 1 } else { STATIC_SLOTS as usize }
}

/// A request's record, with no token yet.
#[inline(always)]
fn record<T: Token>(filled_slots: u64, shape: &Shape, request: &SendRequest) -> SendRecord<T> {
    let (id, Shape { length, flags, translation, .. }) = (request.id, *shape);
    SendRecord {
        id,
        token: T::default(),
        filled_slots,
        length,
        opcode: translation.completion,
        flags,
    }
}

/// Puts a request's token in place of the empty one that its record was staged with.
#[inline(always)]
fn hold<T>(record: &mut SendRecord<T>, data: impl Payload<T>) {
    std::mem::forget(std::mem::replace(&mut record.token, data.into_token()));
}

impl Ledger {
    /// Counts the packets of the WQE after `tail`, and writes its table entry.
    #[inline(always)]
    fn write_table(
        &mut self,
        variable: bool,
        tail: Doorbell,
        shape: &Shape,
        request: &SendRequest,
    ) {
        if shape.translation.form == Form::Local {
            return;
        }
        let (connected, index) = (shape.transport == Transport::Rc, tail.index());
        let (mut first, mut next) = Default::default();
        if connected {
            (first, next) = (self.psn, self.psn.after(shape.length, self.mtu));
            self.psn = next;
        }
        if !variable {
            let entry = PsnEntry::of(first, next, request.opcode.0 as u8, index as u16);
            self.table.store(2 * index as usize, entry.to_words());
        } else if connected {
            let table = self.table.all();
            let entry = table.get(self.next_msn).unwrap_or_else(|| {
                cold_path();
                self.next_msn = 0;
                &table[0]
            });
            self.next_msn += 1;
            entry.store(MsnEntry::of(first, next, index as u16).to_words()[0], Relaxed);
        } else {
            self.table.store(0, MsnEntry::new().to_words());
        }
    }
}
