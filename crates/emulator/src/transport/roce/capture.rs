//! Writes packets to a pcap file, which any number of processes append to.

use super::IpUdpFields;
use crate::outputs::{Outputs, env_path};
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_os::uncancelled;
use etherparse::{EtherType, Ethernet2Header, UdpHeader};
use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use std::error::Error;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

const FILE_HEADER_BYTES: usize = 24;
const RECORD_HEADER_BYTES: usize = 16;

/// A pcap file in memory, with only its header: Ethernet frames, and timestamps in nanoseconds.
fn writer() -> PcapWriter<Vec<u8>> {
    let (ts_resolution, endianness) = (PcapTsResolution::NanoSecond, Endianness::Little);
    let header = PcapHeader { ts_resolution, endianness, snaplen: 0xffff, ..Default::default() };
    PcapWriter::with_header(Vec::new(), header).expect("a vector has room")
}

/// The Ethernet frame that would carry a packet. Its MAC addresses are made from the IP addresses.
fn frame((envelope, packet): (&IpUdpFields, &[u8])) -> Vec<u8> {
    let [from, to] = [envelope.source, envelope.destination].map(|gid| gid.octets());
    let [source, destination] = [from, to].map(|[.., a, b, c, d]| [2, 0, a, b, c, d]);
    let ether_type = if envelope.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
    let mut headers = envelope.headers(packet.len(), false);
    // Only IPv4 allows UDP without a checksum.
    if let (false, Some(udp)) = (envelope.is_ipv4(), headers.last_chunk_mut()) {
        let header = UdpHeader::from_bytes(*udp);
        let checksum = header.calc_checksum_ipv6_raw(from, to, packet).unwrap_or_default();
        *udp = UdpHeader { checksum, ..header }.to_bytes();
    }
    [&Ethernet2Header { source, destination, ether_type }.to_bytes()[..], &headers, packet].concat()
}

/// A pcap file that is open for appending.
#[derive(Debug)]
pub struct Capture {
    file: File,
    id: u64,
    has_every_host: bool,
    has_ended: AtomicBool,
    stray_bytes: AtomicUsize,
}

impl Capture {
    /// Nothing is added once the file has this size.
    const MAX_BYTES: u64 = 1 << 30;
    /// The most that one writer adds of stray packets: those that are corrupt or for no local QP.
    pub const MAX_STRAY_BYTES: usize = 4 << 20;

    /// Creates a capture with no packets. Only its owner may read it, since it will hold rkeys.
    pub fn create(path: &Path) -> Result<()> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| file.write_all(&writer().into_inner()))
            .in_order_to(format_args!("write {}", path.display()))
    }

    /// Opens a capture that [`Self::create`] has made.
    pub fn join(path: &Path) -> Result<Self> {
        let action = format!("capture packets in {}", path.display());
        let file = File::options().append(true).open(path).in_order_to(&action)?;
        let id = file.metadata().in_order_to(&action)?.ino();
        let has_every_host = env_path(Outputs::CLUSTER_PCAP).is_some_and(|shared| shared == path);
        Ok(Self { file, id, has_every_host, has_ended: false.into(), stray_bytes: 0.into() })
    }

    /// A number that is the same for all writers of this file.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether a packet from another host has been added by its sender.
    pub fn has_every_host(&self) -> bool {
        self.has_every_host
    }

    /// Whether to add a stray packet. Any host can send those, so they must not fill the file.
    pub fn admits_unmatched(&self, packet: &[u8]) -> bool {
        let size =
            RECORD_HEADER_BYTES + Ethernet2Header::LEN + IpUdpFields::MAX_BYTES + packet.len();
        let before = self.stray_bytes.fetch_add(size, Relaxed);
        let fits = before + size <= Self::MAX_STRAY_BYTES;
        if !fits && before <= Self::MAX_STRAY_BYTES {
            warn("the capture leaves out further packets that are damaged or for no QP here");
        }
        fits
    }

    /// Adds packets. After an error or at the size limit it warns once, and adds no more.
    pub fn record<'a>(&self, packets: impl Iterator<Item = (&'a IpUdpFields, &'a [u8])>) {
        if !self.has_ended.load(Relaxed)
            && let Err(reason) = self.append(packets.map(frame))
            && !self.has_ended.swap(true, Relaxed)
        {
            warn(&format!("the capture ends here: {reason}"));
        }
    }

    /// Appends frames in one write, so that no other process's frames come in between.
    fn append(&self, frames: impl Iterator<Item = Vec<u8>>) -> Result<(), Box<dyn Error>> {
        let (now, mut writer) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), writer());
        for frame in frames {
            writer.write_packet(&PcapPacket::new(now, frame.len() as u32, frame)?)?;
        }
        let (records, mut file) = (&writer.into_inner()[FILE_HEADER_BYTES..], &self.file);
        let write = || file.write_all(records).and_then(|()| file.stream_position());
        let is_full = !records.is_empty() && uncancelled(write)? >= Self::MAX_BYTES;
        if is_full { Err("it has reached 1 GiB".into()) } else { Ok(()) }
    }
}

fn warn(text: &str) {
    let _ = uncancelled(|| writeln!(io::stderr(), "bnxt-re: {text}"));
}
