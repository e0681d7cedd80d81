//! A queue that carries each request's record from the posting thread to the polling one.
//!
//! Each slot has its own flag, which says which end owns it. So the ends share no index, and a
//! queue that is kept full costs no more than an empty one.

use crate::retire::SendRecord;
use bnxt_re_backend::SendIds;
use memmap2::{MmapOptions, MmapRaw};
use std::hint::cold_path;
use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

#[repr(C)]
struct Slot<V> {
    /// While this is set, the value is there and only the consumer touches it.
    full: AtomicBool,
    /// The position after this one. It comes with the value, to spare the consumer a test.
    next: u32,
    value: MaybeUninit<V>,
}

/// What each end has.
struct End<V> {
    slots: *mut Slot<V>,
    /// Always below `len`.
    position: usize,
    len: usize,
    _mapping: Option<Arc<MmapRaw>>,
}

// SAFETY: an end moves values between threads, and lends one only through `&mut self`.
unsafe impl<V: Send> Send for End<V> {}
// SAFETY: through `&self` it reads only flags.
unsafe impl<V: Send> Sync for End<V> {}

impl<V> End<V> {
    #[inline(always)]
    fn slot(&self) -> *mut Slot<V> {
        self.slots.wrapping_add(self.position)
    }

    /// Whether the slot `ahead` of this end's is full.
    fn is_full(&self, ahead: usize) -> bool {
        // SAFETY: the slot is one of `len`.
        unsafe { is_full(self.slots.wrapping_add((self.position + ahead) % self.len)) }
    }

    #[inline(always)]
    fn next_position(&self) -> usize {
        if self.position + 1 == self.len {
            cold_path();
            return 0;
        }
        self.position + 1
    }
}

/// Acquires what the other end did to the value before it changed the flag.
///
/// # Safety
/// The slot's flag must be valid.
#[inline(always)]
unsafe fn is_full<V>(slot: *const Slot<V>) -> bool {
    // SAFETY: as the caller promises. The flag is the slot's first field.
    unsafe { &*slot.cast::<AtomicBool>() }.load(Acquire)
}

/// Queues that start at multiples of this many bytes share no pair of cache lines.
pub const APART: usize = 128;

/// The two ends of a queue.
pub type Queue<V> = (Producer<V>, Consumer<V>);

/// Two queues in one mapping, of at least one slot each. Their pages are committed when touched.
pub fn queues<A, B>(first: u32, second: u32) -> io::Result<(Queue<A>, Queue<B>)> {
    const { assert!(align_of::<A>() <= APART && align_of::<B>() <= APART) };
    fn within<V>(mapping: &Arc<MmapRaw>, at: usize, len: usize) -> Queue<V> {
        let slots = mapping.as_mut_ptr().wrapping_add(at).cast();
        let end = || End { slots, position: 0, len, _mapping: Some(mapping.clone()) };
        (Producer(end()), Consumer(end()))
    }
    let (first, second) = (first.max(1) as usize, second.max(1) as usize);
    let between = (first * size_of::<Slot<A>>()).next_multiple_of(APART);
    let mapping = MmapOptions::new().len(between + second * size_of::<Slot<B>>()).map_anon()?;
    let mapping = Arc::new(MmapRaw::from(mapping));
    Ok((within(&mapping, 0, first), within(&mapping, between, second)))
}

/// The end that adds values.
pub struct Producer<V>(End<V>);

impl<V> Producer<V> {
    /// The next slot, unless the queue is full.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, V>> {
        let (slot, next) = (self.0.slot(), self.0.next_position());
        // SAFETY: the slot is one of `len`.
        (!unsafe { is_full(slot) }).then_some(Vacancy { slot, next, end: &mut self.0 })
    }

    /// How many values wait. They are in the slots just behind this end's.
    pub fn waiting(&self) -> usize {
        let (mut low, mut high) = (0, self.0.len);
        while low < high {
            let middle = low.midpoint(high);
            if self.0.is_full(middle) { high = middle } else { low = middle + 1 }
        }
        self.0.len - low
    }

    /// Goes back to the first slot, as the consumer must once it has emptied the queue.
    pub fn rewind(&mut self) {
        self.0.position = 0;
    }
}

impl<T> Producer<SendRecord<T>> {
    /// A view of the ids, for the device that this queue's requests go to.
    pub fn ids(&self) -> Ids {
        let mapping = self.0._mapping.clone().expect("a producer has a mapping");
        Ids {
            start: self.0.slots.addr() - mapping.as_ptr().addr(),
            mapping,
            len: self.0.len,
            stride: size_of::<Slot<SendRecord<T>>>(),
            offset: offset_of!(Slot<SendRecord<T>>, value) + offset_of!(SendRecord<T>, id),
        }
    }
}

/// The ids in a queue of send records, whatever their tokens.
///
/// The device must ask only about a request that it has yet to finish: the producer may be writing
/// any other slot.
pub struct Ids {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
    stride: usize,
    offset: usize,
}

impl SendIds for Ids {
    fn id(&self, index: u32) -> Option<u64> {
        let slot =
            self.mapping.as_mut_ptr().wrapping_add(self.start + index as usize * self.stride);
        // SAFETY: the slot is one of `len`, and starts with its flag. A full one has an aligned
        // id, which is not written again while the device may ask for it.
        unsafe {
            ((index as usize) < self.len && is_full(slot.cast::<Slot<()>>()))
                .then(|| AtomicU64::from_ptr(slot.add(self.offset).cast()).load(Relaxed))
        }
    }
}

/// An empty slot.
pub struct Vacancy<'a, V> {
    slot: *mut Slot<V>,
    next: usize,
    end: &'a mut End<V>,
}

impl<'a, V> Vacancy<'a, V> {
    /// Puts in a value, which the consumer does not see yet.
    #[inline(always)]
    pub fn stage(self, value: V) -> Staged<'a, V> {
        self.end.position = self.next;
        // SAFETY: the slot is empty, so it is the one producer's until the flag is set.
        unsafe {
            (*self.slot).next = self.next as u32;
            Staged { value: (*self.slot).value.write(value), full: &(*self.slot).full }
        }
    }

    #[inline(always)]
    pub fn fill(self, value: V) {
        self.stage(value).publish(|_| {});
    }
}

/// A value that is in its slot, and still the producer's.
pub struct Staged<'a, V> {
    value: *mut V,
    full: &'a AtomicBool,
}

impl<V> Staged<'_, V> {
    #[inline(always)]
    pub fn publish(self, last_change: impl FnOnce(&mut V)) {
        // SAFETY: `stage` wrote it, and the flag is still clear.
        last_change(unsafe { &mut *self.value });
        self.full.store(true, Release);
    }
}

/// The end that takes values. Dropping it drops those that wait.
pub struct Consumer<V>(End<V>);

/// The end of a queue that never holds anything.
impl<V> Default for Consumer<V> {
    fn default() -> Self {
        // Nothing but the flag of an empty slot is ever touched.
        static NEVER_FULL: AtomicBool = AtomicBool::new(false);
        Self(End { slots: NEVER_FULL.as_ptr().cast(), position: 0, len: 1, _mapping: None })
    }
}

impl<V> Consumer<V> {
    /// The value that has waited longest.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<Oldest<'_, V>> {
        let slot = self.0.slot();
        // SAFETY: the slot is one of `len`.
        if !unsafe { is_full(slot) } {
            return None;
        }
        // SAFETY: it is full, so it is the one consumer's, and holds a position below `len`.
        let next = unsafe { (*slot).next } as usize;
        Some(Oldest { slot, next, end: &mut self.0 })
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<V> {
        Some(self.oldest()?.take())
    }

    /// How many values there are to take before it is at `position`, if that many wait.
    pub fn distance_to(&self, position: usize) -> Option<usize> {
        let distance = (position + self.0.len - self.0.position) % self.0.len;
        (position < self.0.len && self.holds(distance)).then_some(distance)
    }

    /// Whether at least `count` values wait.
    pub fn holds(&self, count: usize) -> bool {
        count == 0 || count <= self.0.len && self.0.is_full(count - 1)
    }

    /// Goes back to the first slot.
    pub fn rewind(&mut self) {
        self.0.position = 0;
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
    end: &'a mut End<V>,
}

impl<V> Oldest<'_, V> {
    #[inline(always)]
    pub fn get(&self) -> &V {
        // SAFETY: the slot is full, so it is the one consumer's.
        unsafe { (*self.slot).value.assume_init_ref() }
    }

    /// How many values will have been taken with this one, modulo the number of slots.
    #[inline(always)]
    pub fn next_position(&self) -> usize {
        self.next
    }

    #[inline(always)]
    pub fn take(self) -> V {
        self.end.position = self.next;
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
