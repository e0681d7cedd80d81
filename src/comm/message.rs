//! Received messages, and buffers for sending without a copy.

use super::body::Body;
use super::pool::Pool;
use crate::Buffer;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// A message from a rank. It derefs to its bytes.
pub struct Message {
    pub(super) source: usize,
    pub(super) body: Body,
}

impl Message {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its bytes. Only the very smallest messages are copied.
    pub fn into_vec(self) -> Vec<u8> {
        self.body.into_vec()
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
