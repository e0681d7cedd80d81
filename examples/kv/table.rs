//! What the server and its clients agree on: the table's layout, and the messages.
//!
//! A key hashes to a bucket, and stays in one of that bucket's slots for good. A READ may overlap
//! the server's write, and then gets any mix of old and new bytes, so each slot has a checksum.
//!
//! | A slot's bytes | Hold |
//! | --- | --- |
//! | 0 to 7 | The checksum of the rest |
//! | 8, 9 | The lengths of the key and of the value. An empty slot has no key |
//! | 10 on | The key, the value, and zeros |

use bnxt_re::RemoteAddress;
use std::io::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

/// A client's private data. A server rejects any other, and answers with its own.
pub const PROTOCOL: &[u8] = b"kv/1\0";
/// The private data with which a server rejects a client beyond its limit.
pub const BUSY: &[u8] = b"too many clients";
pub const SLOT_BYTES: usize = 256;
pub const BUCKET_BYTES: usize = 8 * SLOT_BYTES;
/// The most bytes of a key and its value together.
pub const MAX_ENTRY: usize = SLOT_BYTES - 10;

// A PUT is a slot, and its reply is one of these bytes.
pub const STORED: u8 = 0;
pub const FULL: u8 = 1;
pub const MALFORMED: u8 = 2;

pub fn encode(key: &[u8], value: &[u8]) -> Result<[u8; SLOT_BYTES]> {
    if key.is_empty() || key.len() + value.len() > MAX_ENTRY {
        let reason = format!("a key has at least 1 byte, and at most {MAX_ENTRY} with its value");
        return Err(Error::new(ErrorKind::InvalidInput, reason));
    }
    Ok(seal(&[&[key.len() as u8, value.len() as u8], key, value].concat()))
}

pub fn empty_slot() -> [u8; SLOT_BYTES] {
    seal(&[])
}

fn seal(contents: &[u8]) -> [u8; SLOT_BYTES] {
    let mut slot = [0; SLOT_BYTES];
    let (checksum, rest) = slot.split_at_mut(8);
    rest[..contents.len()].copy_from_slice(contents);
    checksum.copy_from_slice(&xxh3_64(rest).to_le_bytes());
    slot
}

/// A slot's key and value, unless it is torn or malformed.
pub fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let (checksum, rest) = slot.split_first_chunk().filter(|_| slot.len() == SLOT_BYTES)?;
    let (&[key_len, value_len], entry) = rest.split_first_chunk()?;
    let (key, tail) = entry.split_at_checked(key_len.into())?;
    let value = tail.get(..value_len.into())?;
    (u64::from_le_bytes(*checksum) == xxh3_64(rest)).then_some((key, value))
}

/// What a copy of a bucket says about a key.
#[derive(Debug, PartialEq)]
pub enum Lookup<'a> {
    Found(&'a [u8]),
    Absent,
    /// The key may be in a slot that was being written.
    Torn,
}

pub fn look_up<'a>(bucket: &'a [u8], wanted: &[u8]) -> Lookup<'a> {
    let mut outcome = Lookup::Absent;
    for slot in bucket.chunks(SLOT_BYTES) {
        match decode(slot) {
            Some((key, value)) if key == wanted && !key.is_empty() => return Lookup::Found(value),
            Some(_) => {}
            None => outcome = Lookup::Torn,
        }
    }
    outcome
}

/// Where a table is. It is the server's private data.
#[derive(Clone, Copy)]
pub struct Layout {
    pub start: RemoteAddress,
    pub buckets: u32,
}

impl Layout {
    pub fn to_bytes(self) -> Vec<u8> {
        [&self.start.to_bytes()[..], &self.buckets.to_be_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (start, rest) = bytes.split_first_chunk()?;
        let buckets = u32::from_be_bytes(*rest.first_chunk()?);
        (buckets != 0).then(|| Self { start: RemoteAddress::from_bytes(*start), buckets })
    }

    /// The offset of a key's bucket.
    pub fn bucket_of(self, key: &[u8]) -> usize {
        (xxh3_64(key) % u64::from(self.buckets)) as usize * BUCKET_BYTES
    }
}
