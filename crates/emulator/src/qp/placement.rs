//! An engine's CQs and SRQs. One needs a lock only if another engine uses it too.

use bnxt_re_os::sync::{Mutex, lock};
use std::sync::Arc;

#[derive(Default)]
pub enum Placed<T> {
    #[default]
    Absent,
    Own(T),
    Shared(Arc<Mutex<T>>),
}

/// An engine's objects of one kind, by their number in the device.
pub struct Placements<T>(Vec<Placed<T>>);

impl<T> Default for Placements<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Placements<T> {
    #[inline(always)]
    pub fn with<R>(&mut self, id: u32, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut guard;
        let object = match self.0.get_mut(id as usize)? {
            Placed::Own(object) => object,
            Placed::Shared(shared) => {
                std::hint::cold_path();
                guard = lock(shared);
                &mut *guard
            }
            Placed::Absent => return None,
        };
        Some(act(object))
    }

    pub fn set(&mut self, id: u32, placed: Placed<T>) {
        if self.0.len() <= id as usize {
            self.0.resize_with(id as usize + 1, Placed::default);
        }
        self.0[id as usize] = placed;
    }

    /// Puts the object behind a lock, and gives a reference to it for another engine.
    pub fn share(&mut self, id: u32) -> Placed<T> {
        let shared = match std::mem::take(&mut self.0[id as usize]) {
            Placed::Absent => return Placed::Absent,
            Placed::Own(object) => Arc::new(Mutex::new(object)),
            Placed::Shared(shared) => shared,
        };
        self.0[id as usize] = Placed::Shared(shared.clone());
        Placed::Shared(shared)
    }
}
