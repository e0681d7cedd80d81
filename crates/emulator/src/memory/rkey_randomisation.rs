//! Keys that are hard to guess, for a device that faces a network.
//!
//! All of a key is random but the low byte of its index. That counts up as ever, so that keys
//! spread over the [cache](crate::memory::key_cache) just as they do without an address.

use bnxt_re_backend::Key;
use bnxt_re_os::secret;
use std::collections::BTreeMap;

/// Which place in the key table each index stands for.
#[derive(Debug, Default)]
pub struct RkeyRandomisation {
    places: BTreeMap<usize, usize>,
    /// Each place's index, and the one before, by which a stale key is still known for one.
    indices: Vec<[usize; 2]>,
}

impl RkeyRandomisation {
    pub fn place(&self, key: Key) -> Option<usize> {
        self.places.get(&key.index()).copied()
    }

    /// A new key for a place.
    pub fn draw(&mut self, place: usize) -> Key {
        let key = loop {
            let key = Key(secret() as u32 & !0xff00 | u32::from(place as u8) << 8);
            if key.index() != 0 && self.place(key).is_none() {
                break key;
            }
        };
        self.indices.resize(self.indices.len().max(place + 1), [0; 2]);
        let [last, before] = self.indices[place];
        self.indices[place] = [key.index(), last];
        self.places.remove(&before);
        self.places.insert(key.index(), place);
        key
    }
}
