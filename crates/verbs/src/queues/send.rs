//! A send queue. Its fast path posts a valid request with at most one piece of data, and its slow path
//! handles every request.

use super::Cq;
use super::flusher::move_to_error;
use super::records::{Kind, Permit, Producer, Slot, Vacancy};
use super::retire::QpEntry;
use super::reusable::Reusable;
use super::staging::Staging;
use super::work_request::{classify, encode, is_atomic, only_entry};
use crate::abi::work::{BindMw, MwBind, SendWr};
use crate::abi::{Function, objects as raw};
use crate::library::status;
use crate::objects::AhHandle;
use bnxt_re_backend::{
    AhId, Atomicity, Cause, Error, OsContext, QpNum, QpState, Result, Status, Transport, WindowType,
};
use bnxt_re_driver::{
    Bind, CompletionOpcode, Opcode, Payload, Polled, Refused, SendRequest, Token, Validator,
    WorkCompletion,
};
use nix::errno::Errno;
use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::transmute;
use std::ptr::NonNull;
use std::sync::Arc;

type PostSend = unsafe extern "C" fn(*mut raw::Qp, *mut SendWr, *mut *mut SendWr) -> c_int;

const NO_PERMITS: [Permit; 3] = [Permit::given(false); 3];

/// The posting end of a QP's send queue. It takes no lock.
pub struct SendQueue<T: Token> {
    /// For a chain's fast path, by the request's class. There are none before RTS.
    chain_permits: [Permit; 3],
    /// The same for a single post. There are none during a chain, which it would overtake if leaked.
    permits: [Permit; 3],
    fast: Reusable<SendWr>,
    raw: NonNull<raw::Qp>,
    post_send: PostSend,
    pub(super) records: Producer<T>,
    validator: Validator,
    /// The address handle of the last datagram, which spares the next one a look-up.
    last_ah: Option<(AhId, Arc<AhHandle>)>,
    staging: Staging,
    state: QpState,
    has_atomics: bool,
    number: QpNum,
    entry: Arc<QpEntry<T>>,
    cq: Arc<Cq<T>>,
}

// SAFETY: any thread may post. The work requests point only to what this value owns.
unsafe impl<T: Token> Send for SendQueue<T> {}
// SAFETY: nothing is reached through `&self`.
unsafe impl<T: Token> Sync for SendQueue<T> {}

impl<T: Token> SendQueue<T> {
    /// # Safety
    /// The QP must outlive this value's use, and `entry` must have the ring of `records`.
    pub(super) unsafe fn new(
        raw: NonNull<raw::Qp>,
        records: Producer<T>,
        validator: Validator,
        entry: Arc<QpEntry<T>>,
        cq: Arc<Cq<T>>,
    ) -> Self {
        let context = cq.context();
        // SAFETY: every provider has this function, and the QP exists.
        let (post_send, number) = unsafe {
            (transmute::<Function, PostSend>(context.operations().post_send), raw.as_ref().qp_num)
        };
        Self {
            chain_permits: NO_PERMITS,
            permits: NO_PERMITS,
            fast: Reusable::new(|sg_list| SendWr { sg_list, ..SendWr::default() }),
            raw,
            post_send,
            records,
            validator,
            last_ah: None,
            staging: Staging::default(),
            state: QpState::Reset,
            has_atomics: context.features().atomics != Atomicity::None,
            number: QpNum(number),
            entry,
            cq,
        }
    }

    /// Follows a change of state that the device has accepted.
    pub(super) fn set_state(&mut self, state: QpState) {
        if state == QpState::Reset {
            self.staging.clear();
        }
        self.state = state;
        let is_rc = self.entry.transport == Transport::Rc;
        let classes = [is_rc, is_rc && self.has_atomics, !is_rc];
        self.permits =
            classes.map(|is_possible| Permit::given(is_possible && state >= QpState::Rts));
        self.chain_permits = self.permits;
    }

    /// # Safety
    /// As for [`bnxt_re_driver::SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_send<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        if let Some((class, ah)) = classify(request, &self.last_ah)
            && let Some((opcode, length)) =
                self.validator.validate_single(class.transport(), request, &data)
            && let Some(only) = only_entry(&data, length)
            && let Some(vacancy) = self.records.vacancy_with(self.permits[class as usize])
        {
            let (mut fast, is_inline) = (self.fast.borrow(), data.is_inline());
            fast.wr().num_sge = only.map(|only| fast.set_sge(only)).is_some().into();
            encode(fast.wr(), request, is_inline, ah);
            // Inline data must last until the provider has copied it.
            let token = if is_inline { T::default() } else { data.into_token() };
            fast.wr().wr_id =
                vacancy.fill(Kind::of(opcode), request.id, token, Some(length)).wr_id();
            let (wr, refused) = fast.arguments();
            // SAFETY: the request is valid, and the caller answers for its memory.
            return match unsafe { (self.post_send)(self.raw.as_ptr(), wr, refused) } {
                0 => Ok(()),
                code => self.undo_fast(code),
            };
        }
        cold_path();
        // Only the slow path needs the request in memory. The copy lets the fast path use registers.
        self.post_slow(&{ *request }, data)
    }

    #[cold]
    #[inline(never)]
    fn undo_fast(&mut self, code: c_int) -> Result<(), Refused<T>> {
        let Some(errno) = self.refusal(code) else { return Ok(()) };
        // SAFETY: the fast path has just filled that slot, and the provider has refused its request.
        let (_, record) =
            unsafe { self.records.retract(Slot::from_wr_id(self.fast.borrow().wr().wr_id)) };
        Err(Refused { error: self.explain(errno.0), data: record.token })
    }

    /// The error of a post, and the first request that it did not take. Soft-RoCE names none if only
    /// the doorbell has failed. Its queue then has them all, so their records stay and the QP fails.
    fn refusal(&mut self, code: c_int) -> Option<(Errno, NonNull<SendWr>)> {
        let (errno, first) = (status(code).err()?, self.fast.borrow().take_refused());
        if first.is_none() {
            self.fail(errno);
        }
        Some((errno, first?))
    }

    /// Stops the QP, after a refusal that no call can report.
    fn fail(&self, errno: Errno) {
        *self.entry.cause() = Some(Cause::NotPosted { errno: errno as i32 }.into());
        // SAFETY: the QP outlives its send queue's use.
        unsafe { move_to_error(self.entry.pd.library(), self.raw) };
    }

    fn explain(&self, errno: Errno) -> Error {
        match errno {
            Errno::ENOMEM => self.full(),
            _ => Error::Os {
                action: format!("post a send on QP {}", self.number),
                error: errno.into(),
            },
        }
    }

    fn full(&self) -> Error {
        Error::SendQueueFull { qp: self.number, outstanding: self.records.capacity() }
    }

    #[inline(never)]
    fn post_slow<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        self.end_chain();
        if request.opcode == Opcode::BIND_MW {
            return self.post_bind_now(request, data);
        }
        self.stage(request, data)?;
        match self.submit() {
            Some((errno, mut refused)) => {
                let data = refused.pop().map(|polled| polled.token).unwrap_or_default();
                Err(Refused { error: self.explain(errno), data })
            }
            None => Ok(()),
        }
    }

    /// A type 1 bind has a call of its own, so it cannot join a list.
    #[inline(never)]
    fn post_bind_now<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        self.post_staged();
        let outcome = self.check(request, &data).and_then(|_| self.post_bind(request));
        outcome.map_err(|error| Refused { error, data: data.into_token() })
    }

    #[inline]
    fn end_chain(&mut self) {
        self.post_staged();
        self.permits = self.chain_permits;
    }

    /// Makes every check, and gives the opcode and the length of the request's completion.
    #[inline]
    fn check(
        &mut self,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<(CompletionOpcode, u32)> {
        self.cq.context().check_owner()?;
        let checked = self.validator.validate(self.entry.transport, request, data)?;
        if is_atomic(request.opcode) && !self.has_atomics {
            return Err(Error::Unsupported("atomics"));
        }
        if self.state < QpState::Rts {
            return Err(Error::NotReady {
                qp: self.number,
                state: self.state,
                needed: QpState::Rts,
            });
        }
        if self.records.vacancy().is_none() {
            return Err(self.full());
        }
        Ok(checked)
    }

    /// Makes a datagram's address handle the last one.
    fn find_address_handle(&mut self, request: &SendRequest) -> Result<()> {
        if let Some(to) = request.datagram.filter(|_| self.entry.transport == Transport::Ud) {
            let earlier = self.last_ah.replace((to.ah, self.entry.pd.address_handle(to.ah)?));
            self.staging.address_handles.extend(earlier.map(|(_, ah)| ah));
        }
        Ok(())
    }

    /// Records a request, and adds it to those that [`Self::submit`] will post.
    #[inline(never)]
    fn stage<P: Payload<T>>(&mut self, request: &SendRequest, data: P) -> Result<(), Refused<T>> {
        let checked = self.check(request, &data);
        match checked.and_then(|checked| self.find_address_handle(request).map(|()| checked)) {
            Ok(checked) => {
                let vacancy = self.records.vacancy().expect("the check has found room");
                let ah = self.last_ah.as_ref().map(|(_, ah)| &**ah);
                add(&mut self.staging, vacancy, request, data, checked, ah);
                Ok(())
            }
            Err(error) => Err(Refused { error, data: data.into_token() }),
        }
    }

    /// Posts the staged requests. Returns those that the provider has refused, newest first, as
    /// failed completions.
    fn submit(&mut self) -> Option<(Errno, Vec<Polled<T>>)> {
        let (post, qp, refused) =
            (self.post_send, self.raw.as_ptr(), self.fast.borrow().arguments().1);
        // SAFETY: each request is valid, and its poster answers for its memory.
        let code = self.staging.with_list(|first| unsafe { post(qp, first, refused) });
        let refused = self.refusal(code).map(|(errno, first_refused)| {
            let cause = Arc::new(Cause::NotPosted { errno: errno as i32 });
            let refused = self.staging.ids_from(first_refused.as_ptr()).into_iter();
            let retract = |wr_id| {
                // SAFETY: these are the last slots to have been filled, newest first.
                let (kind, record) = unsafe { self.records.retract(Slot::from_wr_id(wr_id)) };
                let work = WorkCompletion::success(record.id, self.number, kind.opcode(), 0);
                let work = WorkCompletion { status: Status::LocalQpOperation, ..work };
                Polled {
                    work,
                    token: record.token,
                    earlier: T::default(),
                    cause: Some(cause.clone()),
                }
            };
            (errno, refused.map(retract).collect())
        });
        self.staging.clear();
        refused
    }

    /// Posts a chain's requests. Its calls have returned by now, so any that the provider refuses fail
    /// by a completion, and stop the QP as a failure on the device would.
    pub(super) fn post_staged(&mut self) {
        if self.staging.is_empty() || self.cq.context().is_inherited() {
            return;
        }
        let Some((errno, refused)) = self.submit() else { return };
        self.fail(errno);
        _ = self.cq.with_reader(|reader| {
            reader.move_to_backlog(self.cq.entries(reader));
            refused.into_iter().rev().for_each(|polled| reader.add_unposted(polled));
        });
        self.cq.channel.signal();
    }

    /// Posts a bind that has been checked.
    fn post_bind(&mut self, request: &SendRequest) -> Result<()> {
        let (bind, pd) = (request.bind.expect("it has been checked"), self.entry.pd.clone());
        pd.windows().bind(&bind, self.number, |arguments, serial| {
            let vacancy = self.records.vacancy().expect("the check has found room");
            let kind = Kind::of(CompletionOpcode::Bind);
            let slot = vacancy.fill(kind, request.id, T::default(), Some(serial));
            let outcome = self.call_bind(request, &bind, arguments, slot.wr_id());
            // SAFETY: the slot has just been filled, and the provider has refused its request.
            let outcome = outcome.inspect_err(|_| drop(unsafe { self.records.retract(slot) }));
            outcome.in_order_to("bind a window, which needs rights and a range that its region has")
        })
    }

    fn call_bind(
        &mut self,
        request: &SendRequest,
        bind: &Bind,
        bind_mw: BindMw,
        wr_id: u64,
    ) -> nix::Result<()> {
        type BindType1 = unsafe extern "C" fn(*mut raw::Qp, *const raw::Mw, *mut MwBind) -> c_int;
        let mut wr = SendWr { wr_id, bind_mw, ..SendWr::default() };
        encode(&mut wr, request, false, None);
        if bind.window_type == WindowType::Two {
            // SAFETY: the caller's hold on the table keeps the window and the region alive.
            let code = unsafe {
                (self.post_send)(self.raw.as_ptr(), &mut wr, self.fast.borrow().arguments().1)
            };
            return self.refusal(code).map_or(Ok(()), |(errno, _)| Err(errno));
        }
        let mut how = MwBind { wr_id, send_flags: wr.send_flags, bind_info: bind_mw.bind_info };
        // SAFETY: as above, and a provider that has allocated a type 1 window has this function.
        status(unsafe {
            let call = transmute::<Function, BindType1>(self.cq.context().operations().bind_mw);
            call(self.raw.as_ptr(), bind_mw.mw, &mut how)
        })
    }

    /// Starts a chain of requests that one call posts.
    #[inline]
    pub fn chain(&mut self) -> SendChain<'_, T> {
        self.permits = NO_PERMITS;
        SendChain { queue: self, accepted: 0 }
    }
}

/// Stages a request that has been checked, and records it.
#[inline(always)]
fn add<T>(
    staging: &mut Staging,
    vacancy: Vacancy<'_, T>,
    request: &SendRequest,
    data: impl Payload<T>,
    (opcode, length): (CompletionOpcode, u32),
    ah: Option<&AhHandle>,
) {
    let mut staged = staging.push(&data);
    encode(staged.wr(), request, data.is_inline(), ah);
    let slot = vacancy.fill(Kind::of(opcode), request.id, data.into_token(), Some(length));
    staged.wr().wr_id = slot.wr_id();
}

/// Send requests that are posted together when the chain is dropped.
pub struct SendChain<'a, T: Token> {
    queue: &'a mut SendQueue<T>,
    accepted: usize,
}

impl<T: Token> SendChain<'_, T> {
    /// Adds a request. A refusal does not undo the requests before it.
    ///
    /// # Safety
    /// As for [`bnxt_re_driver::SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn push<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        let SendQueue { chain_permits, last_ah, validator, records, staging, .. } = self.queue;
        if let Some((class, ah)) = classify(request, last_ah)
            && let Some(checked) = validator.validate_single(class.transport(), request, &data)
            && let Some(vacancy) = records.vacancy_with(chain_permits[class as usize])
        {
            add(staging, vacancy, request, data, checked, ah);
        } else if request.opcode == Opcode::BIND_MW {
            self.queue.post_bind_now(&{ *request }, data)?;
        } else {
            cold_path();
            self.queue.stage(&{ *request }, data)?;
        }
        self.accepted += 1;
        Ok(())
    }

    /// How many requests have been accepted, which is also the index of one just refused.
    pub fn accepted(&self) -> usize {
        self.accepted
    }
}

impl<T: Token> Drop for SendChain<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.queue.end_chain();
    }
}
