//! Writing packets to a pcap file, which any number of processes append to.

use super::Envelope;
use arrayvec::ArrayVec;
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_os::uncancelled;
use etherparse::{EtherType, Ethernet2Header, UdpHeader};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

/// The time and the two lengths before each frame.
const RECORD_HEAD_BYTES: usize = 16;

/// A packet's IP and UDP headers. Only IPv4 allows UDP to go without a checksum.
fn headers(envelope: &Envelope, packet: &[u8]) -> ArrayVec<u8, { Envelope::MOST_BYTES }> {
    let mut bytes = envelope.headers(packet.len(), false);
    let [from, to] = [envelope.source, envelope.destination].map(|address| address.octets());
    if let (false, Some(udp)) = (envelope.is_ipv4(), bytes.last_chunk_mut()) {
        let header = UdpHeader::from_bytes(*udp);
        let checksum = header.calc_checksum_ipv6_raw(from, to, packet).unwrap_or_default();
        *udp = UdpHeader { checksum, ..header }.to_bytes();
    }
    bytes
}

/// An open capture.
#[derive(Debug)]
pub struct Capture {
    file: File,
    id: u64,
    has_ended: AtomicBool,
    stray_bytes: AtomicUsize,
}

impl Capture {
    /// Nothing is added to a file of this size.
    pub const MOST_BYTES: u64 = 1 << 30;
    /// What one writer adds of packets that nothing here has business with.
    pub const MOST_STRAY_BYTES: usize = 4 << 20;

    /// Makes a capture with no packets. Only its owner may read it, since it will hold keys.
    pub fn create(path: &Path) -> Result<()> {
        const NANOSECOND_PCAP: u32 = 0xa1b2_3c4d;
        const ETHERNET: u32 = 1;
        let header = [NANOSECOND_PCAP, 4 << 16 | 2, 0, 0, u16::MAX.into(), ETHERNET];
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| file.write_all(header.map(u32::to_le_bytes).as_flattened()))
            .in_order_to(format_args!("write {}", path.display()))
    }

    /// Opens one that [`Self::create`] has made.
    pub fn join(path: &Path) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let file = File::options().append(true).open(path)?;
            Ok(Self {
                id: file.metadata()?.ino(),
                file,
                has_ended: false.into(),
                stray_bytes: 0.into(),
            })
        };
        open().in_order_to(format_args!("capture packets in {}", path.display()))
    }

    /// A number that is the same for all who write to this file.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether to add a stray packet. Anyone can send those, so they must not crowd the rest out.
    pub fn admits_stray(&self, packet: &[u8]) -> bool {
        let size = RECORD_HEAD_BYTES + Ethernet2Header::LEN + Envelope::MOST_BYTES + packet.len();
        let before = self.stray_bytes.fetch_add(size, Relaxed);
        let fits = before + size <= Self::MOST_STRAY_BYTES;
        if !fits && before <= Self::MOST_STRAY_BYTES {
            warn("the capture leaves out further packets that are damaged or for no QP here");
        }
        fits
    }

    /// Adds packets, in one write so that no other process's come in between.
    pub fn record<'a>(&self, packets: impl Iterator<Item = (&'a Envelope, &'a [u8])>) {
        if self.has_ended.load(Relaxed) {
            return;
        }
        let (now, mut bytes) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Vec::new());
        for (envelope, packet) in packets {
            let mac = |address: bnxt_re_backend::Gid| {
                let [.., a, b, c, d] = address.octets();
                [2, 0, a, b, c, d]
            };
            let ethernet = Ethernet2Header {
                source: mac(envelope.source),
                destination: mac(envelope.destination),
                ether_type: if envelope.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 },
            };
            let frame = [&ethernet.to_bytes()[..], &headers(envelope, packet), packet];
            let length = frame.iter().map(|part| part.len() as u32).sum();
            let head = [now.as_secs() as u32, now.subsec_nanos(), length, length];
            bytes.extend(head.map(u32::to_le_bytes).as_flattened());
            frame.iter().for_each(|part| bytes.extend_from_slice(part));
        }
        let append =
            || (&self.file).write_all(&bytes).and_then(|()| (&self.file).stream_position());
        let reason = match (!bytes.is_empty()).then(|| uncancelled(append)) {
            Some(Err(error)) => error.to_string(),
            Some(Ok(Self::MOST_BYTES..)) => "it has reached 1 GiB".into(),
            _ => return,
        };
        if !self.has_ended.swap(true, Relaxed) {
            warn(&format!("the capture ends here: {reason}"));
        }
    }
}

fn warn(text: &str) {
    let _ = uncancelled(|| writeln!(io::stderr(), "bnxt-re: {text}"));
}
