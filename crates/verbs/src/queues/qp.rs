//! Queue pairs: their creation, changes of state and teardown.

use super::flusher::Flusher;
use super::reader::Reader;
use super::records::{Kind, Producer};
use super::retire::QpEntry;
use super::{Cq, ReceiveQueue, SendChain, SendQueue, Srq};
use crate::abi::attributes::{QpAttr, QpInit};
use crate::abi::objects as raw;
use crate::library::{created, pinning, status};
use crate::{Context, Pd, codes};
use bnxt_re_backend::{
    AttributeMask, Capabilities, Cause, Error, OsContext, QpAttributes, QpNum, QpState, Result,
    Transport, check_transition, within,
};
use bnxt_re_driver::{Payload, Refused, SendRequest, Token, Validator};
use nix::errno::Errno;
use std::ffi::c_int;
use std::ptr::{NonNull, null};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// The arguments of [`Qp::create`], as in `ibv_qp_init_attr`.
pub struct QpConfig<T: Token> {
    /// Its protection domain.
    pub pd: Arc<Pd>,
    /// RC or UD.
    pub transport: Transport,
    /// The sizes to ask for.
    pub capabilities: Capabilities,
    /// Whether every send is signalled.
    pub signal_all: bool,
    /// Where sends complete.
    pub send_cq: Arc<Cq<T>>,
    /// Where receives complete.
    pub recv_cq: Arc<Cq<T>>,
    /// Where receives come from, if not from its own queue.
    pub srq: Option<Arc<Srq<T>>>,
}

/// A queue pair. Dropping it stops the device, and only then frees its requests' tokens.
pub struct Qp<T: Token> {
    send: SendQueue<T>,
    receive: ReceiveQueue<T>,
    /// `None` once it has been destroyed.
    raw: Option<NonNull<raw::Qp>>,
    flusher: Arc<Flusher>,
    number: QpNum,
    /// The attributes that have been set since the last RESET.
    known: AttributeMask,
    entry: Arc<QpEntry<T>>,
    config: QpConfig<T>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl<T: Token> Send for Qp<T> {}
// SAFETY: as above.
unsafe impl<T: Token> Sync for Qp<T> {}

impl<T: Token> QpConfig<T> {
    fn context(&self) -> &Arc<Context> {
        self.pd.context()
    }

    /// Its one or two CQs, in the order in which they are locked.
    fn cqs(&self) -> Vec<&Arc<Cq<T>>> {
        let mut cqs = vec![&self.send_cq, &self.recv_cq];
        cqs.sort_by_key(|cq| Arc::as_ptr(cq));
        cqs.dedup_by_key(|cq| Arc::as_ptr(cq));
        cqs
    }

    fn check(&self) -> Result<()> {
        self.context().check_owner()?;
        let srq = self.srq.as_ref().map(|srq| srq.pd.context());
        let mut parts = [self.send_cq.context(), self.recv_cq.context()].into_iter().chain(srq);
        if !parts.all(|context| Arc::ptr_eq(context, self.context())) {
            return Err(Error::Invalid("a QP's CQs, SRQ and domain must be on one device".into()));
        }
        let mut limits = self.context().limits();
        limits.max_inline = u32::MAX;
        self.capabilities.check(&limits)
    }

    /// Makes the device's QP, and gives the sizes that it has.
    fn create(&self) -> nix::Result<(NonNull<raw::Qp>, Capabilities)> {
        let asked = self.capabilities;
        // Some providers refuse a size of zero.
        let receives = |size: u32| if self.srq.is_some() { 0 } else { size.max(1) };
        let cap = Capabilities {
            max_send_wr: asked.max_send_wr.max(1),
            max_send_sge: asked.max_send_sge.max(1),
            max_recv_wr: receives(asked.max_recv_wr),
            max_recv_sge: receives(asked.max_recv_sge),
            ..asked
        };
        let mut init = QpInit {
            send_cq: self.send_cq.raw(),
            recv_cq: self.recv_cq.raw(),
            srq: self.srq.as_ref().map_or(null(), |srq| srq.raw()),
            cap: cap.into(),
            qp_type: codes::qp_type(self.transport),
            sq_sig_all: self.signal_all.into(),
            ..QpInit::default()
        };
        // SAFETY: the domain, the CQs and the SRQ are alive and on one device.
        let raw =
            created(|| unsafe { (self.pd.library().ibv_create_qp)(self.pd.raw(), &mut init) })?;
        // The depths stay as asked, since the program has sized its CQs by them.
        let granted = Capabilities {
            max_send_wr: asked.max_send_wr,
            max_recv_wr: asked.max_recv_wr.min(cap.max_recv_wr),
            max_inline: init.cap.max_inline_data,
            ..cap
        };
        Ok((raw, granted))
    }

    fn explain<R>(&self, errno: Errno) -> Result<R> {
        let Capabilities { max_send_wr, max_recv_wr, max_send_sge, max_inline: inline, .. } =
            self.capabilities;
        if errno == Errno::EOPNOTSUPP {
            return Err(Error::Unsupported(if self.transport == Transport::Rc {
                "RC"
            } else {
                "UD"
            }));
        }
        let action = format_args!(
            "create a QP for {max_send_wr} sends of {max_send_sge} scatter entries or {inline} inline \
             bytes, and {max_recv_wr} receives"
        );
        pinning(Err(errno), action)
    }
}

/// The most inline bytes that a device's QPs take. Verbs has no query for it, so this creates QPs of
/// several sizes, up to 4 KiB.
pub fn max_inline(context: &Arc<Context>) -> u32 {
    let (Ok(pd), Ok(cq)) = (Pd::new(context), Cq::<()>::create(context, 2).map(Arc::new)) else {
        return 0;
    };
    let is_accepted = |&max_inline: &u32| {
        let capabilities = Capabilities {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline,
        };
        let (pd, send_cq, recv_cq, transport) = (pd.clone(), cq.clone(), cq.clone(), Transport::Rc);
        let config = QpConfig {
            pd,
            transport,
            capabilities,
            signal_all: false,
            send_cq,
            recv_cq,
            srq: None,
        };
        // SAFETY: the QP has just been made, and has no requests.
        config
            .create()
            .map(|(raw, _)| unsafe { (context.library().ibv_destroy_qp)(raw.as_ptr()) })
            .is_ok()
    };
    (1..=4096).collect::<Vec<_>>().partition_point(is_accepted) as u32
}

impl<T: Token> Qp<T> {
    /// Creates a QP in RESET.
    pub fn create(mut config: QpConfig<T>) -> Result<Self> {
        config.check()?;
        let sends = Producer::new(config.capabilities.max_send_wr)?;
        let receives =
            Producer::new(config.srq.as_ref().map_or(config.capabilities.max_recv_wr, |_| 0))?;
        let (raw, granted) = config.create().or_else(|errno| config.explain(errno))?;
        config.capabilities = granted;
        let entry = Arc::new(QpEntry {
            transport: config.transport,
            sends: sends.ring().clone(),
            receives: config.srq.as_ref().map_or(receives.ring(), |srq| &srq.ring).clone(),
            cause: Mutex::default(),
            pd: config.pd.clone(),
        });
        let validator = Validator::new(granted, config.signal_all);
        let kind = match config.transport {
            Transport::Rc => Kind::CONNECTED_RECEIVE,
            Transport::Ud => Kind::DATAGRAM_RECEIVE,
        };
        // SAFETY: the QP has just been made, and its queues are used only until it is destroyed.
        let (number, send, receive) = unsafe {
            let (context, max_sge) = (config.context(), granted.max_recv_sge);
            (
                QpNum(raw.as_ref().qp_num),
                SendQueue::new(raw, sends, validator, entry.clone(), config.send_cq.clone()),
                ReceiveQueue::new(context, raw.cast(), kind, receives, max_sge),
            )
        };
        let known = AttributeMask::STATE;
        // SAFETY: `tear_down` revokes it.
        let flusher = Arc::new(unsafe { Flusher::new(raw) });
        let mut qp = Self { send, receive, raw: Some(raw), flusher, number, known, entry, config };
        for cq in qp.config.cqs() {
            cq.with_reader(|reader| reader.qps.insert(number, qp.entry.clone()))?;
        }
        qp.set_state(QpState::Reset);
        Ok(qp)
    }

    /// The QP's number.
    #[inline]
    pub fn number(&self) -> QpNum {
        self.number
    }

    /// The arguments that it was created with, with the capabilities as granted.
    pub fn config(&self) -> &QpConfig<T> {
        &self.config
    }

    /// Posts one request. A refusal returns its token, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`bnxt_re_driver::SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_send<P: Payload<T>>(
        &mut self,
        request: &SendRequest,
        data: P,
    ) -> Result<(), Refused<T>> {
        // SAFETY: as the caller promises.
        unsafe { self.send.post_send(request, data) }
    }

    /// Starts a chain of requests that one call posts.
    #[inline]
    pub fn chain(&mut self) -> SendChain<'_, T> {
        self.send.chain()
    }

    /// Posts one receive. A refusal returns its token, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`Self::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<T>> {
        // SAFETY: as the caller promises.
        unsafe { self.receive.post_recv(id, data) }?;
        // Soft-RoCE flushes receives only at a move to ERR. The poster may not know of the last one,
        // and would wait for ever.
        if self.flusher.has_flushed.load(Relaxed) {
            self.flusher.flush(self.config.pd.library());
        }
        Ok(())
    }

    fn raw(&self) -> *mut raw::Qp {
        self.raw.expect("only `drop` follows the QP's destruction").as_ptr()
    }

    fn set_state(&mut self, state: QpState) {
        self.send.set_state(state);
        self.receive.set_state(self.number, state);
    }

    /// Its state, and the attributes that have been set, as the device has them now.
    pub fn query(&self) -> Result<QpAttributes> {
        self.query_only(self.known)
    }

    fn query_only(&self, mask: AttributeMask) -> Result<QpAttributes> {
        self.config.context().check_owner()?;
        let (mut attributes, mut init) = (QpAttr::default(), QpInit::default());
        let query = self.config.pd.library().ibv_query_qp;
        // SAFETY: the QP exists, and the call only fills in the structs.
        let code = unsafe { query(self.raw(), &mut attributes, mask.bits() as c_int, &mut init) };
        status(code).in_order_to(format_args!("query QP {}", self.number))?;
        attributes.decode(mask)
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.query_only(AttributeMask::STATE)?.state.unwrap_or_default())
    }

    /// Changes its state or attributes. A move to RESET returns the discarded requests' tokens.
    pub fn modify(&mut self, change: &QpAttributes) -> Result<T> {
        // The requests of a leaked chain must not run just as the program stops the QP.
        if !matches!(change.state, Some(QpState::Reset | QpState::Error)) {
            self.send.post_staged();
        }
        let from = self.state()?;
        let to = check_transition(self.config.transport, from, change)?;
        let unpolled = (from == QpState::Sqe).then(|| self.send.records.full_slots().count());
        if let (Some(flushed @ 1..), QpState::Rts) = (unpolled, to) {
            return Err(Error::unpolled_in_sqe(self.number, flushed));
        }
        let mut tokens = T::default();
        if to == QpState::Reset {
            tokens = self.stop(|qp| qp.apply(change))?;
            self.known = AttributeMask::STATE;
            self.flusher.has_flushed.store(false, Relaxed);
        } else {
            self.apply(change)?;
            self.known |=
                change.mask() - AttributeMask::CUR_STATE - AttributeMask::EN_SQD_ASYNC_NOTIFY;
        }
        match to {
            QpState::Error if from != QpState::Error => {
                _ = self.entry.cause().insert(Cause::MovedToError.into())
            }
            QpState::Reset | QpState::Rts => *self.entry.cause() = None,
            _ => {}
        }
        self.set_state(to);
        self.send.post_staged();
        Ok(tokens)
    }

    /// A call that moves the QP to ERR from any thread. It does nothing once the QP is destroyed.
    pub fn flusher(&self) -> impl FnOnce() + Send + use<T> {
        let (flusher, entry) = (self.flusher.clone(), self.entry.clone());
        move || {
            if !entry.pd.context().is_inherited() {
                entry.cause().get_or_insert_with(|| Cause::MovedToError.into());
                flusher.flush(entry.pd.library());
            }
        }
    }

    /// Checks a change against the device's limits, and makes it.
    fn apply(&self, change: &QpAttributes) -> Result<()> {
        let (context, number) = (self.config.context(), self.number);
        let (port, read_depth) = (context.port(), context.limits().max_rd_atomic);
        if let Some(other) = change.port.filter(|&other| other != port.info().number) {
            let (name, own) = (context.name(), port.info().number);
            return Err(Error::Invalid(format!(
                "{name} was opened on port {own}, and not on port {other}"
            )));
        }
        within("max_dest_rd_atomic", change.max_dest_rd_atomic.unwrap_or(0), read_depth)?;
        within("path_mtu", change.path_mtu.map_or(0, |mtu| mtu.bytes()), port.info().mtu.bytes())?;
        let mut attributes = QpAttr::encode(change);
        // Programs pass their peer's value, which the emulator lowers too.
        attributes.max_rd_atomic = u32::from(attributes.max_rd_atomic).min(read_depth) as u8;
        attributes.retry_cnt = attributes.retry_cnt.min(context.max_retry_count());
        attributes.ah_attr =
            change.path.map(|path| port.connected_address(path)).transpose()?.unwrap_or_default();
        let (modify, mask) = (context.library().ibv_modify_qp, change.mask());
        // SAFETY: the QP exists, and the call only reads the attributes.
        let outcome = status(unsafe { modify(self.raw(), &mut attributes, mask.bits() as c_int) });
        match (outcome, change.path) {
            (Ok(()), _) => Ok(()),
            (_, Some(_)) => outcome.in_order_to(format_args!(
                "connect QP {number} to {}, which needs a route and a peer that is up",
                port.describe(&attributes.ah_attr)
            )),
            _ => outcome.in_order_to(format_args!("set {mask} on QP {number}")),
        }
    }

    /// Runs a call after which the device no longer uses the QP's requests, discards their
    /// completions, and returns their tokens.
    fn stop(&mut self, call: impl FnOnce(&Self) -> Result<()>) -> Result<T> {
        // This completes a receive that a partial message has taken from the SRQ.
        if self.config.srq.is_some() && self.state().is_ok_and(|state| state >= QpState::Rtr) {
            _ = self.apply(&QpAttributes::to(QpState::Error));
        }
        let cqs = self.config.cqs();
        let with_locks = |readers: &mut [&mut Reader<T>]| {
            let drain = |readers: &mut [&mut Reader<T>]| {
                for (cq, reader) in cqs.iter().zip(readers) {
                    reader.move_to_backlog(cq.entries(reader));
                }
            };
            // Some providers discard the QP's completions, and others leave them.
            drain(readers);
            call(self)?;
            drain(readers);
            let mut tokens = T::default();
            // SAFETY: the device has stopped, and this thread holds both CQs' locks.
            unsafe {
                while let Some(slot) = self.entry.sends.oldest() {
                    tokens.absorb(self.entry.take_send(slot, false).1.token);
                }
                let receives = self.receive.records.full_slots();
                receives.for_each(|slot| tokens.absorb(slot.take().token));
            }
            readers.iter_mut().for_each(|reader| reader.purge(self.number, &mut tokens));
            Ok(tokens.release())
        };
        cqs[0].with_reader(|first| match cqs.get(1) {
            Some(other) => other.with_reader(|second| with_locks(&mut [first, second]))?,
            None => with_locks(&mut [first]),
        })?
    }

    /// Destroys the QP, and returns the tokens of its outstanding requests.
    pub fn destroy(mut self) -> T {
        self.tear_down()
    }

    fn tear_down(&mut self) -> T {
        if self.raw.is_none() || self.config.context().is_inherited() {
            return T::default();
        }
        self.flusher.revoke();
        self.config.pd.windows().remove_qp(self.config.context(), self.number);
        let tokens = self.stop(|qp| {
            // SAFETY: it is destroyed once.
            let code = unsafe { (qp.config.pd.library().ibv_destroy_qp)(qp.raw()) };
            qp.config
                .context()
                .is_destroyed(code)
                .then_some(())
                .ok_or(Error::Busy { what: "QP", users: 1 })
        });
        self.raw = None;
        let Ok(tokens) = tokens else {
            // The device may still use the records and the queues that this QP holds.
            std::mem::forget((
                self.config.send_cq.clone(),
                self.config.recv_cq.clone(),
                self.config.srq.clone(),
            ));
            return T::default();
        };
        for cq in self.config.cqs() {
            // Another thread's new QP may have the number by now.
            _ = cq.with_reader(|reader| {
                if reader.qps.get(&self.number).is_some_and(|it| Arc::ptr_eq(it, &self.entry)) {
                    reader.qps.remove(&self.number);
                }
            });
        }
        tokens
    }
}

impl<T: Token> Drop for Qp<T> {
    fn drop(&mut self) {
        self.tear_down();
    }
}
