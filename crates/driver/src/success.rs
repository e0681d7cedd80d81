//! Turns successful CQEs into completions.
//!
//! A requester CQE retires every WQE up to its index, over as many polls as that takes. The fast
//! routines change nothing unless they return a completion.

use super::cq_ring::{CqRing, Head};
use super::handle::{QpHandle, QpTable};
use super::{Polled, Token};
use bnxt_re_backend::Side;
use bnxt_re_hw::{Cqe, CqeType, RcCqe, RequesterCqe};

/// Handles a requester CQE if the QP's oldest send is signalled.
#[inline(always)]
pub fn send_fast<T: Token>(qps: &mut QpTable<T>, cqe: Cqe, head: Head) -> Option<Polled<T>> {
    let RequesterCqe { handle, index, .. } = RequesterCqe::from_words(cqe.body);
    qps.find(QpHandle(handle.get()), Side::Send)?
        .retire_signalled(|reached| reached != index.get() || head.try_consume())
}

/// Handles any requester CQE, and consumes it once its index is reached.
pub fn send_slow<T: Token>(qps: &mut QpTable<T>, cqe: Cqe, ring: &mut CqRing) -> Option<Polled<T>> {
    let RequesterCqe { handle, index, .. } = RequesterCqe::from_words(cqe.body);
    let (mut polled, mut used_up) = (None, true);
    if let Some(entry) = qps.find(QpHandle(handle.get()), Side::Send)
        && !entry.retire_unsignalled(index.get().into())
    {
        polled = entry.retire_signalled(|reached| {
            used_up = reached == index.get();
            true
        });
    }
    if used_up {
        ring.consume(cqe);
    }
    polled
}

/// Handles a receive on an RC QP's own queue.
#[inline(always)]
pub fn receive_fast<T: Token>(qps: &mut QpTable<T>, cqe: Cqe, head: Head) -> Option<Polled<T>> {
    let entry = qps.find(QpHandle(RcCqe::from_words(cqe.body).handle.get()), Side::Receive)?;
    let oldest = entry.receives.oldest()?;
    if !head.try_consume() {
        return None;
    }
    Some(oldest.take().complete(entry.qp, cqe, false))
}

/// Handles any receive, including those on UD QPs and SRQs.
#[inline(always)]
pub fn receive_slow<T: Token>(
    qps: &mut QpTable<T>,
    cqe: Cqe,
    ring: &mut CqRing,
) -> Option<Polled<T>> {
    ring.consume(cqe);
    let entry = qps.find(QpHandle(cqe.handle()), Side::Receive)?;
    let datagram = cqe.control.kind() == CqeType::UD_RECEIVE;
    Some(entry.pop_receive(cqe.control.tag())?.complete(entry.qp, cqe, datagram))
}
