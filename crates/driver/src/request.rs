//! Work requests, as the driver takes them.

use super::Opcode;
use bnxt_re_backend::{Access, AhId, Error, Key, QpNum, WindowType};
use bnxt_re_hw::Sge;
use std::fmt;

bitflags::bitflags! {
    /// How a send request is carried out, numbered as in verbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// Wait for all earlier requests to finish.
        const FENCE = 1;
        /// Give a completion on success too.
        const SIGNALLED = 2;
        /// Wake a receiver that is armed for solicited completions.
        const SOLICITED = 4;
    }
}

/// A send request without its data. Each opcode reads only the fields that it needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRequest {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub opcode: Opcode,
    /// How.
    pub flags: SendFlags,
    /// The immediate, as an integer, or the key to invalidate.
    pub immediate: u32,
    /// Where in the peer's memory.
    pub address: u64,
    /// The peer's key.
    pub rkey: Key,
    /// The value to compare with, or the addend.
    pub compare_add: u64,
    /// The value to swap in.
    pub swap: u64,
    /// On UD, where to.
    pub datagram: Option<Datagram>,
    /// For a bind.
    pub bind: Option<Bind>,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    /// The way there.
    pub ah: AhId,
    /// The receiver.
    pub qp: QpNum,
    /// The receiver's Q_Key. Bit 31 means the sender's own.
    pub qkey: u32,
}

/// What a window is bound to.
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    /// The window's new key.
    pub window: Key,
    /// The window's type.
    pub window_type: WindowType,
    /// The region.
    pub region: Key,
    /// Where in the region the window starts.
    pub address: u64,
    /// Bytes in the window.
    pub length: u64,
    /// What peers may do.
    pub access: Access,
    /// Whether peers address the window from zero.
    pub zero_based: bool,
}

/// What the driver holds from a request's posting to its completion.
pub trait Token: Default + Send + 'static {
    /// Keeps an unsignalled request's token until a later request completes.
    fn absorb(&mut self, later: Self);
    /// Gives up all that was absorbed.
    fn release(&mut self) -> Self;
}

impl Token for () {
    #[inline(always)]
    fn absorb(&mut self, (): Self) {}

    #[inline(always)]
    fn release(&mut self) {}
}

/// A request's local data: scatter entries, or bytes to copy into the WQE.
pub trait Payload<T>: Sized {
    /// Whether the data goes in the WQE.
    #[inline(always)]
    fn is_inline(&self) -> bool {
        false
    }

    /// Whether to post it by the path that is tuned for one piece. Either answer is correct.
    #[inline(always)]
    fn is_single(&self) -> bool {
        true
    }

    /// The number of pieces, and their bytes in all.
    #[inline(always)]
    fn measure(&self) -> (usize, u64) {
        self.entries()
            .fold((0, 0), |(count, bytes), sge| (count + 1, bytes + u64::from(sge.length)))
    }

    /// The pieces, unless inline.
    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::empty()
    }

    /// The pieces, if inline. The driver asks only after it has accepted their measure.
    #[inline(always)]
    fn bytes(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    /// What to hold while the request is outstanding.
    fn into_token(self) -> T;
}

impl<T: Token> Payload<T> for &[Sge] {
    #[inline(always)]
    fn is_single(&self) -> bool {
        self.len() == 1
    }

    #[inline(always)]
    fn entries(&self) -> impl Iterator<Item = Sge> {
        self.iter().copied()
    }

    #[inline(always)]
    fn into_token(self) -> T {
        T::default()
    }
}

/// Pieces to join in the WQE.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [&'a [u8]]);

impl<T: Token> Payload<T> for Inline<'_> {
    #[inline(always)]
    fn is_single(&self) -> bool {
        self.0.len() == 1
    }

    #[inline(always)]
    fn is_inline(&self) -> bool {
        true
    }

    #[inline(always)]
    fn measure(&self) -> (usize, u64) {
        (self.0.len(), self.0.iter().map(|piece| piece.len() as u64).sum())
    }

    #[inline(always)]
    fn bytes(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().copied()
    }

    #[inline(always)]
    fn into_token(self) -> T {
        T::default()
    }
}

/// A request that was not posted. The queue is as it was.
pub struct Refused<D> {
    /// Why.
    pub error: Error,
    /// The request's data, handed back.
    pub data: D,
}

impl<D> fmt::Debug for Refused<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<D> fmt::Display for Refused<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<D> std::error::Error for Refused<D> {}

impl<D> From<Refused<D>> for std::io::Error {
    fn from(refused: Refused<D>) -> Self {
        refused.error.into()
    }
}

impl<D> From<Refused<D>> for Error {
    fn from(refused: Refused<D>) -> Self {
        refused.error
    }
}
