//! The `ibv_wr_*` calls. A batch is staged in memory, and then posted whole or not at all.

use super::abi::objects::{self as raw, Ah, Mw};
use super::abi::work::{BindInfo, DataBuf, Sge};
use super::call::{CurrentCall, Origin};
use super::data_path::{Entries, QpObject, bind, datagram, flags, slice};
use super::reply::{Failure, Reply, Result, invalid};
use super::split_lock::SplitLock;
use bnxt_re::hw::{MAX_SGE, SLOT_BYTES};
use bnxt_re::{Error, Key, Transport};
use bnxt_re_driver::{Opcode, SendRequest};
use nix::errno::Errno;
use std::ffi::c_int;
use std::ops::Range;

/// The `send_ops_flags` that a QP can have. Each opcode's flag is 1 shifted by its number.
pub fn operations(transport: Transport) -> u64 {
    match transport {
        Transport::Rc => (2 << Opcode::SEND_WITH_INV.0) - 1,
        Transport::Ud => 1 << Opcode::SEND.0 | 1 << Opcode::SEND_WITH_IMM.0,
    }
}

/// The prefix of every QP, with the fields that these calls use.
#[repr(C)]
pub struct ExtendedQp {
    pub object: QpObject,
    /// Only a QP that was created for these calls has one.
    pub batch: Option<SplitLock<Batch>>,
}

struct Staged {
    request: SendRequest,
    /// The request's SGEs, as a range of [`Batch::entries`].
    entries: Range<usize>,
    /// The offset of inline data in [`Batch::bytes`]. An inline request has one SGE.
    inline_at: Option<usize>,
}

#[derive(Default)]
pub struct Batch {
    requests: Vec<Staged>,
    entries: Vec<Sge>,
    bytes: Vec<u8>,
    /// The first error, which only `ibv_wr_complete` can report.
    failure: Option<Failure>,
}

impl Batch {
    fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    fn amend(&mut self, change: impl FnOnce(&mut Staged)) {
        match self.requests.last_mut() {
            Some(last) => change(last),
            None => self.fail(invalid("a request was given data or an address before its opcode")),
        }
    }

    fn set_entries(&mut self, list: &[Sge], inline_at: Option<usize>) {
        if list.len() > MAX_SGE {
            let error = Error::TooManySges { given: list.len(), limit: MAX_SGE as u32 };
            return self.fail(error.into());
        }
        let entries = self.entries.len()..self.entries.len() + list.len();
        self.entries.extend_from_slice(list);
        self.amend(|last| (last.entries, last.inline_at) = (entries, inline_at));
    }

    /// Copies the data now, since the program may reuse its buffers at once.
    ///
    /// # Safety
    /// Each piece must be readable.
    unsafe fn set_inline(&mut self, pieces: &[DataBuf]) {
        let length = pieces.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.length));
        if length > MAX_SGE * SLOT_BYTES as usize {
            let reason = "it has more inline bytes than any QP takes";
            return self.fail(Failure::Misuse(Errno::ENOMEM, reason));
        }
        let at = self.bytes.len();
        for piece in pieces {
            // SAFETY: the caller's promise.
            self.bytes.extend_from_slice(unsafe { slice(piece.addr, piece.length) });
        }
        self.set_entries(&[Sge { length: length as u32, ..Sge::default() }], Some(at));
    }

    fn post(&mut self, qp: &ExtendedQp) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        // `bytes` will not be reallocated now, so the addresses of inline data can be filled in.
        for staged in &self.requests {
            if let Some(at) = staged.inline_at {
                self.entries[staged.entries.start].addr = self.bytes[at..].as_ptr() as u64;
            }
        }
        let requests = self.requests.iter().map(|Staged { request, entries, inline_at }| {
            // SAFETY: an inline entry names bytes of this batch.
            (request, unsafe { Entries::new(&self.entries[entries.clone()], inline_at.is_some()) })
        });
        let mut queue = qp.object.queues()?.send.lock();
        if self.requests.len() > 1 {
            queue.check_all(requests.clone())?;
        }
        let mut chain = queue.chain();
        for (request, data) in requests {
            // SAFETY: the program vouches for the entries, as it does to `ibv_post_send`.
            unsafe { chain.push(request, data) }.map_err(|refused| refused.error)?;
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.requests.clear();
        self.entries.clear();
        self.bytes.clear();
        self.failure = None;
    }
}

/// A QP whose batch the calling thread has started, as every call but `ibv_wr_start` requires.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Started<'a>(pub &'a ExtendedQp);

impl Started<'_> {
    #[inline]
    fn batch<R>(self, act: impl FnOnce(&mut Batch) -> R) -> Option<R> {
        // SAFETY: this thread holds the batch's lock.
        unsafe { self.0.batch.as_ref()?.with(act) }
    }

    #[inline]
    fn add(self, opcode: Opcode, mut request: SendRequest) {
        let raw = self.0.object.raw.get();
        // SAFETY: the program sets these fields while it holds the batch.
        (request.id, request.flags) = unsafe { ((*raw).wr_id, flags((*raw).wr_flags)) };
        request.opcode = opcode;
        self.batch(|batch| batch.requests.push(Staged { request, entries: 0..0, inline_at: None }));
    }
}

pub extern "C" fn start(qp: &ExtendedQp) {
    if let (Some(batch), Ok(_)) = (&qp.batch, qp.object.queues()) {
        // SAFETY: a QP never moves.
        unsafe { batch.enter() };
    }
}

pub extern "C" fn complete(qp: Started) -> c_int {
    let current = CurrentCall::new("wr_complete", Origin::Qp(std::ptr::from_ref(qp.0).cast()));
    let outcome = qp.0.object.queues().map_err(Failure::from).and_then(|_| {
        let outcome = qp
            .batch(|batch| batch.post(qp.0))
            .unwrap_or(Err(invalid("no batch has been started: call ibv_wr_start first")));
        abort(qp);
        outcome
    });
    // SAFETY: the QP is live.
    outcome.reply(|failure| unsafe { current.explain(failure) })
}

pub extern "C" fn abort(qp: Started) {
    if let (Some(batch), Ok(_)) = (&qp.0.batch, qp.0.object.queues()) {
        qp.batch(Batch::clear);
        // SAFETY: this thread holds the batch's lock.
        unsafe { batch.leave() };
    }
}

/// Defines the functions that begin a request: each one's arguments, its opcode, and the fields of
/// the request that it sets.
macro_rules! requests {
    ($($name:ident($($argument:ident: $type:ty),*) = $opcode:ident { $($fields:tt)* })*) => {$(
        extern "C" fn $name(qp: Started, $($argument: $type),*) {
            qp.add(Opcode::$opcode, SendRequest { $($fields)* ..SendRequest::default() });
        }
    )*};
}

requests! {
    send() = SEND {}
    send_imm(data: u32) = SEND_WITH_IMM { immediate: u32::from_be(data), }
    send_inv(key: u32) = SEND_WITH_INV { immediate: key, }
    local_inv(key: u32) = LOCAL_INV { immediate: key, }
    read(key: u32, address: u64) = RDMA_READ { rkey: Key(key), address, }
    write(key: u32, address: u64) = RDMA_WRITE { rkey: Key(key), address, }
    write_imm(key: u32, address: u64, data: u32) =
        RDMA_WRITE_WITH_IMM { rkey: Key(key), address, immediate: u32::from_be(data), }
    compare_swap(key: u32, address: u64, compare_add: u64, swap: u64) =
        ATOMIC_CMP_AND_SWP { rkey: Key(key), address, compare_add, swap, }
    fetch_add(key: u32, address: u64, compare_add: u64) =
        ATOMIC_FETCH_AND_ADD { rkey: Key(key), address, compare_add, }
}

unsafe extern "C" fn bind_mw(qp: Started, window: Option<&Mw>, rkey: u32, info: &BindInfo) {
    // SAFETY: the program's region is live.
    let bind = unsafe { bind(window, rkey, info) };
    qp.add(Opcode::BIND_MW, SendRequest { bind, ..SendRequest::default() });
}

extern "C" fn unsupported(qp: Started) {
    qp.batch(|batch| batch.fail(Error::Unsupported("this kind of request").into()));
}

extern "C" fn set_ud_addr(qp: Started, ah: Option<&Ah>, number: u32, qkey: u32) {
    qp.batch(|batch| batch.amend(|last| last.request.datagram = datagram(ah, number, qkey)));
}

extern "C" fn set_sge(qp: Started, lkey: u32, addr: u64, length: u32) {
    qp.batch(|batch| batch.set_entries(&[Sge { addr, length, lkey }], None));
}

unsafe extern "C" fn set_sge_list(qp: Started, count: usize, list: *const Sge) {
    // SAFETY: the program's list is that long.
    qp.batch(|batch| batch.set_entries(unsafe { slice(list, count) }, None));
}

unsafe extern "C" fn set_inline_data(qp: Started, addr: *const u8, length: usize) {
    // SAFETY: the program's data is that long.
    qp.batch(|batch| unsafe { batch.set_inline(&[DataBuf { addr, length }]) });
}

unsafe extern "C" fn set_inline_data_list(qp: Started, count: usize, list: *const DataBuf) {
    // SAFETY: the program's list, and each piece of it, is that long.
    qp.batch(|batch| unsafe { batch.set_inline(slice(list, count)) });
}

pub fn extend(qp_base: raw::Qp) -> raw::ExtendedQp {
    raw::ExtendedQp {
        qp_base,
        wr_atomic_cmp_swp: compare_swap as _,
        wr_atomic_fetch_add: fetch_add as _,
        wr_bind_mw: bind_mw as _,
        wr_local_inv: local_inv as _,
        wr_rdma_read: read as _,
        wr_rdma_write: write as _,
        wr_rdma_write_imm: write_imm as _,
        wr_send: send as _,
        wr_send_imm: send_imm as _,
        wr_send_inv: send_inv as _,
        wr_send_tso: unsupported as _,
        wr_set_ud_addr: set_ud_addr as _,
        wr_set_xrc_srqn: unsupported as _,
        wr_set_inline_data: set_inline_data as _,
        wr_set_inline_data_list: set_inline_data_list as _,
        wr_set_sge: set_sge as _,
        wr_set_sge_list: set_sge_list as _,
        wr_start: start as _,
        wr_complete: complete as _,
        wr_abort: abort as _,
        wr_atomic_write: unsupported as _,
        wr_flush: unsupported as _,
        ..Default::default()
    }
}
