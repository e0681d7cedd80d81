//! `ibv_poll_cq`.

use super::super::abi::work::Wc;
use super::CqObject;
use bnxt_re::Error;
use bnxt_re_backend::Progress;
use bnxt_re_driver::{CompletionFlags, FastPoll, Polled};
use std::ffi::c_int;

#[inline]
pub fn completion(Polled { work, .. }: Polled<()>) -> Wc {
    let has_immediate = work.flags.contains(CompletionFlags::WITH_IMM);
    Wc {
        wr_id: work.id,
        status: work.status as u32,
        opcode: work.opcode as u32,
        vendor_err: work.vendor_error,
        byte_len: work.length,
        imm_data: if has_immediate { work.immediate.to_be() } else { work.immediate },
        qp_num: work.qp.0,
        src_qp: work.source_qp.0,
        wc_flags: work.flags.bits().into(),
        pkey_index: 0,
        slid: 0,
        // On RoCE this names the network header, and UCX relies on it.
        sl: work.network.0,
        dlid_path_bits: 0,
    }
}

#[cold]
fn failure(error: Error) -> c_int {
    -error.errno()
}

/// # Safety
/// `into` must have room for `max` completions.
pub unsafe extern "C" fn poll_cq(cq: &CqObject, max: c_int, into: *mut Wc) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if max != 1 {
            return poll_several(cq, max, into);
        }
        match cq.queues.poll_fast(&mut store(into)) {
            FastPoll::Found(()) => 1,
            FastPoll::Empty if cq.queues.progress() == Progress::Idle => 0,
            _ => poll_one(cq, into),
        }
    }
}

/// # Safety
/// `into` must be writable whenever the result is called.
#[inline]
unsafe fn store(into: *mut Wc) -> impl FnMut(Polled<()>) {
    // SAFETY: the caller's promise.
    move |polled| unsafe { into.write(completion(polled)) }
}

/// # Safety
/// `into` must be writable.
#[inline(never)]
unsafe extern "C" fn poll_one(cq: &CqObject, into: *mut Wc) -> c_int {
    // SAFETY: the caller's promise.
    let polled = cq.queues.poll_one_into(unsafe { store(into) });
    polled.map_or_else(failure, |found| found.is_some().into())
}

/// # Safety
/// As for [`poll_cq`].
#[inline(never)]
pub unsafe extern "C" fn poll_several(cq: &CqObject, max: c_int, mut into: *mut Wc) -> c_int {
    let cq = match cq.queues() {
        Ok(cq) => cq,
        Err(error) => return failure(error),
    };
    let polled = cq.poll_cq(
        max.max(0) as usize,
        // SAFETY: the driver gives at most `max` completions.
        |polled| unsafe {
            into.write(completion(polled));
            into = into.add(1);
        },
    );
    polled.map_or_else(failure, |count| count as c_int)
}
