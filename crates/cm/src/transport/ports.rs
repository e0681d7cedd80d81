//! The fabric's rdma_cm ports, as byte-range locks on the empty file `ports`.
//!
//! Each address of each port has a range of offsets, and a wildcard's range spans its family's.
//! Binding locks that range, and the same range of the other family unless the id is AF-only. So
//! the kernel detects conflicts, and frees the ports of a dead process. No lock is ever waited for.
//!
//! A lock starts as many bytes into its range as its holder's instance number, which tells a
//! connecting process whose socket to use. A *token* is a number that is locked in the same way: it
//! shows which instance owns a connection to another host.

use crate::protocol::PortSpace;
use bnxt_re_emulator::fabric::{Fabric, RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_os::CloseOnFork;
use nix::errno::Errno;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

// The fields of an offset, from the most significant: port space, port, family, address, instance.
const INSTANCE_BITS: u32 = 15;
const ADDRESS_BITS: u32 = 28;
const FAMILY_SHIFT: u32 = INSTANCE_BITS + ADDRESS_BITS;
/// After all the ports, a byte for each instance number.
const INSTANCES_AT: u64 = 1 << 62;

/// After the instance numbers, a range for each token of up to 40 bits.
fn token_range(token: u64) -> Range<u64> {
    let start = INSTANCES_AT + ((token % (1 << 40) + 1) << INSTANCE_BITS);
    start..start + (1 << INSTANCE_BITS)
}

/// One id's binding of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub space: PortSpace,
    /// The port, and one address or a wildcard.
    pub address: SocketAddr,
    /// Not AF-only: the claim conflicts with the other family's wildcard, or as a wildcard covers
    /// that family.
    pub both_families: bool,
    /// `REUSEADDR`: whether other shared claims may overlap this one.
    pub shared: bool,
}

impl Claim {
    fn port(&self) -> u64 {
        (self.space as u64) << 16 | u64::from(self.address.port())
    }

    fn is_wildcard(&self) -> bool {
        self.address.ip().is_unspecified()
    }

    fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Range { start, end } = self.range();
        let other_family = start ^ 1 << FAMILY_SHIFT;
        std::iter::once(start..end)
            .chain(self.both_families.then_some(other_family..other_family + (end - start)))
    }

    fn range(&self) -> Range<u64> {
        let family = (self.port() << 1 | u64::from(self.address.is_ipv6())) << FAMILY_SHIFT;
        let mut bits = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        if bits == 0 {
            return family..family + (1 << FAMILY_SHIFT);
        }
        // If two addresses of one host fold to the same value, they merely cannot share a port.
        let mut folded = 0;
        while bits != 0 {
            folded ^= bits as u64 & ((1 << ADDRESS_BITS) - 1);
            bits >>= ADDRESS_BITS;
        }
        let start = family | folded << INSTANCE_BITS;
        start..start + (1 << INSTANCE_BITS)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.ranges().any(|ours| {
            other.ranges().any(|theirs| ours.start < theirs.end && theirs.start < ours.end)
        })
    }
}

/// One instance's view of the fabric's ports.
#[derive(Debug)]
pub struct Ports {
    file: CloseOnFork<File>,
    instance: u16,
    /// By port. Locks through one open file never conflict, so `check` compares these itself.
    held: HashMap<u64, Vec<Claim>>,
    tokens: HashSet<u64>,
}

fn set_lock(file: &File, kind: RangeLock, range: Range<u64>) -> nix::Result<()> {
    try_lock_range(file, kind, range)?.then_some(()).ok_or(Errno::EADDRINUSE)
}

fn conflict(involves_wildcard: bool) -> Errno {
    if involves_wildcard { Errno::EADDRNOTAVAIL } else { Errno::EADDRINUSE }
}

impl Ports {
    /// Takes the lowest free instance number.
    pub fn open(fabric: &Fabric) -> io::Result<Self> {
        let file = CloseOnFork::open(|| fabric.open_file("ports"))?;
        for instance in 1..1 << INSTANCE_BITS {
            let at = INSTANCES_AT + u64::from(instance);
            if try_lock_range(&file, RangeLock::Exclusive, at..at + 1)? {
                return Ok(Self { file, instance, held: HashMap::new(), tokens: HashSet::new() });
            }
        }
        Err(Errno::EUSERS.into())
    }

    /// This instance's number, which is unique on the fabric until this is dropped.
    pub fn instance(&self) -> u16 {
        self.instance
    }

    fn locked_by(&self, claim: &Claim) -> impl Iterator<Item = Range<u64>> + use<> {
        let instance = u64::from(self.instance);
        claim.ranges().map(move |range| range.start + instance..range.end)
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

    /// Looks for a conflict among this instance's own claims.
    fn check(&self, claim: Claim) -> nix::Result<()> {
        match self.overlapping(claim).find(|held| !(held.shared && claim.shared)) {
            Some(held) => Err(conflict(claim.is_wildcard() || held.is_wildcard())),
            None => Ok(()),
        }
    }

    /// On failure, one of the claim's two ranges may be left locked.
    fn lock(&self, claim: Claim) -> nix::Result<()> {
        let kind = if claim.shared { RangeLock::Shared } else { RangeLock::Exclusive };
        for range in self.locked_by(&claim) {
            if !try_lock_range(&self.file, kind, range.clone())? {
                let is_wildcard = |lock: Range<u64>| lock.end - lock.start > 1 << INSTANCE_BITS;
                let other = conflicting_lock(&self.file, range)?;
                return Err(conflict(claim.is_wildcard() || other.is_some_and(is_wildcard)));
            }
        }
        Ok(())
    }

    /// Unlocks what a claim covers and this instance's remembered claims do not.
    fn unlock(&self, claim: Claim) {
        let kept = self.overlapping(claim).flat_map(|held| self.locked_by(held));
        let mut kept: Vec<_> = kept.collect();
        kept.sort_by_key(|range| range.start);
        for Range { start: mut from, end } in self.locked_by(&claim) {
            for range in kept.iter().filter(|it| it.start < end).chain([&(end..end)]) {
                if from < range.start {
                    let _ = set_lock(&self.file, RangeLock::Unlocked, from..range.start);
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

    /// Replaces a claim with another on the same port, without releasing the port in between.
    pub fn change(&mut self, claim: &mut Claim, wanted: Claim) -> nix::Result<()> {
        self.forget(claim);
        let changed = self.check(wanted).and_then(|()| {
            // Restoring the old claim cannot conflict, since its ranges stayed locked.
            self.lock(wanted).inspect_err(|_| _ = self.lock(*claim))
        });
        let dropped = if changed.is_ok() { std::mem::replace(claim, wanted) } else { wanted };
        self.remember(*claim);
        self.unlock(dropped);
        changed
    }

    /// Frees what this claim covers and this instance's other claims do not.
    pub fn release(&mut self, claim: Claim) {
        self.forget(&claim);
        self.unlock(claim);
    }

    /// The instance that holds a port at an address, or failing that at any. If several share the
    /// port, none of them is listening, so any will do.
    pub fn holder(&self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<u16>> {
        let exact = Claim { space, address, both_families: false, shared: false };
        let wildcard = (Ipv4Addr::UNSPECIFIED, address.port()).into();
        for wanted in [exact, Claim { address: wildcard, both_families: true, ..exact }] {
            if self.overlapping(wanted).next().is_some() {
                return Ok(Some(self.instance));
            }
            for range in wanted.ranges() {
                if let Some(instance) = self.other_holder(range)? {
                    return Ok(Some(instance));
                }
            }
        }
        Ok(None)
    }

    /// Takes a token, or fails with EADDRINUSE.
    pub fn take_token(&mut self, token: u64) -> nix::Result<()> {
        if self.tokens.contains(&token) {
            return Err(Errno::EADDRINUSE);
        }
        let Range { start, end } = token_range(token);
        set_lock(&self.file, RangeLock::Exclusive, start + u64::from(self.instance)..end)?;
        self.tokens.insert(token);
        Ok(())
    }

    /// Frees a token, if this instance has it.
    pub fn release_token(&mut self, token: u64) {
        if self.tokens.remove(&token) {
            let _ = set_lock(&self.file, RangeLock::Unlocked, token_range(token));
        }
    }

    /// The instance that holds a token.
    pub fn token_holder(&self, token: u64) -> nix::Result<Option<u16>> {
        if self.tokens.contains(&token) {
            return Ok(Some(self.instance));
        }
        self.other_holder(token_range(token))
    }

    fn other_holder(&self, range: Range<u64>) -> nix::Result<Option<u16>> {
        let lock = conflicting_lock(&self.file, range)?;
        Ok(lock.map(|lock| lock.start as u16 & ((1 << INSTANCE_BITS) - 1)))
    }
}
