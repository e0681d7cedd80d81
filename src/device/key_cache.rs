//! An engine's way to the key table, which takes no lock for a region that it has met.

use super::common::Common;
use super::keys::{Claim, Region};
use crate::control::{Key, KeyFault, KeyRefusal, QpNum};
use crate::memory::Span;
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

    /// The bytes that a local scatter entry claims.
    #[inline(always)]
    pub fn local(&mut self, claim: Claim) -> Result<Span<'_>, KeyRefusal> {
        if self.cached(claim.key).is_none() {
            self.fetch(claim.key).map_err(|fault| claim.refused(fault))?;
        }
        let region = self.cached(claim.key).ok_or(KeyFault::Unknown);
        region.and_then(|region| region.check(claim)).map_err(|fault| claim.refused(fault))
    }

    /// Runs `access` on the bytes that a peer claims through `qp`.
    #[inline(always)]
    pub fn remote<R>(
        &mut self,
        claim: Claim,
        qp: QpNum,
        access: impl FnOnce(Span<'_>) -> R,
    ) -> Result<R, KeyRefusal> {
        // The lock is held during the access, so that none outlasts a window's invalidation.
        let table;
        let span = match self.local(claim) {
            Err(KeyRefusal { fault: KeyFault::NotARegion, .. }) => {
                std::hint::cold_path();
                table = self.common.keys();
                let window = table.window(claim.key, qp);
                window
                    .and_then(|window| window.check(claim))
                    .map_err(|fault| claim.refused(fault))?
            }
            checked => checked?,
        };
        Ok(access(span))
    }

    #[cold]
    fn fetch(&mut self, key: Key) -> Result<(), KeyFault> {
        self.regions[key.index() % PLACES] = Some(self.common.keys().region(key)?.clone());
        Ok(())
    }
}
