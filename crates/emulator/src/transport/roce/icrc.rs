//! The invariant CRC, which covers the IP and UDP headers but for what a router may change.
//!
//! That includes IPv4's identification, which a UDP socket does not show. A CRC is linear, so
//! the receiver works back to the one identification that would make it right, if there is one.

use super::{Envelope, Header};
use bnxt_re_backend::Mtu;
use std::sync::LazyLock;

/// Its size. It ends the packet.
pub const BYTES: usize = 4;

const POLYNOMIAL: u32 = 0xedb8_8320;
/// The bytes from the identification to the end of the UDP header.
const FROM_IDENTIFICATION: usize = 16 + 8;
const DONT_FRAGMENT: u8 = 0x40;
const LONGEST: usize = FROM_IDENTIFICATION + Header::MOST_BYTES + Mtu::B4096.bytes() as usize;

/// The right ICRC for a packet, which has room for one and at least a base header.
pub fn of(envelope: &Envelope, packet: &[u8]) -> u32 {
    let (mut front, mut size) = ([0xff; 8 + Envelope::MOST_BYTES + 8], 8);
    let headers = envelope.headers(packet.len(), true);
    for part in [&headers[..], &packet[..4], &[0xff], &packet[5..8]] {
        front[size..][..part.len()].copy_from_slice(part);
        size += part.len();
    }
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&front[..size]);
    hasher.update(&packet[8..packet.len() - BYTES]);
    hasher.finalize()
}

/// For each count of bytes, the factor that takes a CRC back over that many zeros.
static BACK: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let one_bit = |crc: u32, _| if crc >> 31 == 0 { crc << 1 } else { (crc ^ POLYNOMIAL) << 1 | 1 };
    std::iter::successors(Some(1 << 31), |&crc| Some((0..8).fold(crc, one_bit)))
        .take(LONGEST)
        .collect()
});

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= b * (a >> bit & 1);
        b = b >> 1 ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// Whether a packet's ICRC can be right. For IPv4 it corrects the envelope's guess at the
/// identification and at the don't-fragment flag. A good guess makes it quicker.
pub fn check(envelope: &mut Envelope, packet: &[u8]) -> bool {
    let Some((body, &found)) = packet.split_last_chunk().filter(|(body, _)| body.len() >= 12)
    else {
        return false;
    };
    let difference = of(envelope, packet) ^ u32::from_le_bytes(found);
    let back = BACK.get(FROM_IDENTIFICATION + body.len()).filter(|_| envelope.is_ipv4());
    let (Some(&back), 1..) = (back, difference) else { return difference == 0 };
    let [high, low, flags, offset] = multiply(back, difference).to_le_bytes();
    let is_possible = flags & !DONT_FRAGMENT == 0 && offset == 0;
    if is_possible {
        envelope.identification ^= u16::from_be_bytes([high, low]);
        envelope.may_fragment ^= flags != 0;
    }
    is_possible
}
