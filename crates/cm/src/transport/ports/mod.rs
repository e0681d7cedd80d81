//! The fabric's rdma_cm ports, and the *tokens* that show which instance owns a connection to
//! another host.
//!
//! Both are keys in a hash table that the instances share (`table`). A few file locks show which
//! instances are alive (`instance`). A claim holds up to four keys and conflicts with up to eight,
//! however many other claims there are.

mod instance;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;

pub use instance::FORMAT;

use crate::protocol::PortSpace;
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_os::secret;
use nix::errno::Errno;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use table::{Key, Table};

// The fields of a key, from the most significant: port space and port, family, shared, scope.
const PORT_SHIFT: u32 = 31;
const IPV6: u64 = 1 << 30;
const SHARED: u64 = 1 << 29;
const ADDRESS_BITS: u32 = 28;

// The scopes.
const WILDCARD: u64 = 0;
/// Held with each single address, so that a wildcard finds its conflicts in one look-up.
const SOME_ADDRESS: u64 = 1;
/// The bits below this one have the address.
const ADDRESS: u64 = 1 << ADDRESS_BITS;
/// The bits below this one, and the port's field, have the token.
const TOKEN: u64 = ADDRESS >> 1;

fn scope(key: Key) -> u64 {
    key.0 % SHARED
}

fn token_key(token: u64) -> Key {
    Key((token / TOKEN) << PORT_SHIFT | TOKEN | (token % TOKEN))
}

/// The index of a port among those of all the port spaces.
fn port_index(space: PortSpace, port: u16) -> u64 {
    (space as u64) << 16 | u64::from(port)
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
        port_index(self.space, self.address.port())
    }

    /// The scope of the claim's address. `None` for a wildcard.
    fn address_scope(&self) -> Option<u64> {
        let mut bits = match self.address.ip() {
            ip if ip.is_unspecified() => return None,
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        // If two addresses of one host fold to the same value, they merely cannot share a port.
        let mut folded = 0;
        while bits != 0 {
            folded ^= bits as u64 % ADDRESS;
            bits >>= ADDRESS_BITS;
        }
        Some(ADDRESS | folded)
    }

    /// The key for each of these scopes and values of the shared bit, in each of the families.
    fn keys(&self, scopes: &[u64], sharing: &[u64]) -> Vec<Key> {
        let own = self.port() << PORT_SHIFT | if self.address.is_ipv6() { IPV6 } else { 0 };
        let mut keys = Vec::new();
        for family in &[own, own ^ IPV6][..1 + usize::from(self.both_families)] {
            for scope in scopes {
                keys.extend(sharing.iter().map(|shared| Key(family | shared | scope)));
            }
        }
        keys
    }

    fn held_keys(&self) -> Vec<Key> {
        let sharing = [if self.shared { SHARED } else { 0 }];
        match self.address_scope() {
            Some(address) => self.keys(&[address, SOME_ADDRESS], &sharing),
            None => self.keys(&[WILDCARD], &sharing),
        }
    }

    fn conflicting_keys(&self) -> Vec<Key> {
        let sharing: &[u64] = if self.shared { &[0] } else { &[0, SHARED] };
        self.keys(&[self.address_scope().unwrap_or(SOME_ADDRESS), WILDCARD], sharing)
    }
}

/// One instance's view of the fabric's ports.
#[derive(Debug)]
pub struct Ports {
    table: Table,
}

impl Ports {
    /// Takes the lowest free instance number.
    pub fn open(fabric: &Fabric) -> io::Result<Self> {
        let (table, erased) = Table::open(fabric)?;
        let ports = Self { table };
        for key in erased.into_iter().filter(|&key| scope(key) <= SOME_ADDRESS) {
            ports.mark(key.0 >> PORT_SHIFT, false);
        }
        Ok(ports)
    }

    /// This instance's number, which is unique on the fabric until this is dropped.
    pub fn instance(&self) -> u16 {
        self.table.instance()
    }

    /// Marks a port as used or unused. Marks only order the search for an ephemeral port, so a
    /// wrong one costs nothing but time.
    fn mark(&self, port: u64, is_used: bool) {
        let (word, bit) = (&self.table.port_bits()[port as usize / 64], 1 << (port % 64));
        _ = if is_used { word.fetch_or(bit, Relaxed) } else { word.fetch_and(!bit, Relaxed) };
    }

    fn first_unmarked(&self, Range { mut start, end }: Range<u64>) -> Option<u64> {
        let words = self.table.port_bits();
        while start < end {
            match !words[start as usize / 64].load(Relaxed) >> (start % 64) {
                0 => start = (start | 63) + 1,
                bits => {
                    return Some(start + u64::from(bits.trailing_zeros())).filter(|&it| it < end);
                }
            }
        }
        None
    }

    /// Adds keys of one port or token, unless an instance holds a key of `conflicts`. One of this
    /// instance's references to each key of `replaced` is not counted.
    ///
    /// Of several instances that pass the check together, one advances the version. The others
    /// withdraw their keys and check again, so none waits.
    fn acquire(
        &mut self,
        subject: u64,
        keys: &[Key],
        conflicts: &[Key],
        replaced: &[Key],
    ) -> nix::Result<()> {
        loop {
            let version = self.table.version(subject).load(SeqCst);
            for &key in conflicts {
                if self.table.references(key) > usize::from(replaced.contains(&key))
                    || self.table.other_holder(key)?.is_some()
                {
                    let has_wildcard = scope(key) <= SOME_ADDRESS;
                    return Err(if has_wildcard {
                        Errno::EADDRNOTAVAIL
                    } else {
                        Errno::EADDRINUSE
                    });
                }
            }
            for (index, &key) in keys.iter().enumerate() {
                self.table.add(key).inspect_err(|_| self.remove(&keys[..index]))?;
            }
            let next = version.wrapping_add(1);
            if self.table.version(subject).compare_exchange(version, next, SeqCst, SeqCst).is_ok() {
                return Ok(());
            }
            self.remove(keys);
        }
    }

    fn remove(&mut self, keys: &[Key]) {
        keys.iter().for_each(|&key| self.table.remove(key));
    }

    /// Takes a port. As in Linux, a conflict gives EADDRNOTAVAIL if either claim is a wildcard,
    /// and otherwise EADDRINUSE.
    pub fn take(&mut self, claim: Claim) -> nix::Result<()> {
        self.mark(claim.port(), true);
        self.acquire(claim.port(), &claim.held_keys(), &claim.conflicting_keys(), &[])
    }

    /// Takes a port of the range that nothing else holds at the claim's address. The search starts
    /// at a random port, and tries the unmarked ones first.
    pub fn take_any(&mut self, wanted: Claim, range: RangeInclusive<u16>) -> nix::Result<Claim> {
        let [low, high] = [range.start(), range.end()].map(|&it| port_index(wanted.space, it));
        let first = low + secret() % (high + 1 - low);
        for tries_all in [false, true] {
            for mut rest in [first..high + 1, low..first] {
                while let Some(port) =
                    if tries_all { rest.next() } else { self.first_unmarked(rest.clone()) }
                {
                    rest.start = port + 1;
                    let mut claim = Claim { shared: false, ..wanted };
                    claim.address.set_port(port as u16);
                    match self.take(claim) {
                        Err(Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => continue,
                        taken => taken?,
                    }
                    // On failure the port just stays exclusive.
                    let as_wanted = Claim { shared: wanted.shared, ..claim };
                    let _ = self.change(&mut claim, as_wanted);
                    return Ok(claim);
                }
            }
        }
        Err(Errno::EADDRNOTAVAIL)
    }

    /// Replaces a claim with another on the same port, without releasing the port in between.
    pub fn change(&mut self, claim: &mut Claim, wanted: Claim) -> nix::Result<()> {
        if *claim == wanted {
            return Ok(());
        }
        // A record that conflicts with the old claim is about to be withdrawn.
        let (mut conflicts, excluded) = (wanted.conflicting_keys(), claim.conflicting_keys());
        conflicts.retain(|key| !excluded.contains(key));
        let replaced = claim.held_keys();
        self.acquire(claim.port(), &wanted.held_keys(), &conflicts, &replaced)?;
        self.remove(&replaced);
        *claim = wanted;
        Ok(())
    }

    /// Frees what this claim covers and this instance's other claims do not.
    pub fn release(&mut self, claim: Claim) {
        self.remove(&claim.held_keys());
        self.mark(claim.port(), false);
    }

    /// An instance that holds one of the keys: this one, if it does.
    fn holder_of(&mut self, keys: &[Key]) -> nix::Result<Option<u16>> {
        if keys.iter().any(|&key| self.table.references(key) > 0) {
            return Ok(Some(self.instance()));
        }
        keys.iter().find_map(|&key| self.table.other_holder(key).transpose()).transpose()
    }

    /// The instance that holds a port at an address, or failing that at any. If several share the
    /// port, none of them is listening, so any will do.
    pub fn holder(&mut self, space: PortSpace, address: SocketAddr) -> nix::Result<Option<u16>> {
        let exact = Claim { space, address, both_families: false, shared: false };
        let wildcard = (Ipv4Addr::UNSPECIFIED, address.port()).into();
        let any = Claim { address: wildcard, both_families: true, ..exact };
        loop {
            let version = self.table.version(exact.port()).load(SeqCst);
            let holder = match self.holder_of(&exact.conflicting_keys())? {
                None => self.holder_of(&any.conflicting_keys())?,
                found => found,
            };
            // A claim that changed during the search may have been missed under both its keys.
            if self.table.version(exact.port()).load(SeqCst) == version {
                return Ok(holder);
            }
        }
    }

    /// Takes a token of up to 45 bits, or fails with EADDRINUSE.
    pub fn take_token(&mut self, token: u64) -> nix::Result<()> {
        let keys = [token_key(token)];
        self.acquire(token, &keys, &keys, &[])
    }

    /// Frees a token, if this instance has it.
    pub fn release_token(&mut self, token: u64) {
        self.table.remove(token_key(token));
    }

    /// The instance that holds a token.
    pub fn token_holder(&mut self, token: u64) -> nix::Result<Option<u16>> {
        self.holder_of(&[token_key(token)])
    }
}
