//! Completions.

use super::{Buffer, Buffers};
use bnxt_re_backend::{Cause, Error, Key, QpNum, Result};
use bnxt_re_driver::{CompletionFlags, CompletionOpcode, Polled, Status, WorkCompletion};
use std::fmt;
use std::sync::Arc;

/// A work completion, with the buffers of its request.
#[must_use = "the request may have failed: call `ok` or `status`"]
pub struct Completion {
    pub(super) work: WorkCompletion,
    buffers: Buffers,
    /// Those of the unsignalled requests before it.
    earlier: Buffers,
    cause: FailureCause,
}

/// An `Arc`'s own drop takes its address, which would force every completion out of registers.
struct FailureCause(Option<Arc<Cause>>);

impl Drop for FailureCause {
    #[inline(always)]
    fn drop(&mut self) {
        /// `extern "C"` rules out unwinding, for the same reason.
        #[cold]
        #[inline(never)]
        #[allow(improper_ctypes_definitions)]
        extern "C" fn free(_: Arc<Cause>) {}
        if let Some(cause) = self.0.take() {
            free(cause);
        }
    }
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(Polled { work, token, earlier, cause }: Polled<Buffers>) -> Self {
        Self { work, buffers: token, earlier, cause: FailureCause(cause) }
    }

    /// The bytes at the start of a UD receive that hold the global routing header (GRH).
    pub const GRH_BYTES: usize = 40;

    /// The request's id.
    #[inline]
    pub fn id(&self) -> u64 {
        self.work.id
    }

    /// The QP that the request was on.
    #[inline]
    pub fn qp(&self) -> QpNum {
        self.work.qp
    }

    /// The kind of request.
    #[inline(always)]
    pub fn opcode(&self) -> CompletionOpcode {
        self.work.opcode
    }

    /// Its status.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.work.status
    }

    /// The hardware's own status, as `vendor_err` has it in verbs.
    pub fn vendor_error(&self) -> u8 {
        self.work.vendor_error as u8
    }

    /// Why the request failed or, if it was flushed, why its QP did.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.0.as_deref()
    }

    /// The completion if it succeeded, or else an error that explains it. To keep a failed
    /// request's buffers, use [`Self::error`].
    #[inline(always)]
    pub fn ok(self) -> Result<Self> {
        if self.status() == Status::Success {
            return Ok(self);
        }
        std::hint::cold_path();
        let Self { work, buffers, earlier, mut cause } = self;
        drop((buffers, earlier));
        Err(explain(work.opcode, work.id, work.qp, work.status, cause.0.take()))
    }

    /// An error that explains it, if it failed.
    #[inline]
    pub fn error(&self) -> Option<Error> {
        let (opcode, id, qp, status) = (self.opcode(), self.id(), self.qp(), self.status());
        (status != Status::Success).then(|| explain(opcode, id, qp, status, self.cause.0.clone()))
    }

    /// The bytes that the request transferred. For a UD receive this includes the GRH.
    #[inline(always)]
    pub fn byte_len(&self) -> usize {
        self.work.length as usize
    }

    /// The bytes that were transferred, as far as the first buffer holds them. A UD receive's GRH
    /// is left out.
    #[inline(always)]
    pub fn data(&self) -> &[u8] {
        let first = self.buffers.slices().next().unwrap_or_default();
        let start =
            if self.work.flags.contains(CompletionFlags::GRH) { Self::GRH_BYTES } else { 0 };
        let end = if self.opcode() == CompletionOpcode::ReceiveWrite { 0 } else { self.byte_len() };
        first.get(start..end.min(first.len())).unwrap_or_default()
    }

    /// The original value that a successful atomic returned.
    #[inline(always)]
    pub fn fetched(&self) -> Option<u64> {
        let is_atomic =
            matches!(self.opcode(), CompletionOpcode::CompareSwap | CompletionOpcode::FetchAdd);
        self.data().try_into().ok().filter(|_| is_atomic).map(u64::from_ne_bytes)
    }

    /// The immediate data of a received message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.work.flags.contains(CompletionFlags::WITH_IMM).then_some(self.work.immediate)
    }

    /// The key that a received message invalidated.
    pub fn invalidated(&self) -> Option<Key> {
        self.work.flags.contains(CompletionFlags::WITH_INV).then_some(Key(self.work.immediate))
    }

    /// The QP that sent a received datagram.
    pub fn source_qp(&self) -> Option<QpNum> {
        self.work.flags.contains(CompletionFlags::GRH).then_some(self.work.source_qp)
    }

    /// Takes the request's first buffer.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.into_buffers().next()
    }

    /// Takes all of the request's buffers.
    #[inline(always)]
    pub fn into_buffers(self) -> Buffers {
        let Self { buffers, earlier, cause, .. } = self;
        drop(earlier);
        drop(cause);
        buffers
    }

    /// Takes the buffers of the unsignalled requests that came before it, in posting order.
    #[inline]
    pub fn take_unsignalled(&mut self) -> Buffers {
        std::mem::take(&mut self.earlier)
    }
}

#[cfg(feature = "tokio")]
impl Completion {
    #[inline]
    pub(super) fn is_receive(&self) -> bool {
        matches!(self.opcode(), CompletionOpcode::Receive | CompletionOpcode::ReceiveWrite)
    }

    /// The buffers of the unsignalled requests before it, and then its own.
    pub(super) fn into_all_buffers(mut self) -> impl Iterator<Item = Buffer> {
        self.take_unsignalled().chain(self.into_buffers())
    }
}

/// This takes separate fields, since taking a reference would force every completion out of
/// registers.
#[cold]
fn explain(
    opcode: CompletionOpcode,
    id: u64,
    qp: QpNum,
    status: Status,
    cause: Option<Arc<Cause>>,
) -> Error {
    let since = if status == Status::Flushed { ", as the QP had stopped" } else { "" };
    let summary = format!("{opcode} (id {id}) on QP {qp} failed with {status}{since}");
    Error::Failed { summary, cause }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.error() {
            Some(error) => write!(f, "{error}"),
            None => write!(
                f,
                "{} (id {}) on QP {} moved {} bytes",
                self.opcode(),
                self.id(),
                self.qp(),
                self.byte_len()
            ),
        }
    }
}
