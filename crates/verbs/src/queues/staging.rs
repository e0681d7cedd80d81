//! Send requests that wait to be posted as one list.

use crate::abi::work::{Atomic, Rdma, SEND_INLINE, SendWr, Sge, Ud};
use crate::objects::AhHandle;
use bnxt_re_driver::{Opcode, Payload, SendRequest, hw};
use std::sync::Arc;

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

/// Work requests, and all that they point to.
#[derive(Default)]
pub struct Staging {
    pub requests: Vec<SendWr>,
    entries: Vec<Sge>,
    /// Copies of the inline data, whose borrow ends before a chain does.
    bytes: Vec<u8>,
    address_handles: Vec<Arc<AhHandle>>,
}

impl Staging {
    /// Adds a request, whose `wr_id` is still to be set.
    #[inline]
    pub fn push<T>(
        &mut self,
        request: &SendRequest,
        data: &impl Payload<T>,
        ah: Option<Arc<AhHandle>>,
    ) -> &mut SendWr {
        let (first_entry, first_byte) = (self.entries.len(), self.bytes.len());
        if data.is_inline() {
            data.bytes().for_each(|piece| self.bytes.extend_from_slice(piece));
            let copy = Some(&self.bytes[first_byte..]).filter(|copy| !copy.is_empty());
            self.entries.extend(copy.map(inline_sge));
        } else {
            self.entries.extend(entries(data));
        }
        let num_sge = (self.entries.len() - first_entry) as u32;
        self.requests.push(SendWr { num_sge, ..SendWr::default() });
        let wr = self.requests.last_mut().expect("one has just been added");
        encode(wr, request, data.is_inline(), ah.as_deref());
        self.address_handles.extend(ah);
        wr
    }

    /// Sets every pointer, now that the vectors have stopped growing, and gives the first request.
    pub fn link(&mut self) -> *mut SendWr {
        let (first, count) = (self.requests.as_mut_ptr(), self.requests.len());
        let (mut entries, mut bytes) = (&mut self.entries[..], &self.bytes[..]);
        for index in 0..count {
            // SAFETY: the index is in the vector. Each pointer comes from `first`, so all stay valid.
            let wr = unsafe { &mut *first.add(index) };
            let own = entries.split_off_mut(..wr.num_sge as usize).expect("each has its entries");
            if let ([entry], true) = (&mut *own, wr.send_flags & SEND_INLINE != 0) {
                *entry =
                    inline_sge(bytes.split_off(..entry.length as usize).expect("and its bytes"));
            }
            wr.sg_list = own.as_ptr();
            wr.next =
                if index + 1 < count { first.wrapping_add(index + 1) } else { std::ptr::null() };
        }
        first
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.entries.clear();
        self.bytes.clear();
        self.address_handles.clear();
    }
}
