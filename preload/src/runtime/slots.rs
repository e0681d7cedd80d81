//! A lock-free map from pointers to values, which a `fork` child can use whatever its parent's
//! other threads were doing. Slots are reused and never freed.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

pub struct Slots<K, V>(AtomicPtr<Slot<K, V>>);

struct Slot<K, V> {
    /// Null while the slot is free.
    key: AtomicPtr<K>,
    value: V,
    next: AtomicPtr<Self>,
}

impl<K: 'static, V: Default + Sync + 'static> Slots<K, V> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    fn slots(&self) -> impl Iterator<Item = &'static Slot<K, V>> {
        // SAFETY: each link is null or a leaked slot.
        let follow = |link: &AtomicPtr<Slot<K, V>>| unsafe { link.load(SeqCst).as_ref() };
        std::iter::successors(follow(&self.0), move |slot| follow(&slot.next))
    }

    fn replace(&self, old: *mut K, new: *mut K) -> Option<&'static Slot<K, V>> {
        self.slots().find(|slot| slot.key.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }

    #[inline]
    pub fn get(&self, key: *mut K) -> Option<&'static V> {
        self.slots().find(|it| it.key.load(SeqCst) == key && !key.is_null()).map(|it| &it.value)
    }

    /// Gives `key` a slot. A reused slot still has its last value.
    pub fn insert(&self, key: *mut K) -> &'static V {
        let add = || {
            let (value, next) = Default::default();
            let slot: &Slot<K, V> = Box::leak(Box::new(Slot { key: key.into(), value, next }));
            let _ = self.0.fetch_update(SeqCst, SeqCst, |first| {
                slot.next.store(first, SeqCst);
                Some(std::ptr::from_ref(slot).cast_mut())
            });
            slot
        };
        &self.replace(null_mut(), key).unwrap_or_else(add).value
    }

    pub fn remove(&self, key: *mut K) {
        self.replace(key, null_mut());
    }

    /// Removes and yields every key.
    pub fn drain(&self) -> impl Iterator<Item = *mut K> {
        self.slots().map(|slot| slot.key.swap(null_mut(), SeqCst)).filter(|key| !key.is_null())
    }
}
