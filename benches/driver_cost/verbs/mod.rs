//! The preload's `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq` on a device that does nothing.
//! Each is called as the header's inline function calls it, through the context's table.
#![allow(unsafe_code)]

#[path = "../../../preload/src/verbs/data_path/mod.rs"]
#[allow(dead_code, unused_imports)] // The rest is for the preload.
mod data_path;

use crate::alone::repeat;
use crate::completer::Completer;
use crate::{BATCH, CHAIN, Post, Subject};
use abi::objects::{self as raw, Context, Operations};
use abi::work::{RecvWr, SEND_INLINE, SendWr, Sge, Wc};
use bnxt_re::{Profile, Result};
use bnxt_re_driver::{Opcode, Qp, QpControl, SendFlags};
use bnxt_re_verbs::abi;
use data_path::{CqObject, QpObject, WorkQueues};
use std::ffi::c_int;
use std::mem::transmute;
use std::ptr::null;

type PostCall<W> = unsafe extern "C" fn(&QpObject, *const W, *mut *const W) -> c_int;
type PollCall = unsafe extern "C" fn(&CqObject, c_int, *mut Wc) -> c_int;

static PAYLOAD: u64 = 7;

pub struct Verbs {
    completer: Completer,
    _control: QpControl<()>,
    qp: QpObject,
    cq: CqObject,
    sge: Sge,
}

impl Verbs {
    pub fn new(profile: Profile) -> Result<Self> {
        let (completer, cq, Qp { control, send, receive }) = Completer::with_queues(profile)?;
        let ops = Operations {
            post_send: data_path::post_send as _,
            post_recv: data_path::post_recv as _,
            poll_cq: data_path::poll_cq as _,
            ..Default::default()
        };
        let context = Box::into_raw(Box::new(Context { ops, ..Default::default() }));
        let (mut raw_qp, mut raw_cq) = (raw::ExtendedQp::default(), raw::ExtendedCq::default());
        (raw_qp.qp_base.context, raw_cq.base.context) = (context, context);
        Ok(Self {
            completer,
            _control: control,
            qp: QpObject::new(raw_qp, WorkQueues::new(send, receive)),
            cq: CqObject::new(raw_cq, cq),
            sge: Sge { addr: &raw const PAYLOAD as u64, length: 8, lkey: 1 },
        })
    }

    fn post(&self, calls: usize, per_call: usize, Opcode(opcode): Opcode, send_flags: u32) {
        let wr =
            SendWr { sg_list: &self.sge, num_sge: 1, opcode, send_flags, ..Default::default() };
        let mut chain = [wr; CHAIN];
        let first = chain.as_mut_ptr();
        for at in 1..per_call.min(CHAIN) {
            // SAFETY: both are in the array. A later borrow of that would end the earlier links.
            unsafe { (*first.add(at - 1)).next = first.add(at) };
        }
        // SAFETY: the table holds this function, and the requests outlive the calls.
        repeat(calls, (&self.qp, first.cast_const(), null()), |(qp, first, bad)| unsafe {
            let call = (*(*qp.raw.get()).qp_base.context).ops.post_send;
            assert!(transmute::<abi::Function, PostCall<SendWr>>(call)(qp, *first, bad) == 0);
        });
    }

    fn poll_for(&self, calls: usize, max: usize, expected: usize) {
        let arguments = (&self.cq, max as c_int, [Wc::default(); CHAIN]);
        // SAFETY: the table holds this function, and there is room for the completions.
        repeat(calls, arguments, |(cq, max, works)| unsafe {
            let call = (*(*cq.raw.get()).base.context).ops.poll_cq;
            let count = transmute::<abi::Function, PollCall>(call)(cq, *max, works.as_mut_ptr());
            assert!(count == expected as c_int);
        });
    }
}

impl Subject for Verbs {
    fn post_sends(&mut self, post: Post) {
        let signalled = u32::from(SendFlags::SIGNALLED.bits());
        match post {
            Post::InlineSend => self.post(BATCH, 1, Opcode::SEND, SEND_INLINE | signalled),
            Post::UnsignalledSend => {
                self.post(BATCH - 1, 1, Opcode::SEND, SEND_INLINE);
                self.post(1, 1, Opcode::SEND, SEND_INLINE | signalled);
            }
            Post::Write => self.post(BATCH, 1, Opcode::RDMA_WRITE, signalled),
            Post::FetchAdd => self.post(BATCH, 1, Opcode::ATOMIC_FETCH_AND_ADD, signalled),
            Post::WriteChain => self.post(BATCH / CHAIN, CHAIN, Opcode::RDMA_WRITE, signalled),
        }
    }

    fn post_receives(&mut self) {
        let wr = RecvWr { sg_list: &self.sge, num_sge: 1, ..Default::default() };
        // SAFETY: the table holds this function, and the request outlives the calls.
        repeat(BATCH, (&self.qp, &wr, null()), |(qp, wr, bad)| unsafe {
            let call = (*(*qp.raw.get()).qp_base.context).ops.post_recv;
            assert!(transmute::<abi::Function, PostCall<RecvWr>>(call)(qp, *wr, bad) == 0);
        });
    }

    fn poll(&mut self, count: usize, per_call: usize) {
        self.poll_for(count / per_call, per_call, per_call);
    }

    fn poll_empty(&mut self) {
        self.poll_for(BATCH, 1, 0);
    }

    fn complete_sends(&mut self, post: Post) {
        self.completer.complete_sends(post);
    }

    fn complete_receives(&mut self) {
        self.completer.complete_receives();
    }
}
