//! The state of a CQ that its lock guards.

use super::retire::{QpEntry, Success};
use crate::abi::work::Wc;
use crate::abi::{Function, objects as raw};
use bnxt_re_backend::{OsContext, QpNum, Result};
use bnxt_re_driver::{Polled, Token};
use nix::errno::Errno;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

/// The most completions that one call takes from the provider.
const BATCH: usize = 16;

type PollCq = unsafe extern "C" fn(*mut raw::Cq, c_int, *mut Wc) -> c_int;

pub struct Reader<T> {
    raw: NonNull<raw::Cq>,
    poll_cq: PollCq,
    batch: [Wc; BATCH],
    /// Completions that have left the device's queue and come before all that are in it.
    backlog: VecDeque<Unread<T>>,
    pub qps: BTreeMap<QpNum, Arc<QpEntry<T>>>,
}

// SAFETY: any thread may poll a CQ.
unsafe impl<T: Send> Send for Reader<T> {}

enum Unread<T> {
    Reported(Wc),
    /// The failure of a request that never reached the device.
    NotPosted(Polled<T>),
}

impl<T: Token> Reader<T> {
    /// # Safety
    /// The CQ must outlive this value's use, and `poll_cq` must be its provider's. Each request that
    /// completes on it must have a record in a QP of [`Self::qps`].
    pub unsafe fn new(raw: NonNull<raw::Cq>, poll_cq: Function) -> Self {
        // SAFETY: as the caller promises.
        let poll_cq = unsafe { std::mem::transmute::<Function, PollCq>(poll_cq) };
        let (batch, backlog, qps) = Default::default();
        Self { raw, poll_cq, batch, backlog, qps }
    }

    /// Takes up to `max` completions from the provider, and gives the call's result.
    #[inline(always)]
    pub fn fetch(&mut self, max: usize) -> c_int {
        // SAFETY: the CQ exists, and there is room for that many.
        unsafe { (self.poll_cq)(self.raw.as_ptr(), max.min(BATCH) as _, self.batch.as_mut_ptr()) }
    }

    /// The first completion of the last [`Self::fetch`].
    #[inline(always)]
    pub fn first(&self) -> &Wc {
        &self.batch[0]
    }

    /// Passes on the completions for which [`Self::fetch`] has returned `code`, and says how many.
    ///
    /// # Safety
    /// They must just have been fetched, and nothing may have retired them.
    #[inline(always)]
    pub unsafe fn deliver(
        &mut self,
        code: c_int,
        sink: &mut impl FnMut(Polled<T>),
    ) -> Result<usize> {
        let mut delivered = 0;
        for wc in &self.batch[..count(code)?] {
            // SAFETY: as the caller promises.
            match unsafe { Success::of(wc) }
                .and_then(|it| it.retire_send().or_else(|| it.retire_receive()))
            {
                Some(polled) => sink(polled),
                // SAFETY: as above.
                None => match unsafe { self.retire(wc) } {
                    Some(polled) => sink(polled),
                    None => continue,
                },
            }
            delivered += 1;
        }
        Ok(delivered)
    }

    /// # Safety
    /// The provider must have given this completion, and nothing may have retired it.
    #[inline(never)]
    unsafe fn retire(&self, wc: &Wc) -> Option<Polled<T>> {
        // SAFETY: as the caller promises. A `Reader` is reached only through the CQ's lock.
        unsafe { self.qps.get(&QpNum(wc.qp_num))?.retire(wc) }
    }

    /// Passes up to `max` completions to `sink`, and says how many.
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut sink: impl FnMut(Polled<T>)) -> Result<usize> {
        let mut count = 0;
        while count < max && self.has_backlog() {
            count += self.next_in_backlog().map(&mut sink).iter().len();
        }
        while count < max {
            let (wanted, code) = ((max - count).min(BATCH), self.fetch(max - count));
            // SAFETY: they have just been fetched.
            match unsafe { self.deliver(code, &mut sink) } {
                Ok(delivered) => count += delivered,
                Err(error) if count == 0 => return Err(error),
                Err(_) => break,
            }
            if (code as usize) < wanted {
                break;
            }
        }
        Ok(count)
    }

    #[cold]
    fn next_in_backlog(&mut self) -> Option<Polled<T>> {
        match self.backlog.pop_front()? {
            // SAFETY: a completion is in the backlog once.
            Unread::Reported(wc) => unsafe { self.retire(&wc) },
            Unread::NotPosted(polled) => Some(polled),
        }
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Whether a completion is unread.
    pub fn has_unread(&mut self) -> bool {
        if !self.has_backlog() {
            self.move_to_backlog(1);
        }
        self.has_backlog()
    }

    /// Empties the device's queue into the backlog, but stops after `enough` completions.
    pub fn move_to_backlog(&mut self, enough: usize) {
        let target = self.backlog.len() + enough;
        while self.backlog.len() < target
            && let Ok(fetched @ 1..) = count(self.fetch(BATCH))
        {
            self.backlog.extend(self.batch[..fetched].iter().copied().map(Unread::Reported));
        }
    }

    pub fn add_unposted(&mut self, polled: Polled<T>) {
        self.backlog.push_back(Unread::NotPosted(polled));
    }

    /// Discards a stopped QP's completions from the backlog. Its own queues' records keep their
    /// tokens, and the others go to `tokens`.
    pub fn purge(&mut self, qp: QpNum, tokens: &mut T) {
        let entry = self.qps.get(&qp);
        self.backlog.retain_mut(|unread| match unread {
            Unread::Reported(wc) if wc.qp_num == qp.0 => {
                // SAFETY: the completion is discarded, so it is retired once.
                if let Some(token) = entry.and_then(|it| unsafe { it.take_shared_receive(wc) }) {
                    tokens.absorb(token);
                }
                false
            }
            Unread::NotPosted(polled) if polled.work.qp == qp => {
                tokens.absorb(std::mem::take(&mut polled.token));
                false
            }
            _ => true,
        });
    }
}

#[inline(always)]
fn count(code: c_int) -> Result<usize> {
    #[cold]
    fn failure() -> Result<usize> {
        Err(Errno::EIO).in_order_to("poll a CQ, which has probably overrun or lost its device")
    }
    usize::try_from(code).or_else(|_| failure())
}
