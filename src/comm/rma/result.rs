//! The result of a get or an atomic, which is built in place as its bytes arrive.

use super::Element;
use std::any::Any;
use zerocopy::{FromBytes, IntoBytes};

/// A value that arrives as bytes, in order.
pub trait Fetched: Any + Send {
    /// Appends the next bytes. Fails unless they are whole elements.
    fn append(&mut self, bytes: &[u8]) -> Option<()>;
}

impl<T: Element> Fetched for T {
    fn append(&mut self, bytes: &[u8]) -> Option<()> {
        T::read_from_bytes(bytes).map(|value| *self = value).ok()
    }
}

impl<T: Element> Fetched for Vec<T> {
    fn append(&mut self, bytes: &[u8]) -> Option<()> {
        if let Ok(aligned) = <[T]>::ref_from_bytes(bytes) {
            self.extend_from_slice(aligned);
            return Some(());
        }
        let (start, count) = (self.len(), bytes.len() / size_of::<T>());
        self.resize(start + count, T::default());
        let room = self[start..].as_mut_bytes();
        (room.len() == bytes.len()).then(|| room.copy_from_slice(bytes))
    }
}
