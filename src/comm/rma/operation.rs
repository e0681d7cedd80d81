//! The encoding of small one-sided operations, and how the target applies them.
//!
//! An operation is a header word, a tag if it fetches, and its operands padded to words.

use super::{Element, Op};
use crate::Region;
use crate::comm::Failure;
use bitfield_struct::bitfield;
use zerocopy::{FromBytes, IntoBytes};

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RmaOpcode {
    /// Combines its operands with the target's elements: a put or an accumulate.
    Update,
    /// Fetches as many bytes as its one operand says.
    Get,
    /// As `Update` on one element, and fetches what was there.
    FetchAndOp,
    /// Stores its second operand if the element equals its first, and fetches what was there.
    CompareAndSwap,
}

impl RmaOpcode {
    const fn into_bits(self) -> u8 {
        self as u8
    }

    const fn from_bits(bits: u8) -> Self {
        [Self::Update, Self::Get, Self::FetchAndOp, Self::CompareAndSwap][bits as usize % 4]
    }
}

/// An operation's header. It is never zero.
#[bitfield(u64)]
pub struct Operation {
    /// The operation's length in words, including this header.
    #[bits(12)]
    pub words: usize,
    /// What it does.
    #[bits(2)]
    pub opcode: RmaOpcode,
    /// The index of its [`Op`].
    #[bits(4)]
    pub op: usize,
    /// Whether more parts of the same put, get or accumulate follow. Counters count only the last.
    pub is_part: bool,
    /// Bytes of padding after its operands.
    #[bits(3)]
    pub padding: usize,
    /// The first byte of the window that it touches.
    #[bits(42)]
    pub offset: usize,
}

impl Operation {
    /// The size of the largest window, in bytes.
    pub const MAX_BYTES: usize = (1 << Self::OFFSET_BITS) - 1;

    /// The header for `bytes` of operands.
    #[inline]
    pub fn of(opcode: RmaOpcode, op: Op, offset: usize, bytes: usize) -> Self {
        let words = 1 + usize::from(opcode != RmaOpcode::Update) + bytes.div_ceil(8);
        assert!(words >> Self::WORDS_BITS == 0 && offset as u64 >> Self::OFFSET_BITS == 0);
        // The generated setters are not inlined into other crates, which costs a third of the rate of puts.
        Self(
            (words as u64) << Self::WORDS_OFFSET
                | u64::from(opcode.into_bits()) << Self::OPCODE_OFFSET
                | (op as u64) << Self::OP_OFFSET
                | (bytes.wrapping_neg() as u64 % 8) << Self::PADDING_OFFSET
                | (offset as u64) << Self::OFFSET_OFFSET,
        )
    }
}

/// How many operations a fragment has completed at the target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Served {
    pub writes: u32,
    pub reads: u32,
}

/// Sends a tag and the fetched bytes back to the origin.
pub type Reply<'a> = &'a mut dyn FnMut([u8; 8], &[u8]) -> Result<(), Failure>;

/// [`apply`] for one element type.
pub type Apply = fn(&Region, &[u8], usize, Reply<'_>) -> Result<Served, Failure>;

const MALFORMED: Failure = Failure::Protocol("a malformed operation on a window");

#[inline]
fn check<T>(memory: &Region, offset: usize, bytes: usize) -> Result<(), Failure> {
    let is_whole = (offset | bytes).is_multiple_of(size_of::<T>());
    if is_whole && bytes <= memory.len() && offset <= memory.len() - bytes {
        return Ok(());
    }
    Err(Failure::Protocol("an operation outside a window"))
}

#[inline]
fn load<T: Element>(memory: &Region, offset: usize) -> T {
    let mut value = T::default();
    memory.read(offset, value.as_mut_bytes());
    value
}

/// Applies a fragment to a window of `T`, allowing gets of up to `max_fetched` bytes. The engine's
/// lock makes each element's update atomic.
pub fn apply<T: Element>(
    memory: &Region,
    mut operations: &[u8],
    max_fetched: usize,
    reply: Reply<'_>,
) -> Result<Served, Failure> {
    let mut served = Served::default();
    while let Some((header, rest)) = operations.split_first_chunk() {
        let header = Operation::from_bits(u64::from_ne_bytes(*header));
        let (offset, counts) = (header.offset(), u32::from(!header.is_part()));
        let size = header.words().wrapping_sub(1).wrapping_mul(8);
        let Some((body, later)) = rest.split_at_checked(size) else { return Err(MALFORMED) };
        let body = body.get(..size.wrapping_sub(header.padding()));
        let (Some(body), Some(&op)) = (body, Op::ALL.get(header.op())) else {
            return Err(MALFORMED);
        };
        operations = later;
        if header.opcode() != RmaOpcode::Update {
            fetch::<T>(memory, header, op, body, max_fetched, reply)?;
            match header.opcode() {
                RmaOpcode::Get => served.reads += counts,
                _ => served.writes += counts,
            }
            continue;
        }
        match T::read_from_bytes(body) {
            Ok(operand) => {
                check::<T>(memory, offset, size_of::<T>())?;
                let value = match op {
                    Op::Replace => operand,
                    Op::Sum => load::<T>(memory, offset).combine(Op::Sum, operand),
                    _ => load::<T>(memory, offset).combine(op, operand),
                };
                memory.write(offset, value.as_bytes());
            }
            Err(_) => update_many::<T>(memory, offset, op, body)?,
        }
        served.writes += counts;
    }
    if operations.is_empty() { Ok(served) } else { Err(MALFORMED) }
}

#[inline(never)]
fn update_many<T: Element>(
    memory: &Region,
    offset: usize,
    op: Op,
    operands: &[u8],
) -> Result<(), Failure> {
    const RUN: usize = 128;
    check::<T>(memory, offset, operands.len())?;
    if op == Op::Replace {
        memory.write(offset, operands);
        return Ok(());
    }
    let (mut values, mut given, step) =
        ([T::default(); RUN], [T::default(); RUN], RUN * size_of::<T>());
    for (at, operands) in (offset..).step_by(step).zip(operands.chunks(step)) {
        let values = &mut values[..operands.len() / size_of::<T>()];
        memory.read(at, values.as_mut_bytes());
        given.as_mut_bytes()[..operands.len()].copy_from_slice(operands);
        for (value, &operand) in values.iter_mut().zip(&given) {
            *value = value.combine(op, operand);
        }
        memory.write(at, values.as_bytes());
    }
    Ok(())
}

#[inline(never)]
fn fetch<T: Element>(
    memory: &Region,
    header: Operation,
    op: Op,
    body: &[u8],
    max_fetched: usize,
    reply: Reply<'_>,
) -> Result<(), Failure> {
    let offset = header.offset();
    let (&tag, operands) = body.split_first_chunk().ok_or(MALFORMED)?;
    if header.opcode() == RmaOpcode::Get {
        let length = operands.try_into().map(u64::from_ne_bytes).map_err(|_| MALFORMED)? as usize;
        check::<T>(memory, offset, length)?;
        let mut bytes =
            if length <= max_fetched { vec![0; length] } else { return Err(MALFORMED) };
        memory.read(offset, &mut bytes);
        return reply(tag, &bytes);
    }
    check::<T>(memory, offset, size_of::<T>())?;
    let before = load::<T>(memory, offset);
    let after = match header.opcode() {
        RmaOpcode::FetchAndOp => {
            before.combine(op, T::read_from_bytes(operands).map_err(|_| MALFORMED)?)
        }
        _ => {
            let [expected, new] = <[T; 2]>::read_from_bytes(operands).map_err(|_| MALFORMED)?;
            if before.as_bytes() == expected.as_bytes() { new } else { before }
        }
    };
    // An atomic that changes nothing must not store, or it could undo the program's own store.
    if after.as_bytes() != before.as_bytes() {
        memory.write(offset, after.as_bytes());
    }
    reply(tag, before.as_bytes())
}
