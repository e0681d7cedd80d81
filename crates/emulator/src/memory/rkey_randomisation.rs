//! Keys that are hard to guess, for a device that faces a network.
//!
//! All of a key is random but the low byte of its index. That byte counts up, so that keys spread
//! over the key cache just as they do without an address.

use bnxt_re_backend::Key;
use bnxt_re_os::secret;
use std::collections::BTreeMap;

/// The entry of the key table for each random index.
#[derive(Debug, Default)]
pub struct RkeyRandomisation {
    places: BTreeMap<usize, usize>,
    /// Each entry's index, and its previous one, by which a stale key is still reported as revoked.
    indices: Vec<[usize; 2]>,
}

impl RkeyRandomisation {
    pub fn place(&self, key: Key) -> Option<usize> {
        self.places.get(&key.index()).copied()
    }

    /// A new key for an entry.
    pub fn new_key(&mut self, place: usize) -> Key {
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
