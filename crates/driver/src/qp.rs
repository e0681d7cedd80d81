//! Queue pairs: their creation, changes of state and teardown.

use super::gauge::Loan;
use super::handle::{Handle, Table};
use super::raw::records;
use super::retire::Attached;
use super::shared::Shared;
use super::{Cq, ReceiveQueue, SendQueue, Srq, Token, send};
use bnxt_re_backend::{
    Attempt, Capabilities, Error, OsContext, PdId, QpAttributes, QpNum, QpSpec, QpState,
    ReceiveRing, ReceiveSource, Result, Side, Transport,
};
use bnxt_re_hw::{Depths, ReceiveGeometry};
use bnxt_re_os::Words;
use std::sync::Arc;

/// What a QP is made of.
pub struct QpConfig<T: Token> {
    /// The domain whose keys it uses.
    pub pd: PdId,
    /// RC or UD.
    pub transport: Transport,
    /// How much it must hold.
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
    /// The rest of it, which is dropped first.
    pub control: QpControl<T>,
    /// Its send queue.
    pub send: SendQueue<T>,
    /// Its receive queue, unless it has an SRQ.
    pub receive: Option<ReceiveQueue<T>>,
}

/// A QP apart from its posting ends, which a user may want to lock one by one.
pub struct QpControl<T: Token> {
    number: QpNum,
    config: QpConfig<T>,
    shared: Arc<Shared>,
    destroyed: bool,
    _loan: Loan<T>,
}

impl<T: Token> QpConfig<T> {
    /// Its one or two CQs, each with the side that gives the QP's place there.
    fn cqs(&self) -> impl Iterator<Item = (&Arc<Cq<T>>, Side)> {
        let count = if Arc::ptr_eq(&self.send_cq, &self.recv_cq) { 1 } else { 2 };
        [(&self.send_cq, Side::Send), (&self.recv_cq, Side::Receive)].into_iter().take(count)
    }

    /// Takes a place in each CQ's table.
    fn reserve(&self) -> Handle {
        let places: Vec<usize> = self.cqs().map(|(cq, _)| cq.with_qps(Table::reserve)).collect();
        Handle::new(places[0], places[places.len() - 1])
    }

    fn vacate(&self, handle: Handle) {
        for (cq, side) in self.cqs() {
            drop(cq.with_qps(|qps| qps.vacate(handle.place(side))));
        }
    }
}

/// Maps two rings at once: mapping is most of what a QP costs, and short rings share a page.
fn map_rings(first: usize, second: usize) -> std::io::Result<[Words; 2]> {
    let between = first.next_multiple_of(records::APART / 8);
    let both = Words::private(between + second)?;
    Ok([both.part(0, first), both.part(between, second)])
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
        let [memory, ring] =
            map_rings(geometry.words(), receive_words).in_order_to("map a QP").map_err(refused)?;
        let source = match &config.srq {
            Some(srq) => ReceiveSource::Shared(srq.id()),
            None => {
                ReceiveSource::Own(ReceiveRing { ring, geometry: own, registers: Arc::default() })
            }
        };
        let ((send_records, sends), (receive_records, receives)) =
            records::queues(geometry.indices(), max_recv_wr)
                .in_order_to("map a QP")
                .map_err(refused)?;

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

        device.name_sends(number, Arc::new(send_records.ids()));

        let shared = Shared::new(handle);
        let send = SendQueue::new(send::Parts {
            qp: number,
            memory,
            geometry,
            transport: config.transport,
            limits,
            signal_all: config.signal_all,
            records: send_records,
            shared: shared.clone(),
            cq: config.send_cq.clone(),
        });
        let receive = match source {
            ReceiveSource::Own(ring) => {
                let (shared, cq) = (shared.clone(), config.recv_cq.clone());
                Some(ReceiveQueue::new(number, ring, max_recv_sge, receive_records, shared, cq))
            }
            ReceiveSource::Shared(_) => None,
        };
        let _loan = Loan::new(number, &config.send_cq, &config.recv_cq);
        let qp = QpControl { number, config, shared, _loan, destroyed: false };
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
    fn attach(&self, side: Side, add_queue: impl FnOnce(&mut Attached<T>)) {
        let QpConfig { send_cq, recv_cq, .. } = &self.config;
        let cqs = [send_cq, recv_cq];
        let cq = cqs[side as usize];
        cq.with_qps(|qps| {
            let attached = qps.at(self.shared.handle.place(side));
            (attached.handle, attached.qp) = (self.shared.handle, self.number);
            attached.shared = self.shared.clone();
            attached.other_cq = cqs.map(|other| (!Arc::ptr_eq(cq, other)).then(|| other.clone()));
            add_queue(attached);
        });
    }

    /// The QP's number.
    #[inline]
    pub fn number(&self) -> QpNum {
        self.number
    }

    /// What it was made of, with the capabilities as granted.
    pub fn config(&self) -> &QpConfig<T> {
        &self.config
    }

    /// Its attributes, as the device has them now.
    pub fn query(&self) -> Result<QpAttributes> {
        self.config.send_cq.device().query_qp(self.number)
    }

    /// As [`Qp::modify`], given the same QP's posting ends.
    pub fn modify(
        &self,
        send: &mut SendQueue<T>,
        receive: Option<&mut ReceiveQueue<T>>,
        change: &QpAttributes,
    ) -> Result<T> {
        let from = if change.state == Some(QpState::Rts) { self.query()?.state } else { None };
        // One who says that it is in SQE may be right by the time that the device hears of it.
        let resuming = from.is_some() && [from, change.current_state].contains(&Some(QpState::Sqe));
        if resuming && send.outstanding() != 0 {
            let error = Error::Invalid(format!(
                "QP {} cannot leave SQE until its {} flushed sends have been polled",
                self.number,
                send.outstanding()
            ));
            let call = Attempt::of("modify_qp").on(self.number);
            return Err(call.refused(error, &**self.config.send_cq.device()));
        }
        if resuming {
            // A chain that was forgotten has been flushed, and the device must pass over it too.
            send.ring_doorbell();
        }
        // A send may fail meanwhile, and the device must not leave SQE without us.
        let current_state = change
            .current_state
            .or(from.filter(|&from| (QpState::Rtr..QpState::Error).contains(&from)));
        self.config
            .send_cq
            .device()
            .modify_qp(self.number, &QpAttributes { current_state, ..*change })?;
        send.follow(change);
        if let (Some(receive), Some(state)) = (receive, change.state) {
            receive.follow(state);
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
        // It fails in a fork child, where another thread may have left the CQs locked.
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
