//! The storage of a received message: inline if small, otherwise in a recycled heap block.

use super::pool::FreeList;
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use zerocopy::{Immutable, IntoBytes};

const INLINE_BYTES: usize = 24;

/// A message's bytes. It is plain words with little to drop, so that it stays in registers: each
/// move through memory stalls for about as long as the rest of a receive takes.
#[derive(Default)]
pub(super) struct Body {
    pub length: usize,
    inline: InlineBody,
    heap: ManuallyDrop<Option<Box<HeapBody>>>,
}

impl Drop for Body {
    #[inline(always)]
    fn drop(&mut self) {
        // The C convention says that it cannot unwind.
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

/// A message that is not tiny. A large one's memory goes back to a shelf.
#[derive(Default)]
struct HeapBody {
    bytes: Vec<u8>,
    free_list: Option<Arc<FreeList<Vec<u8>>>>,
}

impl HeapBody {
    #[inline(always)]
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

/// A thread's spent messages. They come by the thousand, which overflows the allocator's cache.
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
    /// The first `length` bytes of `rest`, which is in whole words.
    #[inline(always)]
    pub fn copy(rest: &[u8], length: usize) -> Self {
        if length > INLINE_BYTES {
            let mut heap = HeapBody::spare();
            heap.bytes.clear();
            heap.bytes.extend_from_slice(&rest[..length]);
            return Self::of(heap);
        }
        let word = |at: usize| rest.as_chunks().0.get(at).map_or(0, |it| u64::from_ne_bytes(*it));
        Self {
            length,
            inline: InlineBody(word(0), word(1), word(2)),
            heap: ManuallyDrop::new(None),
        }
    }

    /// `length` bytes that are not in a slice. `word` gives the little-endian word at an offset,
    /// and `all` copies them out.
    #[inline(always)]
    pub fn read(length: usize, word: impl Fn(usize) -> u64, all: impl FnOnce(&mut [u8])) -> Self {
        if length > INLINE_BYTES {
            let mut body = Self::to_fill(length);
            all(body.bytes_mut());
            return body;
        }
        let word = |at| if at < length { word(at).to_le() } else { 0 };
        Self {
            length,
            inline: InlineBody(word(0), word(8), word(16)),
            heap: ManuallyDrop::new(None),
        }
    }

    /// Room for a message, which may hold an earlier one's bytes until it has been filled.
    #[inline(always)]
    pub fn to_fill(length: usize) -> Self {
        let mut heap = HeapBody::spare();
        heap.bytes.resize(length, 0);
        Self::of(heap)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match &*self.heap {
            Some(heap) => &heap.bytes,
            None => &self.inline.as_bytes()[..self.length],
        }
    }

    /// The room of [`Self::to_fill`].
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.heap.as_mut().map_or(&mut [], |heap| &mut heap.bytes)
    }

    /// A large message, whose memory is to go back to `free_list`.
    pub fn from_vec(bytes: Vec<u8>, free_list: Arc<FreeList<Vec<u8>>>) -> Self {
        Self::of(Box::new(HeapBody { bytes, free_list: Some(free_list) }))
    }

    #[inline(always)]
    fn of(heap: Box<HeapBody>) -> Self {
        let length = heap.bytes.len();
        Self { length, inline: InlineBody::default(), heap: ManuallyDrop::new(Some(heap)) }
    }

    /// Moves it word by word.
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
