//! A send queue. Its fast path posts a valid request with at most one piece of data, and its slow path
//! handles every request.

use super::Cq;
use super::records::{Kind, Permit, Producer, Slot};
use super::retire::QpEntry;
use super::reusable::Reusable;
use super::staging::Staging;
use super::work_request::{Class, classify, encode, is_atomic, only_entry};
use crate::abi::attributes::QpAttr;
use crate::abi::work::{BindMw, MwBind, SendWr};
use crate::abi::{Function, objects as raw};
use crate::library::status;
use crate::objects::AhHandle;
use bnxt_re_backend::{
    AhId, Atomicity, AttributeMask, Cause, Error, OsContext, QpAttributes, QpNum, QpState, Result,
    Status, Transport, WindowType,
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

/// The posting end of a QP's send queue. It takes no lock.
pub struct SendQueue<T: Token> {
    /// By [`Class`]. There are none before RTS, or while requests are staged.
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
            permits: [Permit::given(false); 3],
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
        let mut attributes = QpAttr::encode(&QpAttributes::to(QpState::Error));
        let (modify, mask) = (self.entry.pd.library().ibv_modify_qp, AttributeMask::STATE.bits());
        // SAFETY: the QP exists, and the call only reads the attributes.
        unsafe { modify(self.raw.as_ptr(), &mut attributes, mask as c_int) };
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
        self.post_staged();
        if request.opcode == Opcode::BIND_MW {
            let outcome = self.check(request, &data).and_then(|_| self.post_bind(request));
            return outcome.map_err(|error| Refused { error, data: data.into_token() });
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

    fn address_handle(&mut self, request: &SendRequest) -> Result<Option<Arc<AhHandle>>> {
        let Some(to) = request.datagram.filter(|_| self.entry.transport == Transport::Ud) else {
            return Ok(None);
        };
        let ah = match self.last_ah.take() {
            Some((id, ah)) if id == to.ah && ah.is_held() => ah,
            _ => self.entry.pd.address_handle(to.ah)?,
        };
        Ok(Some(self.last_ah.insert((to.ah, ah)).1.clone()))
    }

    /// Records a request, and adds it to those that [`Self::submit`] will post.
    #[inline]
    fn stage<P: Payload<T>>(&mut self, request: &SendRequest, data: P) -> Result<(), Refused<T>> {
        let checked = self.check(request, &data);
        let ((opcode, length), ah) =
            match checked.and_then(|it| Ok((it, self.address_handle(request)?))) {
                Ok(checked) => checked,
                Err(error) => return Err(Refused { error, data: data.into_token() }),
            };
        let wr = self.staging.push(request, &data, ah);
        let vacancy = self.records.vacancy().expect("the check has found room");
        wr.wr_id =
            vacancy.fill(Kind::of(opcode), request.id, data.into_token(), Some(length)).wr_id();
        self.permits = [Permit::given(false); 3];
        Ok(())
    }

    /// Posts the staged requests. Returns those that the provider has refused, newest first, as
    /// failed completions.
    fn submit(&mut self) -> Option<(Errno, Vec<Polled<T>>)> {
        let first = self.staging.link();
        // SAFETY: each request is valid, and its poster answers for its memory.
        let code =
            unsafe { (self.post_send)(self.raw.as_ptr(), first, self.fast.borrow().arguments().1) };
        let refused = self.refusal(code).map(|(errno, first_refused)| {
            let cause = Arc::new(Cause::NotPosted { errno: errno as i32 });
            let requests = self.staging.requests.iter().rev();
            let refused =
                requests.take_while(|&wr| std::ptr::from_ref(wr) >= first_refused.as_ptr());
            let retract = |wr: &SendWr| {
                // SAFETY: these are the last slots to have been filled, newest first.
                let (kind, record) = unsafe { self.records.retract(Slot::from_wr_id(wr.wr_id)) };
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
        self.set_state(self.state);
        refused
    }

    /// Posts a chain's requests. Its calls have returned by now, so any that the provider refuses fail
    /// by a completion, and stop the QP as a failure on the device would.
    pub(super) fn post_staged(&mut self) {
        if self.staging.requests.is_empty() || self.cq.context().is_inherited() {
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
        pd.windows().bind(&bind, self.number, |arguments| {
            let vacancy = self.records.vacancy().expect("the check has found room");
            let kind = Kind::of(CompletionOpcode::Bind);
            let slot = vacancy.fill(kind, request.id, T::default(), Some(bind.window.0));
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
        SendChain { queue: self, accepted: 0 }
    }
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
    #[inline(never)]
    pub unsafe fn push<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        match request.opcode {
            // A type 1 bind has a call of its own.
            Opcode::BIND_MW => self.queue.post_slow(request, data),
            _ => self.queue.stage(request, data),
        }?;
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
        self.queue.post_staged();
    }
}
