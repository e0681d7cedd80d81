//! Send requests that wait to be posted as one list.

use super::work_request::{encode, entries, inline_sge};
use crate::abi::work::{SEND_INLINE, SendWr, Sge};
use crate::objects::AhHandle;
use bnxt_re_driver::{Payload, SendRequest};
use std::sync::Arc;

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
