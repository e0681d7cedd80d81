//! A single-producer, single-consumer queue that carries each request's record from the posting
//! thread to the polling thread.
//!
//! Each slot has its own flag, which says which end owns it. So the ends share no index, and a
//! queue that is kept full costs no more than an empty one.

use bnxt_re_os::Words;
use memmap2::{MmapOptions, MmapRaw};
use std::hint::cold_path;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[repr(C)]
struct Slot<V> {
    /// While this is set, the value is there and only the consumer touches it.
    full: AtomicBool,
    /// The next slot's index. The producer stores it, which spares the consumer a test for wrapping.
    next: u32,
    value: MaybeUninit<V>,
}

/// One end's view of the slots.
struct Slots<V> {
    first: *mut Slot<V>,
    len: usize,
    _mapping: Option<Arc<MmapRaw>>,
}

// SAFETY: an end moves values between threads, and lends one only through `&mut self`.
unsafe impl<V: Send> Send for Slots<V> {}
// SAFETY: through `&self` it reads only flags.
unsafe impl<V: Send> Sync for Slots<V> {}

impl<V> Slots<V> {
    /// Whether the slot at `position`, modulo their number, is full.
    fn is_full(&self, position: usize) -> bool {
        // SAFETY: the slot is one of `len`.
        unsafe { is_full(self.first.wrapping_add(position % self.len)) }
    }
}

/// Loads a slot's flag, and acquires the other end's earlier accesses to the value.
///
/// # Safety
/// The slot's flag must be valid.
#[inline]
unsafe fn is_full<V>(slot: *const Slot<V>) -> bool {
    // SAFETY: as the caller promises. The flag is the slot's first field.
    unsafe { &*slot.cast::<AtomicBool>() }.load(Acquire)
}

/// Queues that start at multiples of this many bytes share no pair of cache lines.
pub const ALIGNMENT: usize = 128;

/// The two ends of a queue.
pub type Queue<V> = (Producer<V>, Consumer<V>);

/// Two queues in one mapping, of at least one slot each. Their pages are committed when touched.
pub fn queues<A, B>(first: u32, second: u32) -> io::Result<(Queue<A>, Queue<B>)> {
    const { assert!(align_of::<A>() <= ALIGNMENT && align_of::<B>() <= ALIGNMENT) };
    fn within<V>(mapping: &Arc<MmapRaw>, at: usize, len: usize) -> Queue<V> {
        let first = mapping.as_mut_ptr().wrapping_add(at).cast();
        let slots = || Slots { first, len, _mapping: Some(mapping.clone()) };
        (
            Producer { slots: slots(), position: 0, ids: () },
            Consumer { slots: slots(), current: first },
        )
    }
    let (first, second) = (first.max(1) as usize, second.max(1) as usize);
    let between = (first * size_of::<Slot<A>>()).next_multiple_of(ALIGNMENT);
    let mapping = MmapOptions::new().len(between + second * size_of::<Slot<B>>()).map_anon()?;
    let mapping = Arc::new(MmapRaw::from(mapping));
    Ok((within(&mapping, 0, first), within(&mapping, between, second)))
}

/// The end that adds values. `Ids` is `Words` if it also keeps a table of their ids.
pub struct Producer<V, Ids = ()> {
    slots: Slots<V>,
    /// Always below `slots.len`.
    position: usize,
    ids: Ids,
}

impl<V, Ids> Producer<V, Ids> {
    /// The next slot, unless the queue is full.
    #[inline]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, V, Ids>> {
        let (slot, mut next) = (self.slots.first.wrapping_add(self.position), self.position + 1);
        if next == self.slots.len {
            cold_path();
            next = 0;
        }
        // SAFETY: the slot is one of `len`.
        (!unsafe { is_full(slot) }).then_some(Vacancy { slot, next, end: self })
    }

    /// The number of values in the queue. They fill the slots just behind the producer's, so a
    /// binary search finds them.
    pub fn waiting(&self) -> usize {
        let (mut low, mut high) = (0, self.slots.len);
        while low < high {
            let middle = low.midpoint(high);
            if self.slots.is_full(self.position + middle) {
                high = middle
            } else {
                low = middle + 1
            }
        }
        self.slots.len - low
    }

    /// Goes back to the first slot, as the consumer must once it has emptied the queue.
    pub fn rewind(&mut self) {
        self.position = 0;
    }

    /// Adds a table of ids, with a word for each slot.
    pub fn with_ids(self, ids: Words) -> Producer<V, Words> {
        assert!(ids.all().len() >= self.slots.len);
        Producer { slots: self.slots, position: self.position, ids }
    }
}

/// An empty slot.
pub struct Vacancy<'a, V, Ids> {
    slot: *mut Slot<V>,
    next: usize,
    end: &'a mut Producer<V, Ids>,
}

impl<V> Vacancy<'_, V, Words> {
    /// Stores the value's id in the table, at the position that follows this slot.
    #[inline]
    pub fn store_id(&self, id: u64) {
        // SAFETY: `next` is below the number of slots, and `with_ids` checked the table's length.
        unsafe { self.end.ids.all().get_unchecked(self.next) }.store(id, Relaxed);
    }
}

impl<'a, V, Ids> Vacancy<'a, V, Ids> {
    /// Puts in a value, which the consumer does not see yet.
    #[inline]
    pub fn stage(self, value: V) -> Staged<'a, V> {
        self.end.position = self.next;
        // SAFETY: the slot is empty, so it is the one producer's until the flag is set.
        unsafe {
            (*self.slot).next = self.next as u32;
            Staged { value: (*self.slot).value.write(value), full: &(*self.slot).full }
        }
    }

    #[inline]
    pub fn fill(self, value: V) {
        self.stage(value).publish(|_| {});
    }
}

/// A value that is in its slot, but that the consumer cannot see yet.
pub struct Staged<'a, V> {
    value: *mut V,
    full: &'a AtomicBool,
}

impl<V> Staged<'_, V> {
    #[inline]
    pub fn publish(self, last_change: impl FnOnce(&mut V)) {
        // SAFETY: `stage` wrote it, and the flag is still clear.
        last_change(unsafe { &mut *self.value });
        self.full.store(true, Release);
    }
}

/// The end that takes values. Dropping it drops the values in the queue.
pub struct Consumer<V> {
    slots: Slots<V>,
    /// Always one of the slots. A pointer costs a poll one instruction less than an index.
    current: *mut Slot<V>,
}

// SAFETY: `current` points into `slots`, which is `Send`.
unsafe impl<V: Send> Send for Consumer<V> {}

/// The end of a queue that never holds anything.
impl<V> Default for Consumer<V> {
    fn default() -> Self {
        // Nothing but the flag of an empty slot is ever touched.
        static NEVER_FULL: AtomicBool = AtomicBool::new(false);
        let first = NEVER_FULL.as_ptr().cast();
        Self { slots: Slots { first, len: 1, _mapping: None }, current: first }
    }
}

impl<V> Consumer<V> {
    /// The oldest value.
    #[inline]
    pub fn oldest(&mut self) -> Option<Oldest<'_, V>> {
        let slot = self.current;
        // SAFETY: the slot is one of `len`.
        if !unsafe { is_full(slot) } {
            return None;
        }
        // SAFETY: it is full, so it is the one consumer's, and holds a position below `len`.
        let next = unsafe { (*slot).next } as usize;
        Some(Oldest { slot, next, end: self })
    }

    #[inline]
    pub fn pop(&mut self) -> Option<V> {
        Some(self.oldest()?.take())
    }

    fn position(&self) -> usize {
        (self.current.addr() - self.slots.first.addr()) / size_of::<Slot<V>>()
    }

    /// The number of values to take in order to reach `position`, if the queue holds that many.
    pub fn distance_to(&self, position: usize) -> Option<usize> {
        let distance = (position + self.slots.len - self.position()) % self.slots.len;
        (position < self.slots.len && self.holds(distance)).then_some(distance)
    }

    /// Whether the queue holds at least `count` values.
    pub fn holds(&self, count: usize) -> bool {
        count == 0 || count <= self.slots.len && self.slots.is_full(self.position() + count - 1)
    }

    /// Goes back to the first slot.
    pub fn rewind(&mut self) {
        self.current = self.slots.first;
    }
}

impl<V> Drop for Consumer<V> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

/// A value that is still in its slot.
pub struct Oldest<'a, V> {
    slot: *mut Slot<V>,
    next: usize,
    end: &'a mut Consumer<V>,
}

impl<V> Oldest<'_, V> {
    pub fn get(&self) -> &V {
        // SAFETY: the slot is full, so it is the one consumer's.
        unsafe { (*self.slot).value.assume_init_ref() }
    }

    /// How many values will have been taken with this one, modulo the number of slots.
    pub fn next_position(&self) -> usize {
        self.next
    }

    #[inline(always)]
    pub fn take(self) -> V {
        self.end.current = self.end.slots.first.wrapping_add(self.next);
        // SAFETY: as in `get`. Clearing the flag gives the slot back, so the value moves once.
        unsafe {
            let value = (*self.slot).value.assume_init_read();
            (*self.slot).full.store(false, Release);
            value
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_count_what_waits_at_every_position() {
        let ((mut producer, mut consumer), _) = queues::<_, ()>(5, 0).unwrap();
        for count in (0..=5).cycle().take(40).chain([3, 4, 5, 5, 1, 5]) {
            (0..count).for_each(|value| producer.vacancy().unwrap().fill(value));
            assert_eq!((producer.waiting(), producer.vacancy().is_none()), (count, count == 5));
            assert!(consumer.holds(count) && !consumer.holds(count + 1));
            assert!(std::iter::from_fn(|| consumer.pop()).eq(0..count));
        }
    }

    #[test]
    fn values_cross_threads_in_order_and_are_dropped_once() {
        let (_, (mut producer, mut consumer)) = queues::<(), _>(0, 64).unwrap();
        let counted = Arc::new(());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..2003 {
                    while producer.vacancy().is_none() {
                        std::thread::yield_now();
                    }
                    producer.vacancy().unwrap().fill((number, counted.clone()));
                }
            });
            for number in 0..2000 {
                while !consumer.holds(1) {
                    std::thread::yield_now();
                }
                assert_eq!(consumer.pop().unwrap().0, number);
            }
        });
        assert_eq!(Arc::strong_count(&counted), 4);
        drop(consumer);
        assert_eq!(Arc::strong_count(&counted), 1);
    }
}
