//! The storage of a received message: inline if small, otherwise in a recycled heap block.

use super::pool::FreeList;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use zerocopy::{Immutable, IntoBytes};

const INLINE_BYTES: usize = 24;

/// A message's bytes. It is a few plain words with a trivial drop, so that it stays in registers: a
/// move through memory causes a store-forwarding stall as long as the rest of a receive.
#[derive(Default)]
pub struct Body {
    pub length: usize,
    inline: InlineBody,
    heap: ManuallyDrop<Option<Box<HeapBody>>>,
}

impl Drop for Body {
    #[inline(always)]
    fn drop(&mut self) {
        // `extern "C"` tells the compiler that this cannot unwind.
        #[inline(never)]
        extern "C" fn free(heap: Box<HeapBody>) {
            _ = BODY_CACHE.try_with(|spare| spare.borrow_mut().give(heap));
        }
        self.heap.take().into_iter().for_each(|heap| free(heap));
    }
}

#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
#[repr(C)]
struct InlineBody(u64, u64, u64);

/// The bytes of a message that is not inline. A large message's memory returns to `free_list`.
#[derive(Default)]
struct HeapBody {
    bytes: Vec<u8>,
    free_list: Option<Arc<FreeList<Vec<u8>>>>,
}

impl HeapBody {
    #[inline]
    fn spare() -> Box<Self> {
        BODY_CACHE.try_with(|spare| spare.borrow_mut().take()).unwrap_or_default()
    }
}

impl Drop for HeapBody {
    fn drop(&mut self) {
        if let Some(free_list) = &self.free_list {
            free_list.give(self.bytes.capacity(), std::mem::take(&mut self.bytes));
        }
    }
}

/// A thread's freed message blocks. They are freed by the thousand, which overflows malloc's cache.
#[derive(Default)]
struct BodyCache {
    #[expect(clippy::vec_box, reason = "the boxes are what is used again")]
    kept: Vec<Box<HeapBody>>,
    bytes: usize,
}

thread_local!(static BODY_CACHE: RefCell<BodyCache> = RefCell::default());

impl BodyCache {
    const MAX_BYTES: usize = 1 << 20;

    fn take(&mut self) -> Box<HeapBody> {
        let heap = self.kept.pop().unwrap_or_default();
        self.bytes -= heap.bytes.capacity();
        heap
    }

    fn give(&mut self, heap: Box<HeapBody>) {
        let bytes = heap.bytes.capacity();
        let fits_well = (1..=4 * heap.bytes.len()).contains(&bytes);
        if fits_well && heap.free_list.is_none() && self.bytes + bytes <= Self::MAX_BYTES {
            self.kept.push(heap);
            self.bytes += bytes;
        }
    }
}

impl Body {
    /// Copies the first `length` bytes of `rest`, which is padded to whole words.
    #[inline(always)]
    pub fn copy(rest: &[u8], length: usize) -> Self {
        if length > INLINE_BYTES {
            let mut heap = HeapBody::spare();
            heap.bytes.clear();
            heap.bytes.extend_from_slice(&rest[..length]);
            return Self::of(heap);
        }
        let word = |at: usize| rest.as_chunks().0.get(at).map_or(0, |it| u64::from_ne_bytes(*it));
        Self::inline(length, InlineBody(word(0), word(1), word(2)))
    }

    /// Copies `length` bytes that are not in a slice. `word` returns the little-endian word at an
    /// offset, and `all` copies out every byte.
    #[inline(always)]
    pub fn read(length: usize, word: impl Fn(usize) -> u64, all: impl FnOnce(&mut [u8])) -> Self {
        if length > INLINE_BYTES {
            let mut body = Self::to_fill(length);
            all(body.bytes_mut());
            return body;
        }
        let word = |at| if at < length { word(at).to_le() } else { 0 };
        Self::inline(length, InlineBody(word(0), word(8), word(16)))
    }

    /// Storage for a message, which may hold an earlier one's bytes until it is filled.
    #[inline(always)]
    pub fn to_fill(length: usize) -> Self {
        let mut heap = HeapBody::spare();
        heap.bytes.resize(length, 0);
        Self::of(heap)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &*self.heap {
            Some(heap) => &heap.bytes,
            None => &self.inline.as_bytes()[..self.length],
        }
    }

    /// The storage that [`Self::to_fill`] made.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.heap.as_mut().map_or(&mut [], |heap| &mut heap.bytes)
    }

    /// A large message, whose memory returns to `free_list`.
    pub fn from_vec(bytes: Vec<u8>, free_list: Arc<FreeList<Vec<u8>>>) -> Self {
        Self::of(Box::new(HeapBody { bytes, free_list: Some(free_list) }))
    }

    #[inline]
    fn inline(length: usize, inline: InlineBody) -> Self {
        Self { length, inline, heap: ManuallyDrop::new(None) }
    }

    #[inline]
    fn of(heap: Box<HeapBody>) -> Self {
        let length = heap.bytes.len();
        Self { length, inline: InlineBody::default(), heap: ManuallyDrop::new(Some(heap)) }
    }

    /// Moves the body out word by word, which keeps it in registers.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let (InlineBody(first, second, third), heap) =
            (self.inline, ManuallyDrop::new(self.heap.take()));
        Self { length: self.length, inline: InlineBody(first, second, third), heap }
    }

    /// Its bytes. Only an inline message is copied.
    pub fn into_vec(mut self) -> Vec<u8> {
        match &mut *self.heap {
            Some(heap) => std::mem::take(&mut heap.bytes),
            None => self.bytes().to_vec(),
        }
    }
}
