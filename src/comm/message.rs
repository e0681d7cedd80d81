//! Messages that have arrived, and buffers for those that are to go without a copy.

use super::transport::{Pool, Shelf};
use crate::Buffer;
use std::cell::RefCell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use zerocopy::{Immutable, IntoBytes};

const TINY: usize = 24;

/// A message from a rank. It derefs to its bytes.
pub struct Message {
    pub(super) source: usize,
    pub(super) body: Body,
}

/// A message's bytes. It is plain words with little to drop, so that it stays in registers: each
/// move through memory stalls for about as long as the rest of a receive takes.
#[derive(Default)]
pub(super) struct Body {
    pub length: usize,
    tiny: Tiny,
    larger: ManuallyDrop<Option<Box<Larger>>>,
}

impl Drop for Body {
    #[inline(always)]
    fn drop(&mut self) {
        // The C convention says that it cannot unwind.
        #[inline(never)]
        extern "C" fn free(larger: Box<Larger>) {
            _ = SPARE.try_with(|spare| spare.borrow_mut().give(larger));
        }
        self.larger.take().into_iter().for_each(|larger| free(larger));
    }
}

#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
#[repr(C)]
struct Tiny(u64, u64, u64);

/// A message that is not tiny. A large one's memory goes back to a shelf.
#[derive(Default)]
struct Larger {
    bytes: Vec<u8>,
    shelf: Option<Arc<Shelf<Vec<u8>>>>,
}

impl Larger {
    #[inline(always)]
    fn spare() -> Box<Self> {
        SPARE.try_with(|spare| spare.borrow_mut().take()).unwrap_or_default()
    }
}

impl Drop for Larger {
    fn drop(&mut self) {
        if let Some(shelf) = &self.shelf {
            shelf.give(self.bytes.capacity(), std::mem::take(&mut self.bytes));
        }
    }
}

/// A thread's spent messages. They come by the thousand, which overflows the allocator's cache.
#[derive(Default)]
struct Spare {
    #[expect(clippy::vec_box, reason = "the boxes are what is used again")]
    kept: Vec<Box<Larger>>,
    bytes: usize,
}

thread_local!(static SPARE: RefCell<Spare> = RefCell::default());

impl Spare {
    const MOST_BYTES: usize = 1 << 20;

    fn take(&mut self) -> Box<Larger> {
        let larger = self.kept.pop().unwrap_or_default();
        self.bytes -= larger.bytes.capacity();
        larger
    }

    fn give(&mut self, larger: Box<Larger>) {
        let bytes = larger.bytes.capacity();
        let is_snug = (1..=4 * larger.bytes.len()).contains(&bytes);
        if is_snug && larger.shelf.is_none() && self.bytes + bytes <= Self::MOST_BYTES {
            self.kept.push(larger);
            self.bytes += bytes;
        }
    }
}

impl Body {
    /// The first `length` bytes of `rest`, which is in whole words.
    #[inline(always)]
    pub fn copy(rest: &[u8], length: usize) -> Self {
        if length > TINY {
            let mut larger = Larger::spare();
            larger.bytes.clear();
            larger.bytes.extend_from_slice(&rest[..length]);
            return Self::of(larger);
        }
        let word = |at: usize| rest.as_chunks().0.get(at).map_or(0, |it| u64::from_ne_bytes(*it));
        Self { length, tiny: Tiny(word(0), word(1), word(2)), larger: ManuallyDrop::new(None) }
    }

    /// `length` bytes that are not in a slice. `word` gives the little-endian word at an offset,
    /// and `all` copies them out.
    #[inline(always)]
    pub fn read(length: usize, word: impl Fn(usize) -> u64, all: impl FnOnce(&mut [u8])) -> Self {
        if length > TINY {
            let mut body = Self::to_fill(length);
            all(body.bytes_mut());
            return body;
        }
        let word = |at| if at < length { word(at).to_le() } else { 0 };
        Self { length, tiny: Tiny(word(0), word(8), word(16)), larger: ManuallyDrop::new(None) }
    }

    /// Room for a message, which may hold an earlier one's bytes until it has been filled.
    #[inline(always)]
    pub fn to_fill(length: usize) -> Self {
        let mut larger = Larger::spare();
        larger.bytes.resize(length, 0);
        Self::of(larger)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match &*self.larger {
            Some(larger) => &larger.bytes,
            None => &self.tiny.as_bytes()[..self.length],
        }
    }

    /// The room of [`Self::to_fill`].
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.larger.as_mut().map_or(&mut [], |larger| &mut larger.bytes)
    }

    /// A large message, whose memory is to go back to `shelf`.
    pub fn landed(bytes: Vec<u8>, shelf: Arc<Shelf<Vec<u8>>>) -> Self {
        Self::of(Box::new(Larger { bytes, shelf: Some(shelf) }))
    }

    #[inline(always)]
    fn of(larger: Box<Larger>) -> Self {
        let length = larger.bytes.len();
        Self { length, tiny: Tiny::default(), larger: ManuallyDrop::new(Some(larger)) }
    }

    /// Moves it word by word.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let (Tiny(first, second, third), larger) =
            (self.tiny, ManuallyDrop::new(self.larger.take()));
        Self { length: self.length, tiny: Tiny(first, second, third), larger }
    }
}

impl Message {
    /// The rank that sent it.
    #[inline]
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its bytes. Only the very smallest messages are copied.
    pub fn into_vec(mut self) -> Vec<u8> {
        match &mut *self.body.larger {
            Some(larger) => std::mem::take(&mut larger.bytes),
            None => self.to_vec(),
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
