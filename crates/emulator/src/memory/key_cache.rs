//! An engine's cache of the key table, which needs no lock for a region that it holds.

use super::{Claim, Keys, Region};
use bnxt_re_backend::{Access, Key, KeyFault, KeyRefusal, PdId, QpNum};
use bnxt_re_hw::{Sge, WqeType};
use bnxt_re_os::{Invalidator, Span, TaggedSlots, Transfer};
use std::sync::{Arc, PoisonError, RwLock};

/// Called before a request on this QP reaches pages that have been moved or protected.
pub type OnIndirectAccess = Box<dyn Fn(QpNum, Claim, &Region) + Send>;

const PLACES: usize = 256;

/// A direct-mapped cache of regions. Deregistration removes an entry under the engine's lock, which
/// is how it knows that the engine has finished with the memory. Windows change on the data path,
/// so they are never cached. Nor is a region whose pages have moved or been protected.
pub struct KeyCache {
    regions: TaggedSlots<Region, PLACES>,
    table: Arc<RwLock<Keys>>,
    on_indirect_access: OnIndirectAccess,
}

impl KeyCache {
    pub fn new(table: Arc<RwLock<Keys>>, on_indirect_access: OnIndirectAccess) -> Self {
        Self { regions: TaggedSlots::new(), table, on_indirect_access }
    }

    pub fn forget(&mut self, key: Key) {
        self.regions.remove_if(key.index(), |region| region.key == key);
    }

    /// A way to empty the cache without the engine's lock.
    pub fn invalidator(&self) -> Invalidator<Region> {
        self.regions.invalidator()
    }

    /// The region, if it is cached.
    #[inline(always)]
    pub fn cached(&self, key: Key) -> Option<&Region> {
        self.regions.get(key.index(), key.0)
    }

    /// The claimed bytes, if the region is cached and allows the access.
    #[inline(always)]
    pub fn find(&self, claim: Claim) -> Option<Span<'_>> {
        self.cached(claim.key)?.check(claim).ok()
    }

    /// The memory of an SGE, if a request with this opcode may use it and its pages have not moved.
    #[inline(always)]
    pub fn local(&mut self, sge: Sge, pd: PdId, kind: WqeType) -> Option<Span<'_>> {
        let needed = if kind.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let claim = Claim::of(sge, pd, needed);
        if self.cached(claim.key).is_none() {
            self.load(claim.key);
        }
        self.find(claim)
    }

    /// Caches the region that has this key, if there is one that may be cached.
    #[cold]
    fn load(&mut self, key: Key) {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        let Ok(region) = table.region(key).cloned() else { return };
        drop(table);
        self.regions.insert(key.index(), key.0, region);
        // Checked after the insertion, since an invalidation may have come just before it.
        self.regions.remove_if(key.index(), |region| !region.memory.is_direct());
    }

    /// Carries out a transfer on the claimed bytes, from `skip` on. `through` is the QP by which a
    /// peer claims them. It gives an atomic's result, or `None` if the atomic's word is not
    /// aligned.
    #[inline(always)]
    pub fn transfer(
        &mut self,
        claim: Claim,
        through: Option<QpNum>,
        skip: usize,
        transfer: Transfer<'_>,
    ) -> Result<Option<u64>, Box<KeyRefusal>> {
        match self.find(claim) {
            Some(memory) => transfer.on(memory.split(skip).1).map_err(|_| claim.unmapped()),
            None => self.transfer_uncached(claim, through, skip, transfer),
        }
    }

    #[cold]
    fn transfer_uncached(
        &mut self,
        claim: Claim,
        through: Option<QpNum>,
        skip: usize,
        transfer: Transfer<'_>,
    ) -> Result<Option<u64>, Box<KeyRefusal>> {
        self.load(claim.key);
        if let Some(memory) = self.find(claim) {
            return transfer.on(memory.split(skip).1).map_err(|_| claim.unmapped());
        }
        // The lock is held during the access, so that none outlasts a window's invalidation.
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        let region = match (table.region(claim.key), through) {
            (Err(KeyFault::NotARegion), Some(qp)) => table.window(claim.key, qp),
            (region, _) => region,
        };
        let (region, memory) = region
            .and_then(|region| Ok((region, region.check(claim)?)))
            .map_err(|fault| claim.refused(fault))?;
        if let Some(qp) = through.filter(|_| !region.memory.is_direct()) {
            (self.on_indirect_access)(qp, claim, region);
        }
        region.memory.transfer(memory.split(skip).1, transfer).map_err(|_| claim.unmapped())
    }
}
