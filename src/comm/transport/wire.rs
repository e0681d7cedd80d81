//! The wire format. A fragment is records, each padded to whole words, and then a trailer.
//! Everything is little-endian.

use super::Notice;
use crate::RemoteAddress;
use crate::comm::Failure;
use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

/// The size of a record's head, and of a trailer.
pub const WORD: usize = 8;
/// No [`Control`] is longer.
pub const CONTROL_BYTES: usize = 40;

/// A fragment's last word, which a device that has a ring stores last.
#[bitfield(u64)]
pub struct Trailer {
    /// The fragment's position in the stream, across all paths. A bare credit update has none.
    #[bits(27)]
    pub sequence: u32,
    /// Credits returned for the eager connection.
    #[bits(7)]
    pub eager: u8,
    /// Credits returned for the maximum-size connection.
    #[bits(7)]
    pub max: u8,
    /// Credits returned for the ring.
    #[bits(7)]
    pub ring: u8,
    /// In a ring, the words of records before the trailer.
    #[bits(13)]
    pub words: u16,
    /// In a ring, a number that tells this fragment from the slot's previous one.
    #[bits(3)]
    pub lap: u8,
}

impl Trailer {
    /// The sequence number of the fragment with this index.
    pub fn sequence_of(count: u64) -> u32 {
        (count % (1 << Self::SEQUENCE_BITS)) as u32
    }
}

/// Separates the program's messages, the collective calls and each window, like an MPI context id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Context(pub u32);

impl Context {
    /// The program's own messages.
    pub const PROGRAM: Self = Self(0);
    /// The job's collective calls.
    pub const JOB: Self = Self(1);
    /// The abort of all collective calls, including the windows'.
    pub const ABORT: Self = Self(2);

    /// The context of the job's `number`th window.
    pub fn of_window(number: u32) -> Self {
        Self(3 + number % ((1 << Head::CONTEXT_BITS) - 3))
    }
}

/// What a record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(u8);

impl Kind {
    /// A whole message.
    pub const MESSAGE: Self = Self(1);
    /// A [`Control`].
    pub const CONTROL: Self = Self(2);
    /// Operations on a window.
    pub const OPERATIONS: Self = Self(3);
    /// A tag, and the data that an operation on a window fetched.
    pub const REPLY: Self = Self(4);
    /// The length of a message, and its next bytes.
    pub const PART: Self = Self(5);
    /// The id of a large message that has no registered destination, and its next bytes.
    pub const RENDEZVOUS_DATA: Self = Self(6);
}

#[bitfield(u64)]
struct Head {
    kind: u8,
    #[bits(24)]
    context: u32,
    length: u32,
}

/// A control record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)] // The variants' docs say what the fields are.
pub enum Control {
    /// The next message has `length` bytes, and needs a destination.
    RendezvousRequest { id: u32, length: u64 },
    /// The message `id` can be written to `at`.
    RendezvousReply { id: u32, at: RemoteAddress },
    /// The message `id` has been written.
    RendezvousDone { id: u32 },
    /// The program has received messages with this total charge.
    Consumed(u64),
    /// The receiver is polling the ring at this address.
    RingOpen(RemoteAddress),
    /// The receiver asks the sender to stop writing to the ring.
    RingClose,
    /// The sender will write no more to the ring.
    RingClosed,
    /// Ends the stream, of which this side has accepted `taken` fragments. Unless `is_final`, a new
    /// stream may follow.
    Disconnect { taken: u64, is_final: bool },
    /// A notice for the window that the record's context names.
    Window(Notice),
    /// No destination could be registered for the message `id`, so it must come in fragments.
    RendezvousUnregistered { id: u32 },
}

impl Control {
    /// Serialises the record into `room`.
    pub fn encode(self, room: &mut [u8; CONTROL_BYTES]) -> &[u8] {
        postcard::to_slice(&self, room).expect("every control record fits")
    }

    /// The reverse of [`Self::encode`].
    pub fn decode(bytes: &[u8]) -> Result<Self, Failure> {
        postcard::from_bytes(bytes).map_err(|_| Failure::Protocol("a malformed control record"))
    }
}

/// One record of a fragment.
#[derive(Clone, Copy, Debug)]
pub struct WireRecord<'a> {
    /// What it holds.
    pub kind: Kind,
    /// Which messages or window it belongs to.
    pub context: Context,
    /// The bytes in its body.
    pub length: usize,
    /// Its body, and all that follows in the fragment.
    pub rest: &'a [u8],
}

impl<'a> WireRecord<'a> {
    /// The size of a record whose body has `length` bytes.
    pub fn size(length: usize) -> usize {
        WORD + length.next_multiple_of(WORD)
    }

    /// Writes a record whose body is `first` and then `second`. `room` must have its
    /// [size](Self::size).
    #[inline(always)]
    pub fn write(room: &mut [u8], kind: Kind, context: Context, first: &[u8], second: &[u8]) {
        let length = first.len() + second.len();
        let head = Head::new().with_kind(kind.0).with_context(context.0).with_length(length as u32);
        // Padding must not show what the buffer held before.
        let end = room.len();
        room[end - WORD..].fill(0);
        room[..WORD].copy_from_slice(&head.into_bits().to_le_bytes());
        room[WORD..][..first.len()].copy_from_slice(first);
        room[WORD + first.len()..][..second.len()].copy_from_slice(second);
    }

    /// Decodes a record's first word into its kind, context and length.
    #[inline]
    pub fn head(word: u64) -> (Kind, Context, usize) {
        let head = Head::from_bits(word);
        (Kind(head.kind()), Context(head.context()), head.length() as usize)
    }

    /// Takes the first record off `records`.
    #[inline]
    pub fn take(records: &mut &'a [u8]) -> Result<Self, Failure> {
        const CUT: Failure = Failure::Protocol("a record that is cut short");
        let Some((head, rest)) = records.split_first_chunk() else { return Err(CUT) };
        let (kind, context, length) = Self::head(u64::from_le_bytes(*head));
        let Some(later) = rest.get(length.next_multiple_of(WORD)..) else { return Err(CUT) };
        *records = later;
        Ok(Self { kind, context, length, rest })
    }

    /// Its body.
    pub fn body(self) -> &'a [u8] {
        &self.rest[..self.length]
    }
}
