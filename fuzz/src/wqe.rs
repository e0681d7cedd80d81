//! WQEs that are nearly right.

use crate::input::Input;
use crate::memory::Memory;
use crate::rings::damage;
use bnxt_re::hw::{
    AtomicHeader, BindAccess, BindFlags, BindHeader, HEADER_SLOTS, RdmaHeader, ReceiveHeader,
    UdHeader, WqeControl, WqeFlags, WqeType,
};
use bnxt_re::{AhId, QpNum, WindowType};

pub const QKEY: u32 = 0x1111;

/// The requests that reach a responder.
pub const REMOTE_KINDS: [WqeType; 8] = [
    WqeType::RDMA_WRITE,
    WqeType::SEND,
    WqeType::RDMA_READ,
    WqeType::FETCH_AND_ADD,
    WqeType::CMP_AND_SWP,
    WqeType::SEND_WITH_IMM,
    WqeType::RDMA_WRITE_WITH_IMM,
    WqeType::SEND_WITH_INV,
];

/// Scatter entries that hold `length` bytes between them.
fn list(mut length: u32, memory: &mut Memory, input: &mut Input) -> Vec<u64> {
    let count = if input.rarely() { input.below(15) } else { input.pick(&[1, 1, 2, 3]) };
    let entry = |left| {
        let part = if left == 0 { length } else { input.length().min(length) };
        length -= part;
        memory.local(part, input).to_words()
    };
    (0..count).rev().flat_map(entry).collect()
}

/// The control bytes and the data of a request of `length` bytes.
fn body(
    kind: WqeType,
    length: u32,
    memory: &mut Memory,
    input: &mut Input,
) -> (WqeControl, Vec<u64>) {
    let mut flags = WqeFlags::from_bits_retain(input.any());
    if input.below(4) != 3 {
        // Fences keep a WQE off the device's fast path.
        flags &= WqeFlags::SIGNALLED | WqeFlags::SOLICITED | WqeFlags::INLINE;
    }
    if (kind.fetches() || length > 96) && !input.rarely() {
        flags -= WqeFlags::INLINE;
    }
    let data = match kind {
        _ if kind.is_local() => Vec::new(),
        _ if kind.is_atomic() => memory.local(8, input).to_words().to_vec(),
        _ if flags.contains(WqeFlags::INLINE) => {
            vec![0x0102_0304_0506_0708; 2 * length.min(208).div_ceil(16) as usize]
        }
        _ => list(length, memory, input),
    };
    (WqeControl { kind, flags, size: slots(&data), reserved: 0 }, data)
}

fn slots(data: &[u64]) -> u8 {
    HEADER_SLOTS as u8 + data.len() as u8 / 2
}

fn join(header: [u64; 4], data: &[u64], memory: &mut Memory, input: &mut Input) -> Vec<u64> {
    let mut words = [&header, data].concat();
    while input.rarely() {
        let at = input.below(words.len());
        words[at] = damage(words[at], input);
        memory.expose(None);
    }
    words
}

fn bind(flags: WqeFlags, memory: &mut Memory, input: &mut Input) -> BindHeader {
    let length = input.length();
    let (parent, address) = memory.remote(length, input);
    let window = &mut memory.windows[input.below(2)];
    let mut how = BindFlags::empty();
    how.set(BindFlags::TYPE_2, (window.kind == WindowType::Two) != input.rarely());
    how.set(BindFlags::ZERO_BASED, input.any());
    window.key = window.key.next();
    window.start = if how.contains(BindFlags::ZERO_BASED) { 0 } else { address };
    window.length = length.into();
    BindHeader {
        kind: WqeType::BIND,
        flags,
        access: BindAccess::from_bits_retain(!input.any::<u8>()),
        window: how,
        parent_key: parent.0.into(),
        window_key: window.key.0.into(),
        address: address.into(),
        length: window.length.into(),
        ..BindHeader::default()
    }
}

pub fn connected(memory: &mut Memory, input: &mut Input) -> Vec<u64> {
    let kind = match input.below(11) {
        choice @ ..8 => REMOTE_KINDS[choice],
        8 => WqeType::LOCAL_INV,
        _ => WqeType::BIND,
    };
    let length = if kind.is_atomic() { 8 } else { input.length() };
    let (control, data) = body(kind, length, memory, input);
    let header = if kind == WqeType::BIND {
        bind(control.flags, memory, input).to_words()
    } else {
        let (key, address) = memory.remote(length, input);
        let (rkey, address) = (key.0.into(), address.into());
        if kind.is_atomic() {
            let [operand, compare] = input.any::<[u8; 2]>().map(|byte| u64::from(byte).into());
            AtomicHeader { control, rkey, address, operand, compare }.to_words()
        } else {
            let (immediate, length) = (input.mostly(memory.windows[1].key.0).into(), length.into());
            RdmaHeader { control, immediate, length, address, rkey, ..RdmaHeader::default() }
                .to_words()
        }
    };
    join(header, &data, memory, input)
}

pub fn datagram(to: QpNum, ah: AhId, memory: &mut Memory, input: &mut Input) -> Vec<u64> {
    let (kind, length) = (input.pick(&[WqeType::SEND, WqeType::SEND_WITH_IMM]), input.length());
    let (control, data) = body(kind, length, memory, input);
    let header = UdHeader {
        control,
        length: length.into(),
        qkey: input.pick(&[QKEY, QKEY, 1 << 31, 0]).into(),
        remote_qp: to.0.into(),
        av_id: ah.0.into(),
        ..UdHeader::default()
    };
    join(header.to_words(), &data, memory, input)
}

pub fn receive(memory: &mut Memory, input: &mut Input) -> Vec<u64> {
    let length = if input.any() { input.length() } else { 70_000 };
    let data = list(length, memory, input);
    let [first, second] = ReceiveHeader::new(slots(&data), input.any::<u8>().into()).to_words();
    join([first, second, 0, 0], &data, memory, input)
}
