//! What each kind of successful CQE does.
//!
//! One for a send retires every WQE up to its index, over as many polls as that takes. The quick
//! routines change nothing unless they give a completion.

use super::cq_ring::CqRing;
use super::handle::{Handle, Table};
use super::raw::Place;
use super::{Polled, Token};
use bnxt_re_backend::Side;
use bnxt_re_hw::{Cqe, CqeType, RcCqe, RequesterCqe};

/// For an oldest send that is signalled.
#[inline(always)]
pub fn quick_send<T: Token>(qps: &mut Table<T>, cqe: Cqe, place: Place) -> Option<Polled<T>> {
    let RequesterCqe { handle, index, .. } = RequesterCqe::from_words(cqe.body);
    qps.find(Handle(handle.get()), Side::Send)?.retire_signalled(
        #[inline(always)]
        |reached| reached != index.get() || place.step(),
    )
}

pub fn any_send<T: Token>(qps: &mut Table<T>, cqe: Cqe, ring: &mut CqRing) -> Option<Polled<T>> {
    let RequesterCqe { handle, index, .. } = RequesterCqe::from_words(cqe.body);
    let (mut polled, mut used_up) = (None, true);
    if let Some(attached) = qps.find(Handle(handle.get()), Side::Send)
        && !attached.retire_unsignalled(index.get().into())
    {
        polled = attached.retire_signalled(|reached| {
            used_up = reached == index.get();
            true
        });
    }
    if used_up {
        ring.consume();
    }
    polled
}

/// For a receive on an RC QP's own queue.
#[inline(always)]
pub fn quick_receive<T: Token>(qps: &mut Table<T>, cqe: Cqe, place: Place) -> Option<Polled<T>> {
    let attached = qps.find(Handle(RcCqe::from_words(cqe.body).handle.get()), Side::Receive)?;
    let oldest = attached.receives.oldest()?;
    if !place.step() {
        return None;
    }
    Some(oldest.take().complete(attached.qp, cqe, false))
}

#[inline(always)]
pub fn any_receive<T: Token>(qps: &mut Table<T>, cqe: Cqe, ring: &mut CqRing) -> Option<Polled<T>> {
    ring.consume();
    let attached = qps.find(Handle(cqe.handle()), Side::Receive)?;
    let datagram = cqe.control.kind() == CqeType::UD_RECEIVE;
    Some(attached.pop_receive(cqe.control.tag())?.complete(attached.qp, cqe, datagram))
}
