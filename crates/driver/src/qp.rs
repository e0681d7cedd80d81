//! Queue pairs: their creation, changes of state and teardown.

use super::handle::{QpHandle, QpTable};
use super::raw::records;
use super::retire::QpEntry;
use super::shared::QpShared;
use super::{Cq, ReceiveQueue, SendQueue, Srq, Token};
use bnxt_re_backend::{
    Attempt, Capabilities, Error, OsContext, PdId, QpAttributes, QpNum, QpSpec, QpState,
    ReceiveRing, ReceiveSource, Result, Side, Transport,
};
use bnxt_re_hw::{Depths, ReceiveGeometry};
use bnxt_re_os::Words;
use std::sync::Arc;

/// The arguments of [`Qp::create`], as in `ibv_qp_init_attr`.
pub struct QpConfig<T: Token> {
    /// Its protection domain.
    pub pd: PdId,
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
    /// Its number, state and attributes. This is dropped first, which destroys the QP.
    pub control: QpControl<T>,
    /// Its send queue.
    pub send: SendQueue<T>,
    /// Its receive queue, unless it has an SRQ.
    pub receive: Option<ReceiveQueue<T>>,
}

/// A QP without its two work queues, so that a frontend can put each queue under its own lock.
pub struct QpControl<T: Token> {
    number: QpNum,
    config: QpConfig<T>,
    pub(super) shared: Arc<QpShared>,
    destroyed: bool,
}

impl<T: Token> QpConfig<T> {
    /// Its one or two CQs, each with the side that selects the QP's index in that CQ's table.
    fn cqs(&self) -> impl Iterator<Item = (&Arc<Cq<T>>, Side)> {
        let count = if Arc::ptr_eq(&self.send_cq, &self.recv_cq) { 1 } else { 2 };
        [(&self.send_cq, Side::Send), (&self.recv_cq, Side::Receive)].into_iter().take(count)
    }

    /// Reserves an entry in each CQ's table.
    fn reserve(&self) -> QpHandle {
        let indices: Vec<usize> = self.cqs().map(|(cq, _)| cq.with_qps(QpTable::reserve)).collect();
        QpHandle::new(indices[0], indices[indices.len() - 1])
    }

    fn vacate(&self, handle: QpHandle) {
        for (cq, side) in self.cqs() {
            drop(cq.with_qps(|qps| qps.vacate(handle.index(side))));
        }
    }
}

/// Maps arrays of these lengths together: `mmap` is most of a QP's cost, and short rings can share
/// a page.
fn map_together(lengths: [usize; 3]) -> std::io::Result<[Words; 3]> {
    let padded = |len: usize| len.next_multiple_of(records::ALIGNMENT / 8);
    let (all, mut end) = (Words::private(lengths.map(padded).iter().sum())?, 0);
    Ok(lengths.map(|len| {
        end += padded(len);
        all.part(end - padded(len), len)
    }))
}

impl<T: Token> Qp<T> {
    /// Creates a QP in RESET.
    pub fn create(mut config: QpConfig<T>) -> Result<Self> {
        let device = config.send_cq.device().clone();
        let refused = |error| Attempt::of("create_qp").refused(error, &*device);
        let is_foreign = |other| !Arc::ptr_eq(other, &device);
        if is_foreign(config.recv_cq.device())
            || config.srq.as_ref().is_some_and(|srq| is_foreign(srq.device()))
        {
            return Err(refused(Error::Invalid("a QP's CQs and SRQ must be on one device".into())));
        }
        let profile = device.profile();
        let limits = config.capabilities.granted(profile, config.srq.is_some()).map_err(refused)?;
        config.capabilities = limits;
        let Capabilities { max_recv_wr, max_recv_sge, .. } = limits;
        let geometry = limits.send_geometry(profile);
        // Even an empty receive has one entry.
        let own = ReceiveGeometry::own(profile, Depths::Exact, max_recv_wr, max_recv_sge.max(1));
        let receive_words = if config.srq.is_some() { 0 } else { own.words() };
        let lengths = [geometry.words(), receive_words, geometry.indices() as usize];
        let [memory, ring, ids] = map_together(lengths).in_order_to("map a QP").map_err(refused)?;
        let source = match &config.srq {
            Some(srq) => ReceiveSource::Shared(srq.id()),
            None => {
                ReceiveSource::Own(ReceiveRing { ring, geometry: own, registers: Arc::default() })
            }
        };
        let records = records::queues(geometry.indices(), max_recv_wr).in_order_to("map a QP");
        let ((send_records, sends), (receive_records, receives)) = records.map_err(refused)?;

        let handle = config.reserve();
        let spec = QpSpec {
            pd: config.pd,
            transport: config.transport,
            handle: handle.0,
            send_ring: memory.clone(),
            send_geometry: geometry,
            receives: source.clone(),
            send_cq: config.send_cq.id(),
            recv_cq: config.recv_cq.id(),
        };
        let number = device.create_qp(spec).inspect_err(|_| config.vacate(handle))?;

        device.share_send_ids(number, ids.clone());

        let qp = QpControl { number, config, shared: QpShared::new(handle), destroyed: false };
        let send = SendQueue::new(&qp, memory, geometry, send_records.with_ids(ids));
        let receive = match source {
            ReceiveSource::Own(ring) => Some(ReceiveQueue::new(&qp, ring, receive_records)),
            ReceiveSource::Shared(_) => None,
        };
        qp.attach(Side::Send, |to| (to.sends, to.send_geometry) = (sends, Some(geometry)));
        qp.attach(Side::Receive, |to| (to.receives, to.srq) = (receives, qp.config.srq.clone()));
        Ok(Self { control: qp, send, receive })
    }

    /// Changes its state or attributes. A move to RESET returns the discarded requests' tokens.
    pub fn modify(&mut self, change: &QpAttributes) -> Result<T> {
        self.control.modify(&mut self.send, self.receive.as_mut(), change)
    }

    /// Destroys the QP, and returns the tokens of its outstanding requests.
    pub fn destroy(mut self) -> T {
        self.control.tear_down()
    }
}

impl<T: Token> std::ops::Deref for Qp<T> {
    type Target = QpControl<T>;

    #[inline]
    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

impl<T: Token> QpControl<T> {
    fn attach(&self, side: Side, add_queue: impl FnOnce(&mut QpEntry<T>)) {
        let QpConfig { send_cq, recv_cq, .. } = &self.config;
        let cqs = [send_cq, recv_cq];
        let cq = cqs[side as usize];
        cq.with_qps(|qps| {
            let entry = qps.at(self.shared.handle.index(side));
            (entry.handle, entry.qp) = (self.shared.handle, self.number);
            entry.shared = self.shared.clone();
            entry.other_cq = cqs.map(|other| (!Arc::ptr_eq(cq, other)).then(|| other.clone()));
            add_queue(entry);
        });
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

    /// Its attributes, as the device has them now.
    pub fn query(&self) -> Result<QpAttributes> {
        self.config.send_cq.device().query_qp(self.number)
    }

    /// As [`Qp::modify`], given the same QP's work queues.
    pub fn modify(
        &self,
        send: &mut SendQueue<T>,
        receive: Option<&mut ReceiveQueue<T>>,
        change: &QpAttributes,
    ) -> Result<T> {
        let device = self.config.send_cq.device();
        let from = if change.state == Some(QpState::Rts) { self.query()?.state } else { None };
        // If the caller claims SQE, the QP may have entered SQE by the time the device gets the call.
        let resuming = from.is_some() && [from, change.current_state].contains(&Some(QpState::Sqe));
        if resuming && send.outstanding() != 0 {
            let error = Error::unpolled_in_sqe(self.number, send.outstanding());
            return Err(Attempt::of("modify_qp").on(self.number).refused(error, &**device));
        }
        if resuming {
            // A leaked chain never rang its doorbell. Its WQEs were flushed, so the device must skip them.
            send.ring_doorbell();
        }
        // A send may fail after the query. CUR_STATE keeps the device from leaving SQE unnoticed.
        let current_state = change
            .current_state
            .or(from.filter(|&from| (QpState::Rtr..QpState::Error).contains(&from)));
        device.modify_qp(self.number, &QpAttributes { current_state, ..*change })?;
        send.apply(change);
        if let (Some(receive), Some(state)) = (receive, change.state) {
            receive.apply(state);
        }
        if resuming {
            self.shared.stop_flushing(Side::Send);
        }
        Ok(if change.state == Some(QpState::Reset) { self.purge() } else { T::default() })
    }

    fn purge(&self) -> T {
        let mut tokens = T::default();
        for (cq, _) in self.config.cqs() {
            cq.purge(self.shared.handle, &mut tokens);
        }
        self.shared.stop_flushing(Side::Send);
        self.shared.stop_flushing(Side::Receive);
        tokens.release()
    }

    fn tear_down(&mut self) -> T {
        let device = self.config.send_cq.device();
        // `destroy_qp` fails in a fork child, where another thread may have left the CQs locked.
        if std::mem::replace(&mut self.destroyed, true) || device.destroy_qp(self.number).is_err() {
            return T::default();
        }
        let tokens = self.purge();
        self.config.vacate(self.shared.handle);
        tokens
    }
}

impl<T: Token> Drop for QpControl<T> {
    fn drop(&mut self) {
        self.tear_down();
    }
}
