//! Posts and polls wrapped in [`as_system_call`], for packets, diagnostics and ThreadSanitizer.
//!
//! The unwrapped functions run on the caller's stack and are invisible to ThreadSanitizer. Packets
//! and diagnostics need a larger stack. The choice is made when a table of operations is filled in,
//! so it costs the unwrapped functions nothing.

use super::abi::objects as raw;
use super::abi::work::{RecvWr, SendWr, Wc};
use super::data_path::{self, CqObject, QpObject, SrqObject};
use super::extended_cq::{self, ExtendedCq};
use super::extended_qp::{self, ExtendedQp, Started};
use crate::device::settings::needs_large_stack;
use crate::runtime::system_call::as_system_call;
use bnxt_re_os::{self as memory, tsan};
use std::ffi::c_int;

fn are_needed() -> bool {
    tsan::is_attached() || needs_large_stack()
}

/// Installs the wrappers in a context's table, if they are needed.
pub fn context(mut table: raw::Operations) -> raw::Operations {
    if are_needed() {
        (table.post_send, table.post_recv) = (post_send as _, post_recv as _);
        (table.post_srq_recv, table.poll_cq) = (post_srq_recv as _, poll_cq as _);
    }
    table
}

/// Likewise for a QP's.
pub fn qp(mut table: raw::ExtendedQp) -> raw::ExtendedQp {
    if are_needed() {
        (table.wr_start, table.wr_abort) = (wr_start as _, wr_abort as _);
        table.wr_complete = wr_complete as _;
    }
    table
}

/// Likewise for a CQ's.
pub fn cq(mut table: raw::ExtendedCq) -> raw::ExtendedCq {
    if are_needed() {
        (table.start_poll, table.next_poll) = (start_poll as _, next_poll as _);
        table.end_poll = end_poll as _;
    }
    table
}

/// Wraps a poll. Unlike a post, it submits no work, so ThreadSanitizer sees no release.
fn poll(call: impl FnOnce() -> c_int, has_found: fn(c_int) -> bool) -> c_int {
    let outcome = memory::as_system_call(call);
    if has_found(outcome) {
        tsan::note_completion();
    }
    outcome
}

/// Defines a post function that runs one of `data_path`'s as a system call.
macro_rules! wrapped_post {
    ($name:ident($queue:ty, $wr:ty) = $inner:ident) => {
        unsafe extern "C" fn $name(queue: &$queue, wr: *const $wr, bad: *mut *const $wr) -> c_int {
            // SAFETY: these are the program's own arguments.
            as_system_call(|| unsafe { data_path::$inner(queue, wr, bad) })
        }
    };
}

wrapped_post!(post_send(QpObject, SendWr) = post_send_list);
wrapped_post!(post_recv(QpObject, RecvWr) = post_recv_list);
wrapped_post!(post_srq_recv(SrqObject, RecvWr) = post_srq_recv);

unsafe extern "C" fn poll_cq(cq: &CqObject, max: c_int, into: *mut Wc) -> c_int {
    // SAFETY: these are the program's own arguments.
    poll(|| unsafe { data_path::poll_several(cq, max, into) }, |count| count > 0)
}

// The calls below take and release a lock, under which the program uses the object's fields.

extern "C" fn wr_start(qp: &ExtendedQp) {
    tsan::ignored(|| extended_qp::start(qp));
    tsan::acquire(qp);
}

extern "C" fn wr_complete(qp: Started) -> c_int {
    tsan::release(qp.0);
    as_system_call(|| extended_qp::complete(qp))
}

extern "C" fn wr_abort(qp: Started) {
    tsan::release(qp.0);
    tsan::ignored(|| extended_qp::abort(qp));
}

unsafe extern "C" fn start_poll(cq: &ExtendedCq, comp_mask: Option<&u32>) -> c_int {
    // SAFETY: these are the program's own arguments.
    let error = poll(|| unsafe { extended_cq::start_poll(cq, comp_mask) }, |error| error == 0);
    if error == 0 {
        tsan::acquire(cq);
    }
    error
}

unsafe extern "C" fn next_poll(cq: &ExtendedCq) -> c_int {
    // SAFETY: this is the program's own argument.
    poll(|| unsafe { extended_cq::next_poll(cq) }, |error| error == 0)
}

unsafe extern "C" fn end_poll(cq: &ExtendedCq) {
    tsan::release(cq);
    // SAFETY: this is the program's own argument.
    tsan::ignored(|| unsafe { extended_cq::end_poll(cq) });
}
