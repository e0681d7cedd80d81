//! The fabric's connection ports, as locks on the empty file `ports`.
//!
//! Each address of each port has a stretch of the file's offsets, and a wildcard spans its
//! family's. To bind is to lock that stretch, and its twin in the other family unless the claim is
//! for one alone. So the kernel finds the conflicts and frees a dead process's ports.
//! A lock starts as many bytes into its stretch as its holder's *station*
//! number, which tells a caller whose socket to connect to. No lock is ever waited for.
//! A *name* is held in the same way: it tells which station a connection with another host is in.

use super::Fabric;
use bnxt_re_os::Uninherited;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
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
    /// Whether it conflicts with the other family's wildcard, or as a wildcard covers that family.
    pub both_families: bool,
    /// Whether other shared claims may overlap it.
    pub shared: bool,
}

impl Claim {
    fn port(&self) -> u64 {
        u64::from(self.space & 3) << 16 | u64::from(self.address.port())
    }

    fn is_wildcard(&self) -> bool {
        self.address.ip().is_unspecified()
    }

    fn stretches(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Range { start, end } = self.stretch();
        let twin = start ^ 1 << FAMILY_SHIFT;
        std::iter::once(start..end).chain(self.both_families.then_some(twin..twin + (end - start)))
    }

    fn stretch(&self) -> Range<u64> {
        let family = (self.port() << 1 | u64::from(self.address.is_ipv6())) << FAMILY_SHIFT;
        let mut bits = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        if bits == 0 {
            return family..family + (1 << FAMILY_SHIFT);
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
        self.stretches().any(|ours| {
            other.stretches().any(|theirs| ours.start < theirs.end && theirs.start < ours.end)
        })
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

fn conflict(involves_wildcard: bool) -> Errno {
    if involves_wildcard { Errno::EADDRNOTAVAIL } else { Errno::EADDRINUSE }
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

    fn locked_by(&self, claim: &Claim) -> impl Iterator<Item = Range<u64>> + use<> {
        let station = u64::from(self.station);
        claim.stretches().map(move |stretch| stretch.start + station..stretch.end)
    }

    fn overlapping(&self, claim: Claim) -> impl Iterator<Item = &Claim> {
        let on_port = self.held.get(&claim.port()).into_iter().flatten();
        on_port.filter(move |held| held.overlaps(&claim))
    }

    /// Takes a port. As in Linux, a conflict gives EADDRNOTAVAIL if either claim is a wildcard,
    /// and otherwise EADDRINUSE.
    pub fn take(&mut self, claim: Claim) -> nix::Result<()> {
        self.check(claim)?;
        self.lock(claim).inspect_err(|_| self.unlock(claim))?;
        self.remember(claim);
        Ok(())
    }

    /// Looks for a conflict among this station's own claims.
    fn check(&self, claim: Claim) -> nix::Result<()> {
        match self.overlapping(claim).find(|held| !(held.shared && claim.shared)) {
            Some(held) => Err(conflict(claim.is_wildcard() || held.is_wildcard())),
            None => Ok(()),
        }
    }

    /// If it fails, one of the claim's two stretches may be left locked.
    fn lock(&self, claim: Claim) -> nix::Result<()> {
        let kind = if claim.shared { libc::F_RDLCK } else { libc::F_WRLCK };
        self.locked_by(&claim).try_for_each(|range| {
            match set_lock(&self.file, kind, range.clone()) {
                Err(Errno::EADDRINUSE) => {
                    let is_wide = |lock: libc::flock| lock.l_len > 1 << STATION_BITS;
                    Err(conflict(
                        claim.is_wildcard() || self.other_lock(range)?.is_some_and(is_wide),
                    ))
                }
                other => other,
            }
        })
    }

    /// Unlocks what a claim covers and this station's remembered claims do not.
    fn unlock(&self, claim: Claim) {
        let kept = self.overlapping(claim).flat_map(|held| self.locked_by(held));
        let mut kept: Vec<_> = kept.collect();
        kept.sort_by_key(|range| range.start);
        for Range { start: mut from, end } in self.locked_by(&claim) {
            for range in kept.iter().filter(|it| it.start < end).chain([&(end..end)]) {
                if from < range.start {
                    let _ = set_lock(&self.file, libc::F_UNLCK, from..range.start);
                }
                from = from.max(range.end);
            }
        }
    }

    fn remember(&mut self, claim: Claim) {
        self.held.entry(claim.port()).or_default().push(claim);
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

    /// Replaces a claim with another on the same port, without letting go of it meanwhile.
    pub fn change(&mut self, claim: &mut Claim, wanted: Claim) -> nix::Result<()> {
        self.forget(claim);
        let changed = self.check(wanted).and_then(|()| {
            // What is put back is no more than was held all along.
            self.lock(wanted).inspect_err(|_| _ = self.lock(*claim))
        });
        let dropped = if changed.is_ok() { std::mem::replace(claim, wanted) } else { wanted };
        self.remember(*claim);
        self.unlock(dropped);
        changed
    }

    /// Frees what this claim covers and this station's other claims do not.
    pub fn release(&mut self, claim: Claim) {
        self.forget(&claim);
        self.unlock(claim);
    }

    /// The station that holds a port at an address, or failing that at any. If several share it,
    /// none is listening.
    pub fn holder(&self, space: u8, address: SocketAddr) -> nix::Result<Option<u16>> {
        let exact = Claim { space, address, both_families: false, shared: false };
        let wildcard = (Ipv4Addr::UNSPECIFIED, address.port()).into();
        for wanted in [exact, Claim { address: wildcard, both_families: true, ..exact }] {
            if self.overlapping(wanted).next().is_some() {
                return Ok(Some(self.station));
            }
            for stretch in wanted.stretches() {
                if let Some(station) = self.other_holder(stretch)? {
                    return Ok(Some(station));
                }
            }
        }
        Ok(None)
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
        Ok(self.other_lock(stretch)?.map(|lock| lock.l_start as u16 & ((1 << STATION_BITS) - 1)))
    }

    fn other_lock(&self, stretch: Range<u64>) -> nix::Result<Option<libc::flock>> {
        let mut found = range_lock(libc::F_WRLCK, stretch);
        fcntl(&*self.file, FcntlArg::F_OFD_GETLK(&mut found))?;
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(found))
    }
}
