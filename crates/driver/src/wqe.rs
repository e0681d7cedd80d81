//! Checks a send request, and writes its WQE.

use super::opcode::{DataUse, Translation};
use super::{Bind, CompletionOpcode, Payload, SendFlags, SendRequest};
use bnxt_re_backend::{Access, Capabilities, Error, Transport, WindowType};
use bnxt_re_hw::{
    AtomicHeader, BindAccess, BindFlags, BindHeader, HEADER_SLOTS, MAX_MESSAGE, MAX_SGE,
    RdmaHeader, SLOT_BYTES, Sge, UdHeader, WqeControl, WqeFlags, WqeType,
};
use bnxt_re_os::sync::AtomicU64;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

/// The lengths of inline data that two loads and two stores can copy.
pub const SHORT_INLINE: RangeInclusive<usize> = 8..=16;

/// A send queue's limits and flags, against which requests are checked.
pub struct Validator {
    pub(super) max_sge: u32,
    max_inline: u64,
    /// The WQE's flags for each value of a request's.
    flags: [WqeFlags; 8],
}

/// Why a request is refused. Unlike an [`Error`], it costs nothing to make and to ignore.
#[derive(Clone, Copy)]
pub enum Violation {
    Opcode,
    TooManySges,
    InlineTooLong,
    TooLong,
    InlineFetch,
    AtomicShape,
    LocalData,
    NoWindow,
    WindowTooLong,
    FencedDatagram,
    NoAddress,
}

/// The WQE of a request that has passed its checks.
#[derive(Clone, Copy)]
pub struct WqeLayout {
    pub translation: Translation,
    pub transport: Transport,
    pub flags: WqeFlags,
    /// The slots that it fills.
    pub slots: u32,
    pub length: u32,
}

#[inline]
fn require(condition: bool, violation: Violation) -> Result<(), Violation> {
    if !condition {
        std::hint::cold_path();
        return Err(violation);
    }
    Ok(())
}

impl Validator {
    /// The checks for a QP with these limits.
    pub fn new(limits: Capabilities, signal_all: bool) -> Self {
        let flags = std::array::from_fn(|bits| {
            let (asked, mut flags) = (SendFlags::from_bits_retain(bits as u8), WqeFlags::empty());
            flags.set(WqeFlags::FENCE, asked.contains(SendFlags::FENCE));
            flags.set(WqeFlags::SIGNALLED, signal_all || asked.contains(SendFlags::SIGNALLED));
            flags.set(WqeFlags::SOLICITED, asked.contains(SendFlags::SOLICITED));
            flags
        });
        Self { max_sge: limits.max_send_sge, max_inline: limits.max_inline.into(), flags }
    }

    /// Gives the opcode and the length that a valid request's completion will have.
    pub fn validate<T>(
        &self,
        transport: Transport,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<(CompletionOpcode, u32), Error> {
        self.layout(transport, request, data).map(|it| (it.translation.completion, it.length))
    }

    /// As [`Self::validate`] with a limit of one scatter entry, for a fast path. It makes no call.
    #[inline(always)]
    pub fn validate_single<T>(
        &self,
        transport: Transport,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Option<(CompletionOpcode, u32)> {
        let translation = *request.opcode.translate()?;
        let layout = self.check::<true, _>(transport, translation, request, data).ok()?;
        Some((translation.completion, layout.length))
    }

    #[inline]
    pub(super) fn layout<T>(
        &self,
        transport: Transport,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<WqeLayout, Error> {
        (request.opcode.translate().ok_or(Violation::Opcode))
            .and_then(|it| self.check::<false, _>(transport, *it, request, data))
            .map_err(|violation| self.explain(violation, transport, request, data.measure()))
    }

    /// With `FAST`, the limit is one scatter entry, and the caller checks that `max_sge` is not 0.
    #[inline(always)]
    pub(super) fn check<const FAST: bool, T>(
        &self,
        transport: Transport,
        translation: Translation,
        request: &SendRequest,
        data: &impl Payload<T>,
    ) -> Result<WqeLayout, Violation> {
        let ((entries, length), inline) = (data.measure(), data.is_inline());
        require(inline || length <= MAX_MESSAGE.into(), Violation::TooLong)?;
        require(entries <= if FAST { 1 } else { self.max_sge as usize }, Violation::TooManySges)?;
        let data_slots = if inline {
            require(length <= self.max_inline, Violation::InlineTooLong)?;
            if SHORT_INLINE.contains(&(length as usize)) {
                1
            } else {
                (length as u32).div_ceil(SLOT_BYTES)
            }
        } else {
            entries as u32
        };
        let data_use = translation.data_use;
        if transport == Transport::Ud {
            let sends = matches!(translation.kind, WqeType::SEND | WqeType::SEND_WITH_IMM);
            require(sends, Violation::Opcode)?;
            require(!request.flags.contains(SendFlags::FENCE), Violation::FencedDatagram)?;
            require(request.datagram.is_some(), Violation::NoAddress)?;
        } else if data_use == DataUse::Local {
            require(data_slots == 0, Violation::LocalData)?;
            if translation.kind == WqeType::BIND {
                let Some(bind) = &request.bind else { return Err(Violation::NoWindow) };
                require(bind.length <= BindHeader::MAX_LENGTH, Violation::WindowTooLong)?;
            }
        } else if data_use != DataUse::Sends {
            require(!inline, Violation::InlineFetch)?;
            require(
                data_use != DataUse::Atomic || (entries, length) == (1, 8),
                Violation::AtomicShape,
            )?;
        }
        let flags = self.flags[usize::from(request.flags.bits() % 8)];
        let slots = HEADER_SLOTS + data_slots;
        Ok(WqeLayout { translation, transport, flags, slots, length: length as u32 })
    }

    #[cold]
    fn explain(
        &self,
        violation: Violation,
        transport: Transport,
        request: &SendRequest,
        (entries, length): (usize, u64),
    ) -> Error {
        match violation {
            Violation::Opcode => Error::Opcode { opcode: request.opcode.0, transport },
            Violation::TooManySges => Error::TooManySges { given: entries, limit: self.max_sge },
            Violation::InlineTooLong => {
                Error::InlineTooLong { length, limit: self.max_inline as u32 }
            }
            Violation::TooLong => Error::TooLong { length, limit: MAX_MESSAGE },
            Violation::InlineFetch => Error::Malformed("a READ or an atomic cannot be inline"),
            Violation::AtomicShape => Error::AtomicShape { entries, length },
            Violation::LocalData => {
                Error::Malformed("a bind or a local invalidation takes no data")
            }
            Violation::NoWindow => Error::Malformed("a bind needs a window"),
            Violation::WindowTooLong => Error::Limit {
                what: "the window's length",
                asked: request.bind.map_or(0, |bind| bind.length),
                limit: BindHeader::MAX_LENGTH,
            },
            Violation::FencedDatagram => Error::Malformed("a datagram cannot be fenced"),
            Violation::NoAddress => Error::Malformed("a datagram needs an address handle"),
        }
    }
}

impl WqeLayout {
    #[inline]
    pub fn words(&self) -> usize {
        2 * self.slots as usize
    }

    /// Writes the WQE, in [`Self::words`] words, for the request that was checked.
    #[inline(always)]
    pub fn write<T>(&self, wqe: &[AtomicU64], request: &SendRequest, data: &impl Payload<T>) {
        let (head, body) = wqe.split_at(2 * HEADER_SLOTS as usize);
        let (Translation { kind, data_use, .. }, flags) = (self.translation, self.flags);
        let inline = if data.is_inline() { WqeFlags::INLINE } else { WqeFlags::empty() };
        let control =
            WqeControl { kind, flags: flags | inline, size: self.slots as u8, reserved: 0 };
        match (self.transport, data_use) {
            (Transport::Ud, _) => store(head, datagram(control, request, self.length)),
            (_, DataUse::Atomic) => store(head, atomic(control, request)),
            (_, DataUse::Local) => store(head, local(kind, flags, request)),
            _ => store(head, rdma(control, request, self.length)),
        }
        if !data.is_inline() {
            return store_entries(body, data.entries());
        }
        let mut pieces = data.bytes();
        match (pieces.next(), pieces.next()) {
            (Some(whole), None) => store_bytes(body, whole),
            _ => store_joined(body, data.bytes()),
        }
    }
}

/// Stores as many of the words as fit.
#[inline]
pub fn store<const N: usize>(to: &[AtomicU64], words: [u64; N]) {
    for index in 0..N.min(to.len()) {
        to[index].store(words[index], Relaxed);
    }
}

#[inline]
pub fn store_entries(to: &[AtomicU64], entries: impl Iterator<Item = Sge>) {
    for (slot, sge) in to.as_chunks::<2>().0.iter().zip(entries) {
        store(slot, sge.to_words());
    }
}

/// Stores whole words, so that store-to-load forwarding works when the device reads them.
#[inline(always)]
fn store_bytes(to: &[AtomicU64], bytes: &[u8]) {
    if SHORT_INLINE.contains(&bytes.len())
        && let [low, high, ..] = to
    {
        low.store(u64::from_ne_bytes(bytes.as_chunks().0[0]), Relaxed);
        return high.store(last_word(bytes), Relaxed);
    }
    let (words, rest) = bytes.as_chunks();
    for (to, word) in to.iter().zip(words) {
        to.store(u64::from_ne_bytes(*word), Relaxed);
    }
    if !rest.is_empty() {
        to[words.len()].store(last_word(bytes), Relaxed);
    }
}

/// The last word that the bytes reach into, padded with zeros.
#[inline]
fn last_word(bytes: &[u8]) -> u64 {
    let word = match bytes.last_chunk() {
        Some(last) => u64::from_le_bytes(*last) >> (8 * (bytes.len().wrapping_neg() % 8)),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word.to_le()
}

fn store_joined<'a>(to: &[AtomicU64], pieces: impl Iterator<Item = &'a [u8]>) {
    let (mut joined, mut length) = ([0; MAX_SGE * SLOT_BYTES as usize], 0);
    for piece in pieces {
        joined[length..][..piece.len()].copy_from_slice(piece);
        length += piece.len();
    }
    store_bytes(to, &joined[..length]);
}

#[inline]
fn rdma(control: WqeControl, request: &SendRequest, length: u32) -> [u64; 4] {
    let header = RdmaHeader {
        control,
        immediate: request.immediate.into(),
        length: length.into(),
        address: request.address.into(),
        rkey: request.rkey.0.into(),
        ..RdmaHeader::default()
    };
    header.to_words()
}

#[inline]
fn atomic(control: WqeControl, request: &SendRequest) -> [u64; 4] {
    // The hardware reads an addend from the operand. Older software put it in the compare
    // field, so it goes in both.
    let adds = control.kind == WqeType::FETCH_AND_ADD;
    let header = AtomicHeader {
        control,
        rkey: request.rkey.0.into(),
        address: request.address.into(),
        operand: if adds { request.compare_add } else { request.swap }.into(),
        compare: request.compare_add.into(),
    };
    header.to_words()
}

#[inline]
fn local(kind: WqeType, flags: WqeFlags, request: &SendRequest) -> [u64; 4] {
    if let (WqeType::BIND, Some(window)) = (kind, request.bind) {
        return bind(flags, window);
    }
    let control = WqeControl { kind, flags, ..WqeControl::default() };
    RdmaHeader { control, immediate: request.immediate.into(), ..RdmaHeader::default() }.to_words()
}

fn bind(flags: WqeFlags, bind: Bind) -> [u64; 4] {
    let mut access = BindAccess::empty();
    access.set(BindAccess::REMOTE_READ, bind.access.contains(Access::REMOTE_READ));
    access.set(BindAccess::REMOTE_WRITE, bind.access.contains(Access::REMOTE_WRITE));
    access.set(BindAccess::REMOTE_ATOMIC, bind.access.contains(Access::REMOTE_ATOMIC));
    let mut window = BindFlags::empty();
    window.set(BindFlags::ZERO_BASED, bind.zero_based);
    window.set(BindFlags::TYPE_2, bind.window_type == WindowType::Two);
    let header = BindHeader {
        kind: WqeType::BIND,
        flags,
        access,
        window,
        parent_key: bind.region.0.into(),
        window_key: bind.window.0.into(),
        address: bind.address.into(),
        length: bind.length.into(),
        ..BindHeader::default()
    };
    header.to_words()
}

#[inline]
fn datagram(control: WqeControl, request: &SendRequest, length: u32) -> [u64; 4] {
    let to = request.datagram.expect("the check saw an address");
    let header = UdHeader {
        control,
        immediate: request.immediate.into(),
        length: length.into(),
        qkey: to.qkey.into(),
        remote_qp: (to.qp.0 & 0xff_ffff).into(),
        av_id: (to.ah.0 & 0xf_ffff).into(),
        ..UdHeader::default()
    };
    header.to_words()
}
