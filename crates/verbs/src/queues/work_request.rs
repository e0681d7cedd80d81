//! Converts a request and its data to libibverbs' structs.

use crate::abi::work::{Atomic, Rdma, SEND_INLINE, SendWr, Sge, Ud};
use crate::objects::AhHandle;
use bnxt_re_backend::{AhId, Transport};
use bnxt_re_driver::{Opcode, Payload, SendRequest, hw};
use std::sync::Arc;

/// The requests that a send queue's fast path takes, by what the QP needs in order to post them.
#[derive(Clone, Copy)]
pub enum Class {
    Connected,
    Atomic,
    Datagram,
}

impl Class {
    #[inline(always)]
    pub fn transport(self) -> Transport {
        if matches!(self, Self::Datagram) { Transport::Ud } else { Transport::Rc }
    }
}

#[inline(always)]
pub fn is_atomic(opcode: Opcode) -> bool {
    matches!(opcode, Opcode::ATOMIC_CMP_AND_SWP | Opcode::ATOMIC_FETCH_AND_ADD)
}

/// A request's class and address handle, unless it needs a look-up in the domain's tables.
#[inline(always)]
pub fn classify<'a>(
    request: &SendRequest,
    last_ah: &'a Option<(AhId, Arc<AhHandle>)>,
) -> Option<(Class, Option<&'a AhHandle>)> {
    match (request.datagram, last_ah) {
        (None, _) if is_atomic(request.opcode) => Some((Class::Atomic, None)),
        (None, _) if request.opcode != Opcode::BIND_MW => Some((Class::Connected, None)),
        (Some(to), Some((id, ah))) if to.ah == *id && ah.is_held() => {
            Some((Class::Datagram, Some(ah)))
        }
        _ => None,
    }
}

/// The one scatter entry of `length` bytes of data, or `Some(None)` if there is no data. Several pieces,
/// or an empty one, give `None`.
#[inline(always)]
pub fn only_entry<T>(data: &impl Payload<T>, length: u32) -> Option<Option<Sge>> {
    let first = match data.is_inline() {
        true => data.bytes().next().map(inline_sge),
        false => data.entries().next().map(sge),
    };
    first.is_none_or(|first| first.length == length && length != 0).then_some(first)
}

#[inline(always)]
pub fn sge(entry: hw::Sge) -> Sge {
    Sge { addr: entry.address.get(), length: entry.length.get(), lkey: entry.lkey.get() }
}

/// A payload's scatter entries. Empty ones are left out, since some devices read 0 as 2 GiB.
pub fn entries<T>(data: &impl Payload<T>) -> impl Iterator<Item = Sge> {
    data.entries().map(sge).filter(|entry| entry.length != 0)
}

#[inline(always)]
pub fn inline_sge(bytes: &[u8]) -> Sge {
    Sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 }
}

/// Sets the fields of a work request that its opcode reads, apart from the data and a bind's.
#[inline(always)]
pub fn encode(wr: &mut SendWr, request: &SendRequest, is_inline: bool, ah: Option<&AhHandle>) {
    let &SendRequest { opcode, address: remote_addr, compare_add, swap, .. } = request;
    let flags = u32::from(request.flags.bits()) | if is_inline { SEND_INLINE } else { 0 };
    (wr.opcode, wr.send_flags) = (opcode.0, flags);
    match opcode {
        Opcode::SEND_WITH_IMM | Opcode::RDMA_WRITE_WITH_IMM => {
            wr.imm_data = request.immediate.to_be()
        }
        Opcode::SEND_WITH_INV | Opcode::LOCAL_INV => wr.imm_data = request.immediate,
        _ => {}
    }
    let rkey = request.rkey.0;
    match (opcode, request.datagram.zip(ah)) {
        (_, Some((to, ah))) => {
            wr.wr.ud = Ud { ah: ah.raw.as_ptr(), remote_qpn: to.qp.0, remote_qkey: to.qkey };
        }
        (Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_WITH_IMM | Opcode::RDMA_READ, _) => {
            wr.wr.rdma = Rdma { remote_addr, rkey };
        }
        (Opcode::ATOMIC_CMP_AND_SWP | Opcode::ATOMIC_FETCH_AND_ADD, _) => {
            wr.wr.atomic = Atomic { remote_addr, compare_add, swap, rkey };
        }
        _ => {}
    }
}
