//! Send requests that wait to be posted as one list.

use super::reusable::{Borrowed, Reusable};
use super::work_request::{entries, inline_sge};
use crate::abi::work::{SendWr, Sge};
use crate::objects::AhHandle;
use bnxt_re_driver::Payload;
use std::sync::Arc;

/// A list of work requests, with all that they point to. It keeps its links and its room when it is
/// cleared, so a chain allocates nothing.
#[derive(Default)]
pub struct Staging {
    list: Vec<Staged>,
    /// How many of the list are in use.
    len: usize,
    /// Handles that a staged request may use, and that the send queue no longer holds.
    pub address_handles: Vec<Arc<AhHandle>>,
}

struct Staged {
    request: Reusable<SendWr>,
    /// Its scatter entries, if there are several.
    entries: Vec<Sge>,
    /// A copy of its inline data, whose borrow ends before a chain does.
    bytes: Vec<u8>,
}

impl Staging {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a request that has this data. The caller sets its other fields.
    #[inline(always)]
    pub fn push<T>(&mut self, data: &impl Payload<T>) -> Borrowed<'_, SendWr> {
        if self.len >= self.list.len() {
            self.grow();
        }
        let Staged { request, entries: several, bytes } = &mut self.list[self.len];
        let mut request = request.borrow();
        self.len += 1;
        let only = if data.is_inline() {
            bytes.clear();
            data.bytes().for_each(|piece| bytes.extend_from_slice(piece));
            Some(inline_sge(bytes)).filter(|copy| copy.length != 0)
        } else if data.entries().nth(1).is_none() {
            entries(data).next()
        } else {
            several.clear();
            several.extend(entries(data));
            (request.wr().sg_list, request.wr().num_sge) = (several.as_ptr(), several.len() as u32);
            return request;
        };
        request.wr().sg_list = request.sge();
        request.wr().num_sge = only.map(|only| request.set_sge(only)).is_some().into();
        request
    }

    #[cold]
    fn grow(&mut self) {
        let mut request = Reusable::new(|_| SendWr::default());
        if let Some(last) = self.list.last_mut() {
            last.request.borrow().wr().next = request.borrow().arguments().0;
        }
        self.list.push(Staged { request, entries: Vec::new(), bytes: Vec::new() });
    }

    /// Calls `post` with the first request, while the list ends at the last that is in use.
    pub fn with_list<R>(&mut self, post: impl FnOnce(*mut SendWr) -> R) -> R {
        let last = self.len - 1;
        let rest = std::mem::take(&mut self.list[last].request.borrow().wr().next);
        let outcome = post(self.list[0].request.borrow().arguments().0);
        self.list[last].request.borrow().wr().next = rest;
        outcome
    }

    /// The `wr_id` of each request from `first` on, newest first.
    pub fn ids_from(&mut self, first: *mut SendWr) -> Vec<u64> {
        let requests = self.list[..self.len].iter_mut().map(|staged| staged.request.borrow());
        let requests = requests.map(|mut it| (it.arguments().0, it.wr().wr_id));
        let mut ids: Vec<_> = requests.skip_while(|it| it.0 != first).map(|it| it.1).collect();
        ids.reverse();
        ids
    }

    pub fn clear(&mut self) {
        self.len = 0;
        self.address_handles.clear();
    }
}
