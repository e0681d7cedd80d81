//! The fabric's connection ports, as locks on the empty file `ports`.
//!
//! Each address of each port has a stretch of the file's offsets, and a wildcard spans its
//! family's. To bind is to lock that stretch, so the kernel finds the conflicts and frees a dead
//! process's ports. A lock starts as many bytes into its stretch as its holder's *station*
//! number, which tells a caller whose socket to connect to. No lock is ever waited for.
//! A *name* is held in the same way: it tells which station a connection with another host is in.

use super::Fabric;
use crate::memory::Uninherited;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

// An offset is, from the top: port space, port, family, address, station.
const STATION_BITS: u32 = 15;
const ADDRESS_BITS: u32 = 28;
const FAMILY_SHIFT: u32 = STATION_BITS + ADDRESS_BITS;
/// Past every port, a byte for each station.
const STATIONS_AT: u64 = 1 << 62;

/// After the stations, a stretch for each name of up to 40 bits.
fn stretch_of_name(name: u64) -> Range<u64> {
    let start = STATIONS_AT + ((name % (1 << 40) + 1) << STATION_BITS);
    start..start + (1 << STATION_BITS)
}

/// A hold on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Which of four port spaces.
    pub space: u8,
    /// The port, and one address or a wildcard.
    pub address: SocketAddr,
    /// Whether an IPv6 wildcard covers IPv4 too.
    pub both_families: bool,
    /// Whether other shared claims may overlap it.
    pub shared: bool,
}

impl Claim {
    fn port(&self) -> u64 {
        u64::from(self.space & 3) << 16 | u64::from(self.address.port())
    }

    fn stretch(&self) -> Range<u64> {
        let ipv4 = self.port() << (FAMILY_SHIFT + 1);
        let family = ipv4 | u64::from(self.address.is_ipv6()) << FAMILY_SHIFT;
        let mut bits = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        if bits == 0 {
            return (if self.both_families { ipv4 } else { family })..family + (1 << FAMILY_SHIFT);
        }
        // Two addresses of one host that fold alike would only be unable to share a port.
        let mut folded = 0;
        while bits != 0 {
            folded ^= bits as u64 & ((1 << ADDRESS_BITS) - 1);
            bits >>= ADDRESS_BITS;
        }
        let start = family | folded << STATION_BITS;
        start..start + (1 << STATION_BITS)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.stretch(), other.stretch());
        ours.start < theirs.end && theirs.start < ours.end
    }
}

/// One station's view of the fabric's ports.
#[derive(Debug)]
pub struct Ports {
    file: Uninherited<File>,
    station: u16,
    /// By port. A file's own locks do not conflict with each other, so these are checked here.
    held: HashMap<u64, Vec<Claim>>,
    names: HashSet<u64>,
}

pub(crate) fn range_lock(kind: i32, range: Range<u64>) -> libc::flock {
    let (l_start, l_len) = (range.start as _, (range.end - range.start) as _);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

fn set_lock(file: &File, kind: i32, range: Range<u64>) -> nix::Result<()> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&range_lock(kind, range))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Err(Errno::EADDRINUSE),
        other => other.map(drop),
    }
}

impl Ports {
    /// Takes the lowest free station number.
    pub fn open(fabric: &Fabric) -> io::Result<Self> {
        let file = Uninherited::open(|| fabric.open_file("ports"))?;
        for station in 1..1 << STATION_BITS {
            let at = STATIONS_AT + u64::from(station);
            match set_lock(&file, libc::F_WRLCK, at..at + 1) {
                Err(Errno::EADDRINUSE) => {}
                Err(error) => return Err(error.into()),
                Ok(()) => {
                    return Ok(Self { file, station, held: HashMap::new(), names: HashSet::new() });
                }
            }
        }
        Err(Errno::EUSERS.into())
    }

    /// This station's number, which is its own until it is dropped.
    pub fn station(&self) -> u16 {
        self.station
    }

    fn locked_by(&self, claim: &Claim) -> Range<u64> {
        let stretch = claim.stretch();
        stretch.start + u64::from(self.station)..stretch.end
    }

    fn overlapping(&self, claim: Claim) -> impl Iterator<Item = &Claim> {
        let on_port = self.held.get(&claim.port()).into_iter().flatten();
        on_port.filter(move |held| held.overlaps(&claim))
    }

    /// Takes a port, or fails with EADDRINUSE.
    pub fn take(&mut self, claim: Claim) -> nix::Result<()> {
        if self.overlapping(claim).any(|held| !(held.shared && claim.shared)) {
            return Err(Errno::EADDRINUSE);
        }
        let kind = if claim.shared { libc::F_RDLCK } else { libc::F_WRLCK };
        set_lock(&self.file, kind, self.locked_by(&claim))?;
        self.held.entry(claim.port()).or_default().push(claim);
        Ok(())
    }

    fn forget(&mut self, claim: &Claim) {
        let Some(held) = self.held.get_mut(&claim.port()) else { return };
        if let Some(index) = held.iter().position(|held| held == claim) {
            held.swap_remove(index);
        }
        if held.is_empty() {
            self.held.remove(&claim.port());
        }
    }

    /// Makes a claim shared or exclusive, without letting go of it meanwhile.
    pub fn share(&mut self, claim: &mut Claim, shared: bool) -> nix::Result<()> {
        self.forget(claim);
        let taken = self.take(Claim { shared, ..*claim });
        match taken {
            Ok(()) => claim.shared = shared,
            Err(_) => self.held.entry(claim.port()).or_default().push(*claim),
        }
        taken
    }

    /// Frees what this claim covers and this station's other claims do not.
    pub fn release(&mut self, claim: Claim) {
        self.forget(&claim);
        let mut kept: Vec<_> = self.overlapping(claim).map(|held| self.locked_by(held)).collect();
        kept.sort_by_key(|range| range.start);
        let Range { start: mut from, end } = self.locked_by(&claim);
        for range in kept.into_iter().chain(Some(end..end)) {
            if from < range.start {
                let _ = set_lock(&self.file, libc::F_UNLCK, from..range.start);
            }
            from = from.max(range.end);
        }
    }

    /// The station that holds a port at an address. If several share it, none is listening.
    pub fn holder(&self, space: u8, address: SocketAddr) -> nix::Result<Option<u16>> {
        let wanted = Claim { space, address, both_families: false, shared: false };
        if self.overlapping(wanted).next().is_some() {
            return Ok(Some(self.station));
        }
        self.other_holder(wanted.stretch())
    }

    /// Takes a name, or fails with EADDRINUSE.
    pub fn take_name(&mut self, name: u64) -> nix::Result<()> {
        if self.names.contains(&name) {
            return Err(Errno::EADDRINUSE);
        }
        let Range { start, end } = stretch_of_name(name);
        set_lock(&self.file, libc::F_WRLCK, start + u64::from(self.station)..end)?;
        self.names.insert(name);
        Ok(())
    }

    /// Frees a name, if this station has it.
    pub fn release_name(&mut self, name: u64) {
        if self.names.remove(&name) {
            let _ = set_lock(&self.file, libc::F_UNLCK, stretch_of_name(name));
        }
    }

    /// The station that has a name.
    pub fn bearer(&self, name: u64) -> nix::Result<Option<u16>> {
        if self.names.contains(&name) {
            return Ok(Some(self.station));
        }
        self.other_holder(stretch_of_name(name))
    }

    fn other_holder(&self, stretch: Range<u64>) -> nix::Result<Option<u16>> {
        let mut found = range_lock(libc::F_WRLCK, stretch);
        fcntl(&*self.file, FcntlArg::F_OFD_GETLK(&mut found))?;
        let station = found.l_start as u16 & ((1 << STATION_BITS) - 1);
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(station))
    }
}
