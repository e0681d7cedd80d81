//! Queue pairs.

use super::abi::attributes::{ExtendedQpInit, QpAttr, QpCap, QpInit};
use super::abi::objects as raw;
use super::cq::CompletionQueue;
use super::data_path::{QpObject, WorkQueues};
use super::events::UnackedEvents;
use super::extended_qp::{self, Batch, ExtendedQp};
use super::ownership::{check_handle, to_program};
use super::pd::Domain;
use super::reply::{OTHER_CONTEXT, Result, invalid, require, unsupported};
use super::split_lock::SplitLock;
use super::srq::SharedReceiveQueue;
use super::wrapped_ops;
use crate::device::codes::{self, RawAttributes};
use bnxt_re::{Capabilities, QpState};
use bnxt_re_driver::{Qp, QpConfig, QpControl};
use bnxt_re_emulator::Object;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[repr(C)]
pub struct QueuePair {
    pub base: ExtendedQp,
    pub control: QpControl<()>,
    pub unacked: Arc<UnackedEvents>,
}

/// # Safety
/// The CQs and the SRQ in `init` must be null or live.
unsafe fn configure(pd: &Domain, init: &QpInit) -> Result<QpConfig<()>> {
    let transport = codes::transport(init.qp_type)?;
    let is_here = |context| context == pd.context().raw();
    let cq = |cq: *const raw::Cq| -> Result<_> {
        // SAFETY: the caller's promise.
        let cq = unsafe { cq.cast::<CompletionQueue>().as_ref() };
        let cq = cq.ok_or(invalid("send_cq or recv_cq is null"))?;
        require(is_here(cq.base.object.context().raw()), OTHER_CONTEXT)?;
        cq.by_handle().cloned()
    };
    // SAFETY: the caller's promise.
    let srq = unsafe { init.srq.cast::<SharedReceiveQueue>().as_ref() };
    require(srq.is_none_or(|srq| is_here(srq.object.context().raw())), OTHER_CONTEXT)?;
    let max_inline = init.cap.max_inline_data;
    Ok(QpConfig {
        pd: pd.id(),
        transport,
        capabilities: copy_fields!(init.cap => Capabilities { max_inline }
            max_send_wr max_recv_wr max_send_sge max_recv_sge),
        signal_all: init.sq_sig_all != 0,
        send_cq: cq(init.send_cq)?,
        recv_cq: cq(init.recv_cq)?,
        srq: srq.map(|srq| srq.by_handle().cloned()).transpose()?,
    })
}

fn granted(qp: &QpControl<()>) -> QpCap {
    let Capabilities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline } =
        qp.config().capabilities;
    QpCap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data: max_inline }
}

/// `operations` is the `send_ops_flags` of a QP that is to support the `ibv_wr_*` calls.
///
/// # Safety
/// The CQs and the SRQ in `init` must be null or live.
pub unsafe fn create(
    pd: &Domain,
    init: &mut QpInit,
    operations: Option<u64>,
) -> Result<*mut QueuePair> {
    // SAFETY: the caller's promise.
    let config = unsafe { configure(pd, init) }?;
    require(
        operations.unwrap_or(0) & !extended_qp::operations(config.transport) == 0,
        unsupported("some of these send_ops_flags on this type of QP"),
    )?;
    let Qp { control, send, receive } = Qp::create(config)?;
    init.cap = granted(&control);
    let number = control.number();
    let unacked = UnackedEvents::of(Object::Qp(number), &pd.context().nic);
    let base = raw::Qp {
        context: pd.context().raw(),
        qp_context: init.qp_context,
        pd: pd.raw(),
        send_cq: init.send_cq,
        recv_cq: init.recv_cq,
        srq: init.srq,
        handle: number.0,
        qp_num: number.0,
        state: QpState::Reset as u32,
        qp_type: codes::qp_type(control.config().transport),
        ..Default::default()
    };
    let raw = wrapped_ops::qp(extended_qp::extend(base));
    let object = QpObject::new(raw, WorkQueues::new(send, receive));
    let base = ExtendedQp { object, batch: operations.map(|_| SplitLock::new(Batch::default())) };
    let made = to_program(QueuePair { base, control, unacked: unacked.clone() });
    pd.context().sources.add(number, made, unacked);
    Ok(made)
}

/// # Safety
/// The objects in `init` must be null or live.
pub unsafe fn create_extended(init: &mut ExtendedQpInit) -> Result<*mut QueuePair> {
    const PD: u32 = 1;
    const CREATE_FLAGS: u32 = 1 << 2;
    const SEND_OPS: u32 = 1 << 6;
    /// Those of `enum ibv_qp_create_flags`.
    const KNOWN_CREATE_FLAGS: u32 = 1 << 1 | 0xf << 8;
    let mask = init.comp_mask;
    require(mask < SEND_OPS << 1, invalid("comp_mask has unknown bits"))?;
    let others = mask & !(PD | CREATE_FLAGS | SEND_OPS);
    require(others == 0, unsupported("some of the fields in comp_mask"))?;
    let flags = if mask & CREATE_FLAGS != 0 { init.create_flags } else { 0 };
    require(flags & !KNOWN_CREATE_FLAGS == 0, invalid("create_flags has unknown bits"))?;
    require(flags == 0, unsupported("create_flags"))?;
    require(mask & PD != 0, invalid("comp_mask lacks IBV_QP_INIT_ATTR_PD"))?;
    // An older program's struct ends before this field.
    let operations = if mask & SEND_OPS != 0 { Some(init.send_ops_flags) } else { None };
    // SAFETY: the caller's promise. The extended struct starts with the plain one.
    unsafe {
        let pd = Domain::own(init.pd.cast::<Domain>().cast_mut())?;
        create(pd, &mut *std::ptr::from_mut(init).cast(), operations)
    }
}

impl QueuePair {
    fn raw(&self) -> *mut raw::Qp {
        self.base.object.raw.get().cast()
    }

    /// The driver's work queues, after the check of `handle` that the kernel would make.
    fn by_handle(&self) -> Result<&WorkQueues> {
        let queues = self.base.object.queues()?;
        // SAFETY: the QP is live, and only the program changes this field.
        check_handle("QP", unsafe { (*self.raw()).handle }, self.control.number().0)?;
        Ok(queues)
    }

    /// Updates `ibv_qp.state`. The store is atomic, since many threads may query a QP at once.
    fn set_state_field(&self, state: u32) {
        // SAFETY: the field lives as long as the QP, and this library accesses it only here.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.raw()).state) }.store(state, Relaxed);
    }

    pub fn modify(&self, attr: &QpAttr, mask: u32) -> Result<()> {
        let queues = self.by_handle()?;
        let change = copy_qp_fields!(attr => RawAttributes { mask, path: attr.ah_attr.into() });
        let describe = || Ok((self.control.config().transport, self.control.query()?));
        let change = change.decode_change(&self.base.object.context().nic, describe)?;
        let mut send = queues.send.lock();
        let mut receive = queues.receive.as_ref().map(|queue| queue.lock());
        self.control.modify(&mut send, receive.as_deref_mut(), &change)?;
        if let Some(state) = change.state {
            self.set_state_field(state as u32);
        }
        Ok(())
    }

    pub fn query(&self, attr: &mut QpAttr, mask: u32, init: Option<&mut QpInit>) -> Result<()> {
        self.by_handle()?;
        let (now, cap) = (RawAttributes::encode(&self.control.query()?), granted(&self.control));
        *attr = copy_qp_fields!(now => QpAttr { ah_attr: now.path.into(), cap });
        if mask & bnxt_re::AttributeMask::STATE.bits() != 0 {
            self.set_state_field(now.qp_state);
        }
        if let Some(init) = init {
            // SAFETY: the QP is live, and this library never changes these fields.
            *init = unsafe {
                let sq_sig_all = self.control.config().signal_all.into();
                copy_fields!(*self.raw() => QpInit { cap, sq_sig_all } qp_context send_cq recv_cq srq qp_type)
            };
        }
        Ok(())
    }

    pub fn extended(&self) -> *const Self {
        if self.base.batch.is_some() { self } else { std::ptr::null() }
    }

    pub fn release(&self) -> Result<()> {
        self.by_handle()?;
        self.base.object.context().sources.retire(self.control.number());
        Ok(())
    }
}
