//! A send queue: reserving ring slots, writing WQEs and their PSN entries, and the doorbell.
//!
//! The fast path handles a valid request with one piece of data, on a QP in RTS, whose WQE does
//! not wrap. The slow path handles every request.

use super::opcode::{DataUse, Translation};
use super::raw::DeviceRef;
use super::raw::records::Producer;
use super::retire::SendRecord;
use super::shared::QpShared;
use super::unsignalled::UnsignalledScan;
use super::wqe::{SHORT_INLINE, Validator, WqeLayout};
use super::{Cq, Payload, QpControl, Refused, SendRequest, Token, doorbell};
use bnxt_re_backend::{
    Attempt, DoorbellPage, DriverDiagnostic, Error, Mtu, QpNum, QpState, Result, Side, Transport,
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
    validator: Validator,
    ring: Words,
    counters: SendCounters,
    /// Its table of ids is a copy, which the device reads for its explanations.
    records: Producer<SendRecord<T>, Words>,
    transport: Transport,
    state: QpState,
    geometry: SendGeometry,
    shared: Arc<QpShared>,
    cq: Arc<Cq<T>>,
    page: DeviceRef<dyn DoorbellPage>,
    unsignalled_scan: UnsignalledScan,
}

/// The counters that each accepted request advances.
struct SendCounters {
    /// The next free index, as the doorbell that would announce it.
    tail: Doorbell,
    /// A running count of the slots that have been filled.
    filled_slots: u64,
    /// For RC and UD, a cached limit on `filled_slots`. It is 0 unless the QP has that transport,
    /// is in RTS and accepts a scatter entry, so the fast path checks all that with one comparison.
    fast_path_limits: [u64; 2],
    psn: Psn,
    mtu: u32,
    /// The PSN or MSN table.
    table: Words,
    next_msn: usize,
}

impl<T: Token> SendQueue<T> {
    /// `memory` holds the WQEs and then the PSN or MSN table.
    pub(super) fn new(
        qp: &QpControl<T>,
        memory: Words,
        geometry: SendGeometry,
        records: Producer<SendRecord<T>, Words>,
    ) -> Self {
        let (config, device) = (qp.config(), qp.config().send_cq.device());
        let ring_words = 2 * geometry.slots as usize;
        // The position in an MSN table wraps at half of the table.
        let table_words = (geometry.words() - ring_words) / if geometry.variable { 2 } else { 1 };
        Self {
            validator: Validator::new(config.capabilities, config.signal_all),
            ring: memory.part(0, ring_words),
            counters: SendCounters {
                tail: Doorbell::start(DoorbellType::SQ, qp.number().0),
                filled_slots: 0,
                fast_path_limits: [0; 2],
                psn: Psn::default(),
                mtu: Mtu::default().bytes(),
                table: memory.part(ring_words, table_words),
                next_msn: 0,
            },
            records,
            transport: config.transport,
            state: QpState::Reset,
            geometry,
            shared: qp.shared.clone(),
            page: DeviceRef::new(
                device.doorbell_page(qp.number()).unwrap_or_else(|| device.clone()),
            ),
            cq: config.send_cq.clone(),
            unsignalled_scan: UnsignalledScan::default(),
        }
    }

    /// Applies an attribute change that the device has accepted.
    pub(super) fn apply(&mut self, change: &bnxt_re_backend::QpAttributes) {
        let counters = &mut self.counters;
        self.state = change.state.unwrap_or(self.state);
        counters.psn = change.sq_psn.map_or(counters.psn, Psn::from_bits);
        counters.mtu = change.path_mtu.map_or(counters.mtu, Mtu::bytes);
        if self.state == QpState::Reset {
            counters.tail = Doorbell::start(DoorbellType::SQ, counters.tail.id());
            (counters.filled_slots, counters.next_msn) = (0, 0);
            self.records.rewind();
            self.unsignalled_scan = UnsignalledScan::default();
        }
        counters.fast_path_limits = [0; 2];
    }

    /// The number of requests that no poll has retired yet.
    pub fn outstanding(&self) -> usize {
        self.records.waiting()
    }

    /// The WQEs, for inspection.
    pub fn ring(&self) -> &Words {
        &self.ring
    }

    /// The doorbell that announces all that has been posted.
    pub fn doorbell(&self) -> Doorbell {
        self.counters.tail
    }

    #[inline(always)]
    pub(super) fn enqueue<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<P>> {
        let Err(data) = self.enqueue_fast(request, data) else { return Ok(()) };
        cold_path();
        // Only the slow path needs the request in memory. The copy lets the fast path use registers.
        self.enqueue_slow(&{ *request }, data)
    }

    #[inline(always)]
    pub(super) fn enqueue_fast<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        match request.opcode.translate() {
            Some(translation) if data.is_single() => self.dispatch_fast(translation, request, data),
            _ => Err(data),
        }
    }

    /// Specialises the fast path: in each arm the WQE mode, transport and data use are constants.
    #[inline(always)]
    fn dispatch_fast<P: Payload<T>>(
        &mut self,
        translation: &Translation,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        macro_rules! push_as {
            ($transport:expr, $use:expr) => {
                match (self.geometry.variable, Translation { data_use: $use, ..*translation }) {
                    (false, known) => self.write_fast(false, $transport, known, request, data),
                    (true, known) => self.write_fast(true, $transport, known, request, data),
                }
            };
        }
        if request.datagram.is_some() {
            return push_as!(Transport::Ud, DataUse::Sends);
        }
        let is_short = !data.is_inline() || SHORT_INLINE.contains(&(data.measure().1 as usize));
        if translation.data_use == DataUse::Sends && is_short {
            return push_as!(Transport::Rc, DataUse::Sends);
        }
        // The hint only keeps the test above out of this jump table.
        cold_path();
        match translation.data_use {
            DataUse::Sends => push_as!(Transport::Rc, DataUse::Sends),
            DataUse::Reads => push_as!(Transport::Rc, DataUse::Reads),
            DataUse::Atomic => push_as!(Transport::Rc, DataUse::Atomic),
            DataUse::Local => Err(data),
        }
    }

    /// Writes a valid request whose WQE ends before the ring does, or else changes nothing.
    #[inline(always)]
    fn write_fast<P: Payload<T>>(
        &mut self,
        variable: bool,
        transport: Transport,
        translation: Translation,
        request: &SendRequest,
        data: P,
    ) -> Result<(), P> {
        if let Ok(layout) = self.validator.check::<true, _>(transport, translation, request, &data)
            && let (slots, step) = footprint(variable, &layout)
            && let filled = self.counters.filled_slots + u64::from(slots)
            && self.has_room_fast(transport, filled)
            && let Some(vacancy) = self.records.vacancy()
            && let tail = self.counters.tail
            && let Some(room) = self.ring.get(first_word(variable, tail), 2 * slots as usize + 1)
        {
            vacancy.store_id(request.id);
            let record = vacancy.stage(record(filled, &layout, request));
            (self.counters.filled_slots, self.counters.tail) = (filled, tail.plus(step));
            layout.write(&room.all()[..layout.words()], request, &data);
            self.counters.write_table(variable, tail, &layout, request);
            record.publish(|record| set_token(record, data));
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
        let layout = match self.check(0, request, &data) {
            Ok(layout) => layout,
            Err(error) => return Err(Refused { error: self.refuse(request, error), data }),
        };
        let vacancy = self.records.vacancy().expect("there are more records than the ring holds");
        let (ring, variable, tail) = (self.ring.all(), self.geometry.variable, self.counters.tail);
        let at = first_word(variable, tail);
        let (slots, step) = footprint(variable, &layout);
        self.counters.tail = tail.advanced(step, self.geometry.indices());
        self.counters.filled_slots += u64::from(slots);
        vacancy.store_id(request.id);
        let record = vacancy.stage(record(self.counters.filled_slots, &layout, request));
        self.counters.write_table(variable, tail, &layout, request);
        match ring.get(at..at + layout.words()) {
            Some(wqe) => layout.write(wqe, request, &data),
            None => {
                let whole: [AtomicU64; 2 * (HEADER_SLOTS as usize + MAX_SGE)] = Default::default();
                let whole = &whole[..layout.words()];
                layout.write(whole, request, &data);
                for (to, from) in ring[at..].iter().chain(ring).zip(whole) {
                    to.store(from.load(Relaxed), Relaxed);
                }
            }
        }
        record.publish(|record| set_token(record, data));
        Ok(())
    }

    /// Fails unless a chain of these requests would be accepted whole. It posts nothing.
    pub fn check_all<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a SendRequest, impl Payload<T>)>,
    ) -> Result<()> {
        let mut slots = 0;
        for (request, data) in requests {
            let checked = self.check(slots, request, &data);
            let layout = checked.map_err(|error| self.refuse(request, error))?;
            slots += footprint(self.geometry.variable, &layout).0;
        }
        Ok(())
    }

    /// Has the device explain a call on this QP that a frontend has refused, and returns `error`.
    #[cold]
    pub fn refuse_for_qp(&self, call: &'static str, error: Error) -> Error {
        Attempt::of(call).on(QpNum(self.counters.tail.id())).refused(error, &**self.cq.device())
    }

    #[cold]
    fn refuse(&self, request: &SendRequest, error: Error) -> Error {
        let call = Attempt::of("post_send").on(QpNum(self.counters.tail.id())).with_id(request.id);
        let slots = self.shared.freed_slots.load(Acquire)..self.counters.filled_slots;
        self.cq.device().explain(match error {
            Error::SendQueueFull { outstanding: requests @ 1.., .. }
                if self.unsignalled_scan.is_all_unsignalled(&self.ring, self.geometry, slots) =>
            {
                DriverDiagnostic::NeverSignalled { call, requests }
            }
            _ => DriverDiagnostic::Refused { call, error: &error },
        });
        error
    }

    /// Makes every check, as if `ahead` more slots had been filled, and changes nothing.
    #[inline]
    fn check(
        &self,
        ahead: u32,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<WqeLayout> {
        let (qp, transport) = (QpNum(self.counters.tail.id()), self.transport);
        let layout = self.validator.layout(transport, request, data)?;
        if self.state < QpState::Rts {
            return Err(Error::NotReady { qp, state: self.state, needed: QpState::Rts });
        }
        let (slots, _) = footprint(self.geometry.variable, &layout);
        if self.counters.filled_slots + u64::from(ahead + slots) > self.slot_limit() {
            return Err(Error::SendQueueFull { qp, outstanding: self.outstanding() });
        }
        Ok(layout)
    }

    /// The current limit on `filled_slots`.
    #[inline]
    fn slot_limit(&self) -> u64 {
        self.shared.freed_slots.load(Acquire) + u64::from(self.geometry.usable_slots())
    }

    #[inline(always)]
    fn has_room_fast(&mut self, transport: Transport, filled: u64) -> bool {
        let own = usize::from(transport == Transport::Ud);
        if filled <= self.counters.fast_path_limits[own] {
            return true;
        }
        cold_path();
        if (self.transport, self.state) == (transport, QpState::Rts) && self.validator.max_sge > 0 {
            self.counters.fast_path_limits[own] = self.slot_limit();
        }
        filled <= self.counters.fast_path_limits[own]
    }

    #[inline(always)]
    pub(super) fn ring_doorbell(&self) {
        if self.shared.may_be_flushing(Side::Send) {
            self.cq.flush_if_failed(&self.shared, Side::Send);
        }
        doorbell::deliver(&*self.page, self.counters.tail);
    }
}

/// The slots that a WQE occupies, and how far it moves the doorbell's index.
#[inline]
fn footprint(variable: bool, layout: &WqeLayout) -> (u32, u32) {
    if variable { (layout.slots, layout.slots) } else { (STATIC_SLOTS, 1) }
}

/// The word of the ring at which the WQE at `tail` starts.
#[inline]
fn first_word(variable: bool, tail: Doorbell) -> usize {
    2 * tail.index() as usize * if variable { 1 } else { STATIC_SLOTS as usize }
}

/// A request's record, with no token yet.
#[inline]
fn record<T: Token>(filled_slots: u64, layout: &WqeLayout, request: &SendRequest) -> SendRecord<T> {
    let (id, WqeLayout { length, flags, translation, .. }) = (request.id, *layout);
    SendRecord {
        id,
        token: T::default(),
        filled_slots,
        length,
        opcode: translation.completion,
        flags,
    }
}

/// Replaces a staged record's empty token, which needs no drop, with the request's.
#[inline]
fn set_token<T>(record: &mut SendRecord<T>, data: impl Payload<T>) {
    std::mem::forget(std::mem::replace(&mut record.token, data.into_token()));
}

impl SendCounters {
    /// Advances the PSN past the WQE at `tail`, and writes that WQE's PSN or MSN table entry.
    #[inline(always)]
    fn write_table(
        &mut self,
        variable: bool,
        tail: Doorbell,
        layout: &WqeLayout,
        request: &SendRequest,
    ) {
        if layout.translation.data_use == DataUse::Local {
            return;
        }
        let (connected, index) = (layout.transport == Transport::Rc, tail.index() as u16);
        let (mut first, mut next) = Default::default();
        if connected {
            (first, next) = (self.psn, self.psn.after(layout.length, self.mtu));
            self.psn = next;
        }
        if !variable {
            let entry = PsnEntry::of(first, next, request.opcode.0 as u8, index);
            self.table.store(2 * usize::from(index), entry.to_words());
        } else if connected {
            let table = self.table.all();
            let entry = table.get(self.next_msn).unwrap_or_else(|| {
                cold_path();
                self.next_msn = 0;
                &table[0]
            });
            self.next_msn += 1;
            entry.store(MsnEntry::of(first, next, index).to_words()[0], Relaxed);
        } else {
            self.table.store(0, MsnEntry::new().to_words());
        }
    }
}
