//! The slots of a direct-mapped cache, which other threads can invalidate without a lock.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Wider than any tag.
const INVALID: u64 = u64::MAX;

struct Slot<T> {
    /// The slot has a value whenever this is not [`INVALID`].
    tag: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: only the one `TaggedSlots` touches a value, by the rules of its own borrows.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// `N` slots, each with one value and its tag. An index is taken modulo `N`.
pub struct TaggedSlots<T, const N: usize>(Arc<[Slot<T>; N]>);

/// Invalidates every slot of a [`TaggedSlots`] from any thread. The values stay allocated until
/// they are replaced or removed.
pub struct Invalidator<T>(Arc<[Slot<T>]>);

impl<T, const N: usize> TaggedSlots<T, N> {
    /// Empty slots.
    pub fn new() -> Self {
        let empty = |_| Slot { tag: AtomicU64::new(INVALID), value: UnsafeCell::new(None) };
        // Collecting builds them in place, and not on what may be a small stack.
        let slots: Arc<[Slot<T>]> = (0..N).map(empty).collect();
        Self(slots.try_into().unwrap_or_else(|_| unreachable!("there are N")))
    }

    /// A handle through which other threads can invalidate these slots.
    pub fn invalidator(&self) -> Invalidator<T> {
        Invalidator(self.0.clone())
    }

    /// The value at `index`, if it is valid and has this tag.
    #[inline]
    pub fn get(&self, index: usize, tag: u32) -> Option<&T> {
        let slot = &self.0[index % N];
        // SAFETY: a slot with a tag has a value, which changes only under `&mut self`.
        (slot.tag.load(Relaxed) == u64::from(tag))
            .then(|| unsafe { (*slot.value.get()).as_ref().unwrap_unchecked() })
    }

    /// Replaces the value and the tag at `index`.
    pub fn insert(&mut self, index: usize, tag: u32, value: T) {
        let slot = &self.0[index % N];
        // SAFETY: `&mut self` excludes every other reference to a value.
        let _replaced = unsafe { (*slot.value.get()).replace(value) };
        slot.tag.store(tag.into(), Relaxed);
    }

    /// Empties a slot if `picks` accepts its value, even if the slot has been invalidated.
    pub fn remove_if(&mut self, index: usize, picks: impl FnOnce(&T) -> bool) {
        let slot = &self.0[index % N];
        // SAFETY: `&mut self` excludes every other reference to a value.
        let value = unsafe { &mut *slot.value.get() };
        if value.as_ref().is_some_and(picks) {
            slot.tag.store(INVALID, Relaxed);
            *value = None;
        }
    }
}

impl<T, const N: usize> Default for TaggedSlots<T, N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Invalidator<T> {
    /// Makes each look-up miss until its slot is filled again.
    pub fn invalidate(&self) {
        self.0.iter().for_each(|slot| slot.tag.store(INVALID, Relaxed));
    }
}
