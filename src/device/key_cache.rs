//! An engine's way to the key table, which takes no lock for a region that it has met.

use super::common::Common;
use super::keys::{Claim, Region};
use crate::control::{Access, Key, KeyFault, KeyRefusal, PdId, QpNum};
use crate::memory::Span;
use bnxt_re_hw::{Sge, WqeType};
use std::sync::Arc;

const PLACES: usize = 256;

/// Copies of regions. Deregistration removes the copy under the engine's lock, which is how it
/// knows that the engine has finished with the memory. Windows change on the data path, so
/// they are never cached.
pub struct KeyCache {
    regions: Box<[Option<Region>; PLACES]>,
    common: Arc<Common>,
}

impl KeyCache {
    pub fn new(common: Arc<Common>) -> Self {
        Self { regions: Box::new([const { None }; PLACES]), common }
    }

    pub fn forget(&mut self, key: Key) {
        self.regions[key.index() % PLACES].take_if(|region| region.key == key);
    }

    /// The region, if it is the one last used in its place.
    #[inline(always)]
    pub fn cached(&self, key: Key) -> Option<&Region> {
        self.regions[key.index() % PLACES].as_ref().filter(|region| region.key == key)
    }

    /// The claimed bytes, if the region is cached and the claim is good.
    #[inline(always)]
    pub fn find(&self, claim: Claim) -> Option<Span<'_>> {
        self.cached(claim.key)?.check(claim).ok()
    }

    /// The memory of a scatter entry, if a request of this type may use it.
    #[inline(always)]
    pub fn local(&mut self, sge: Sge, pd: PdId, kind: WqeType) -> Option<Span<'_>> {
        let needed = if kind.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let claim = Claim::of(sge, pd, needed);
        if self.cached(claim.key).is_none() {
            self.load(claim).ok()?;
        }
        self.find(claim)
    }

    /// Makes [`Self::find`] succeed, or says why it cannot.
    #[cold]
    pub fn load(&mut self, claim: Claim) -> Result<(), Box<KeyRefusal>> {
        let refused = |fault| Box::new(claim.refused(fault));
        let region = self.common.keys().region(claim.key).map_err(refused)?.clone();
        self.regions[claim.key.index() % PLACES]
            .insert(region)
            .check(claim)
            .map(drop)
            .map_err(refused)
    }

    /// Runs `access` on the bytes that a peer claims through `qp`.
    #[inline(always)]
    pub fn remote<R>(
        &mut self,
        claim: Claim,
        qp: QpNum,
        access: impl FnOnce(Span<'_>) -> R,
    ) -> Result<R, Box<KeyRefusal>> {
        // The lock is held during the access, so that none outlasts a window's invalidation.
        let table;
        let span = loop {
            if let Some(span) = self.find(claim) {
                break span;
            }
            match self.load(claim) {
                Err(refusal) if refusal.fault == KeyFault::NotARegion => {
                    table = self.common.keys();
                    let window = table.window(claim.key, qp).and_then(|window| window.check(claim));
                    break window.map_err(|fault| claim.refused(fault))?;
                }
                loaded => loaded?,
            }
        };
        Ok(access(span))
    }
}
