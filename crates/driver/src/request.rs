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
    /// The `wr_id`, which comes back in the completion.
    pub id: u64,
    /// The operation.
    pub opcode: Opcode,
    /// Its flags.
    pub flags: SendFlags,
    /// The immediate, as an integer, or the key to invalidate.
    pub immediate: u32,
    /// The remote address of a WRITE, a READ or an atomic.
    pub address: u64,
    /// The remote key for that address.
    pub rkey: Key,
    /// The value to compare with, or the addend.
    pub compare_add: u64,
    /// The value to swap in.
    pub swap: u64,
    /// The destination, which a UD QP needs.
    pub datagram: Option<Datagram>,
    /// The arguments of [`Opcode::BIND_MW`].
    pub bind: Option<Bind>,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    /// The address handle.
    pub ah: AhId,
    /// The destination QP.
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

/// A value that the driver holds from a request's posting to its completion, such as the owner of
/// its buffers. A frontend that needs none uses `()`.
pub trait Token: Default + Send + 'static {
    /// Adds a later token to this one. Unsignalled requests' tokens are collected in this way
    /// until the next completion.
    fn absorb(&mut self, later: Self);
    /// Takes all that was absorbed, and leaves this token empty.
    fn release(&mut self) -> Self;
}

impl Token for () {
    fn absorb(&mut self, (): Self) {}

    fn release(&mut self) {}
}

/// A request's local data: scatter entries, or bytes to copy into the WQE.
pub trait Payload<T>: Sized {
    /// Whether the data goes in the WQE.
    fn is_inline(&self) -> bool {
        false
    }

    /// A hint that there is one piece, which selects the fast path. Either answer is correct.
    fn is_single(&self) -> bool {
        true
    }

    /// The number of pieces, and their total length.
    #[inline]
    fn measure(&self) -> (usize, u64) {
        self.entries()
            .fold((0, 0), |(count, bytes), sge| (count + 1, bytes + u64::from(sge.length)))
    }

    /// The pieces, unless inline.
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::empty()
    }

    /// The pieces, if inline. The driver calls this only after checking [`Self::measure`].
    fn bytes(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    /// The token to hold while the request is outstanding.
    fn into_token(self) -> T;
}

impl<T: Token> Payload<T> for &[Sge] {
    fn is_single(&self) -> bool {
        self.len() == 1
    }

    fn entries(&self) -> impl Iterator<Item = Sge> {
        self.iter().copied()
    }

    fn into_token(self) -> T {
        T::default()
    }
}

/// Inline data: pieces that the driver copies into the WQE, one after another.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [&'a [u8]]);

impl<T: Token> Payload<T> for Inline<'_> {
    fn is_single(&self) -> bool {
        self.0.len() == 1
    }

    fn is_inline(&self) -> bool {
        true
    }

    #[inline]
    fn measure(&self) -> (usize, u64) {
        (self.0.len(), self.0.iter().map(|piece| piece.len() as u64).sum())
    }

    fn bytes(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().copied()
    }

    fn into_token(self) -> T {
        T::default()
    }
}

/// A request that was not posted. The queue is unchanged.
pub struct Refused<D> {
    /// Why it was refused.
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
