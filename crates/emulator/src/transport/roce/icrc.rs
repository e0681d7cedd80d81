//! The invariant CRC (ICRC). It covers the IP and UDP headers, except fields that routers change.
//!
//! So it covers IPv4's identification, which a UDP socket does not report. A CRC is linear, so the
//! receiver solves for the one identification that would make the ICRC right, if there is one.

use super::{Header, IpUdpFields};
use bnxt_re_backend::Mtu;
use std::sync::LazyLock;

/// The size of the ICRC, which ends the packet.
pub const BYTES: usize = 4;

const POLYNOMIAL: u32 = 0xedb8_8320;
/// The bytes from the identification to the end of the UDP header.
const FROM_IDENTIFICATION: usize = 16 + 8;
const DONT_FRAGMENT: u8 = 0x40;
const LONGEST: usize = FROM_IDENTIFICATION + Header::MAX_BYTES + Mtu::B4096.bytes() as usize;

/// Computes a packet's ICRC. The packet must hold at least a BTH and room for the ICRC.
pub fn of(envelope: &IpUdpFields, packet: &[u8]) -> u32 {
    let (mut front, mut size) = ([0xff; 8 + IpUdpFields::MAX_BYTES + 8], 8);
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

/// For each count of bytes, the factor that undoes a CRC's advance over that many zero bytes.
static REWIND: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let one_bit = |crc: u32, _| if crc >> 31 == 0 { crc << 1 } else { (crc ^ POLYNOMIAL) << 1 | 1 };
    std::iter::successors(Some(1 << 31), |&crc| Some((0..8).fold(crc, one_bit)))
        .take(LONGEST)
        .collect()
});

/// Multiplies two bit-reflected polynomials, modulo the CRC's.
fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= b * (a >> bit & 1);
        b = b >> 1 ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// Whether a packet's ICRC can be right. For IPv4 it corrects the envelope's guess at the
/// identification and at the don't-fragment flag. A right guess skips the solving.
pub fn check(envelope: &mut IpUdpFields, packet: &[u8]) -> bool {
    let Some((body, &found)) = packet.split_last_chunk().filter(|(body, _)| body.len() >= 12)
    else {
        return false;
    };
    let difference = of(envelope, packet) ^ u32::from_le_bytes(found);
    let rewind = REWIND.get(FROM_IDENTIFICATION + body.len()).filter(|_| envelope.is_ipv4());
    let (Some(&rewind), 1..) = (rewind, difference) else { return difference == 0 };
    let [high, low, flags, offset] = multiply(rewind, difference).to_le_bytes();
    let is_possible = flags & !DONT_FRAGMENT == 0 && offset == 0;
    if is_possible {
        envelope.identification ^= u16::from_be_bytes([high, low]);
        envelope.may_fragment ^= flags != 0;
    }
    is_possible
}
