//! `ibv_post_send`, `ibv_post_recv` and `ibv_post_srq_recv`.
//!
//! A single request with one SGE, posted by the bias owner of the queue's lock, takes a fast path.
//! The fast path either does what the slow path would, or declines with nothing changed.

use super::super::abi::work::{RecvWr, SEND_INLINE, SendWr};
use super::request::{Entries, decode, slice};
use super::{QpObject, SrqObject};
use bnxt_re::Error;
use bnxt_re_backend::Attempt;
use bnxt_re_driver::{Opcode, SendQueue};
use bnxt_re_emulator::explain_inherited;
use bnxt_re_os::as_system_call;
use nix::errno::Errno;
use std::ffi::c_int;

const QPT_UD: u32 = 4;

/// Stores the first request that was not posted in `bad`, and returns the `errno`.
///
/// # Safety
/// `bad` must be null or writable.
#[cold]
unsafe fn refuse<W>(error: Error, wr: *const W, bad: *mut *const W) -> c_int {
    if matches!(error, Error::Inherited) {
        as_system_call(|| explain_inherited(Attempt::of("A post")));
    }
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(wr) };
    }
    Errno::set_raw(error.errno());
    error.errno()
}

/// # Safety
/// As for `ibv_post_send`.
pub unsafe extern "C" fn post_send(
    qp: &QpObject,
    first: *const SendWr,
    bad: *mut *const SendWr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(wr) = first.as_ref()
            && wr.next.is_null()
            && wr.num_sge == 1
            && let Some(mut queue) = qp.queues.send.lock_as_bias_owner()
        {
            // A constant opcode lets the compiler drop the others' work.
            let posted = match Opcode(wr.opcode) {
                Opcode::SEND => post_one(&mut queue, wr, Opcode::SEND),
                Opcode::RDMA_WRITE => post_one(&mut queue, wr, Opcode::RDMA_WRITE),
                Opcode::BIND_MW => false,
                other => post_one(&mut queue, wr, other),
            };
            if posted {
                return 0;
            }
        }
        post_send_list(qp, first, bad)
    }
}

/// # Safety
/// `wr` must be a valid request with one scatter entry.
// Each call must be inlined for its constant opcode to remove the code of the other opcodes.
#[inline(always)]
unsafe fn post_one(queue: &mut SendQueue<()>, wr: &SendWr, opcode: Opcode) -> bool {
    // SAFETY: the caller's promise. A UD queue declines, so it needs no address.
    unsafe {
        let (request, list) = (decode(wr, opcode, false), slice(wr.sg_list, 1));
        match wr.send_flags & SEND_INLINE {
            0 => queue.post_send_fast(&request, Entries::keyed(list)).is_ok(),
            _ => queue.post_send_fast(&request, Entries::new(list, true)).is_ok(),
        }
    }
}

/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
pub unsafe extern "C" fn post_send_list(
    qp: &QpObject,
    mut next: *const SendWr,
    bad: *mut *const SendWr,
) -> c_int {
    // SAFETY: the caller's promise. Nobody changes a QP's type.
    unsafe {
        let mut queue = match qp.queues() {
            Ok(queues) => queues.send.lock(),
            Err(error) => return refuse(error, next, bad),
        };
        let (mut chain, on_ud) = (queue.chain(), (*qp.raw.get()).qp_base.qp_type == QPT_UD);
        while let Some(wr) = next.as_ref() {
            let opcode = Opcode(wr.opcode);
            let is_local = matches!(opcode, Opcode::BIND_MW | Opcode::LOCAL_INV);
            let count = if is_local { 0 } else { wr.num_sge };
            let data = Entries::of_request(wr.sg_list, count, wr.send_flags & SEND_INLINE != 0);
            if let Err(refused) = chain.push(&decode(wr, opcode, on_ud), data) {
                return refuse(refused.error, next, bad);
            }
            next = wr.next;
        }
    }
    0
}

/// # Safety
/// As for `ibv_post_recv`.
pub unsafe extern "C" fn post_recv(
    qp: &QpObject,
    first: *const RecvWr,
    bad: *mut *const RecvWr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(wr) = first.as_ref()
            && wr.next.is_null()
            && wr.num_sge == 1
            && let Some(lock) = &qp.queues.receive
            && let Some(mut queue) = lock.lock_as_bias_owner()
            && let Ok(needs_doorbell) =
                queue.post_recv_fast(wr.wr_id, Entries::keyed(slice(wr.sg_list, 1)))
        {
            drop(queue);
            return if needs_doorbell { ring_receive_doorbell(qp) } else { 0 };
        }
        post_recv_list(qp, first, bad)
    }
}

#[cold]
#[inline(never)]
extern "C" fn ring_receive_doorbell(qp: &QpObject) -> c_int {
    if let Some(queue) = &qp.queues.receive {
        queue.lock().ring_doorbell();
    }
    // Hiding the constant keeps the caller's call a tail call, which needs no stack frame.
    std::hint::black_box(0)
}

/// # Safety
/// As for `ibv_post_recv`.
#[inline(never)]
pub unsafe extern "C" fn post_recv_list(
    qp: &QpObject,
    first: *const RecvWr,
    bad: *mut *const RecvWr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let receive = match qp.queues() {
            Ok(queues) => queues.receive.as_ref(),
            Err(error) => return refuse(error, first, bad),
        };
        let Some(mut queue) = receive.map(|queue| queue.lock()) else {
            let error = Error::Malformed("a QP on an SRQ has no receive queue; post to the SRQ");
            let error = qp.queues.send.lock().refuse_for_qp("post_recv", error);
            return refuse(error, first, bad);
        };
        let outcome = each_receive(first, bad, |id, data| Ok(queue.push(id, data)?));
        if outcome == 0 || bad.is_null() || *bad != first {
            queue.ring_doorbell();
        }
        outcome
    }
}

/// # Safety
/// As for `ibv_post_srq_recv`.
pub unsafe extern "C" fn post_srq_recv(
    srq: &SrqObject,
    first: *const RecvWr,
    bad: *mut *const RecvWr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        match srq.queues().map(|srq| srq.chain()) {
            Ok(mut chain) => each_receive(first, bad, |id, data| Ok(chain.push(id, data)?)),
            Err(error) => refuse(error, first, bad),
        }
    }
}

/// # Safety
/// As for `ibv_post_recv`.
#[inline]
unsafe fn each_receive(
    mut next: *const RecvWr,
    bad: *mut *const RecvWr,
    mut push: impl FnMut(u64, Entries<'_>) -> bnxt_re::Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let list = Entries::of_request(wr.sg_list, wr.num_sge, false);
            if let Err(error) = push(wr.wr_id, list) {
                return refuse(error, next, bad);
            }
            next = wr.next;
        }
    }
    0
}
