//! Messages that have arrived, and buffers for those that are to go without a copy.

use super::transport::{Pool, Shelf};
use crate::Buffer;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

const TINY: usize = 24;

/// A message from a rank. It derefs to its bytes.
pub struct Message {
    pub(super) source: usize,
    pub(super) body: Body,
}

pub(super) enum Body {
    Tiny { length: usize, bytes: [u8; TINY] },
    Copied(Vec<u8>),
    Landed(Box<Landed>),
}

/// A large message's memory, which is used again.
pub(super) struct Landed {
    pub bytes: Vec<u8>,
    pub shelf: Arc<Shelf<Vec<u8>>>,
}

impl Drop for Landed {
    fn drop(&mut self) {
        self.shelf.give(self.bytes.capacity(), std::mem::take(&mut self.bytes));
    }
}

impl Body {
    /// The first `length` bytes of `rest`. A copy of a fixed size is the quickest.
    #[inline(always)]
    pub fn copy(rest: &[u8], length: usize) -> Self {
        match rest.first_chunk() {
            Some(&bytes) if length <= TINY => Self::Tiny { length, bytes },
            None => {
                let mut bytes = [0; TINY];
                for (to, word) in bytes.as_chunks_mut::<8>().0.iter_mut().zip(rest.as_chunks().0) {
                    *to = *word;
                }
                Self::Tiny { length, bytes }
            }
            Some(_) => Self::Copied(rest[..length].to_vec()),
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Tiny { length, bytes } => &bytes[..*length],
            Self::Copied(bytes) => bytes,
            Self::Landed(landed) => &landed.bytes,
        }
    }
}

impl Message {
    /// The rank that sent it.
    #[inline]
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its bytes. A large message is not copied.
    pub fn into_vec(self) -> Vec<u8> {
        match self.body {
            Body::Tiny { .. } => self.to_vec(),
            Body::Copied(bytes) => bytes,
            Body::Landed(mut landed) => std::mem::take(&mut landed.bytes),
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.body.bytes()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes from rank {})", self.len(), self.source)
    }
}

/// Registered memory in which to build a large message. It derefs to its bytes.
///
/// [`Endpoint::buffer`](super::Endpoint::buffer) makes one.
pub struct SendBuffer {
    pub(super) buffer: Option<Buffer>,
    pub(super) pool: Arc<Pool>,
}

impl Deref for SendBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for SendBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for SendBuffer {
    fn drop(&mut self) {
        self.buffer.take().into_iter().for_each(|buffer| self.pool.give(buffer));
    }
}

impl fmt::Debug for SendBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SendBuffer({} bytes)", self.len())
    }
}
