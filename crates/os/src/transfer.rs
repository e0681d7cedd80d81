//! One access of the device to registered memory.

use super::{Atomic, Fault, Span};

/// What is to be done with the first bytes of some memory.
#[derive(Clone, Copy, Debug)]
pub enum Transfer<'a> {
    /// Fill this span from them.
    Read(Span<'a>),
    /// Fill them from this span.
    Write(Span<'a>),
    /// The same, as the end of an RDMA WRITE: see [`Span::land_from`].
    Land(Span<'a>),
    /// Apply an atomic to them.
    Atomic(Atomic),
}

/// What an atomic found, or 0 after a copy. It is `None` if the atomic's word is not aligned.
pub type Transferred = Result<Option<u64>, Fault>;

impl Transfer<'_> {
    /// How many bytes it touches.
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Read(span) | Self::Write(span) | Self::Land(span) => span.len(),
            Self::Atomic(_) => 8,
        }
    }

    /// Carries it out. `memory` must be long enough.
    #[inline(always)]
    pub fn on(self, memory: Span<'_>) -> Transferred {
        let memory = memory.split(self.len()).0;
        match self {
            Self::Read(into) => into.try_copy_from(memory).inspect(|()| into.mark_defined()),
            Self::Write(from) => memory.try_copy_from(from),
            Self::Land(from) => memory.land_from(from),
            Self::Atomic(operation) => return memory.apply(operation).transpose(),
        }
        .map(|()| Some(0))
    }

    /// The part that touches the first `len` bytes, and the rest if there is any.
    pub(super) fn split(self, len: usize) -> (Self, Option<Self>) {
        match self {
            _ if len >= self.len() => (self, None),
            Self::Read(into) => {
                (Self::Read(into.split(len).0), Some(Self::Read(into.split(len).1)))
            }
            Self::Write(from) => {
                (Self::Write(from.split(len).0), Some(Self::Write(from.split(len).1)))
            }
            Self::Land(from) => {
                (Self::Land(from.split(len).0), Some(Self::Land(from.split(len).1)))
            }
            Self::Atomic(_) => (self, None),
        }
    }
}
