//! One access by the device to registered memory.

use super::guarded::{Atomic, Fault};
use super::span::Span;

/// An operation on the first bytes of some registered memory.
#[derive(Clone, Copy, Debug)]
pub enum Transfer<'a> {
    /// Copies from the memory into this span.
    Read(Span<'a>),
    /// Copies from this span into the memory.
    Write(Span<'a>),
    /// As `Write`, with the ordering of the end of an RDMA WRITE: see [`Span::copy_ordered_from`].
    OrderedWrite(Span<'a>),
    /// Applies an atomic to the memory.
    Atomic(Atomic),
}

/// An atomic's old value, or 0 after a copy. It is `None` if the atomic's word is not aligned.
pub type Transferred = Result<Option<u64>, Fault>;

impl Transfer<'_> {
    /// How many bytes the operation touches.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "an operation is not a container")]
    pub fn len(self) -> usize {
        match self {
            Self::Read(span) | Self::Write(span) | Self::OrderedWrite(span) => span.len(),
            Self::Atomic(_) => 8,
        }
    }

    /// Performs the operation. `memory` must be long enough.
    #[inline(always)]
    pub fn on(self, memory: Span<'_>) -> Transferred {
        let memory = memory.split(self.len()).0;
        match self {
            Self::Read(into) => into.try_copy_from(memory).inspect(|()| into.mark_defined()),
            Self::Write(from) => memory.try_copy_from(from),
            Self::OrderedWrite(from) => memory.copy_ordered_from(from),
            Self::Atomic(operation) => return memory.apply(operation).transpose(),
        }
        .map(|()| Some(0))
    }

    /// The part that touches the first `len` bytes, and the rest if there is any.
    pub(super) fn split(self, len: usize) -> (Self, Option<Self>) {
        let (kind, span): (fn(_) -> Self, _) = match self {
            Self::Read(into) if len < into.len() => (Self::Read, into),
            Self::Write(from) if len < from.len() => (Self::Write, from),
            Self::OrderedWrite(from) if len < from.len() => (Self::OrderedWrite, from),
            _ => return (self, None),
        };
        (kind(span.split(len).0), Some(kind(span.split(len).1)))
    }
}
