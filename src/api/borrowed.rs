//! Sending borrowed bytes without a copy.
#![allow(unsafe_code)]

use super::domain::Registration;
use super::{Buffers, ProtectionDomain};
use bnxt_re_backend::{Access, RegionMemory, Result};
use bnxt_re_driver::Payload;
use bnxt_re_hw::Sge;
use bnxt_re_os::Registered;
use std::ops::Range;

/// Added to a borrowed region's IOVA. A [`BorrowedSlice`] can outlive its region, whose key may
/// then be reused. No pointer has this bit, so the slice still cannot match a buffer or a region.
const IOVA_TAG: u64 = 1 << 63;

/// A read-only registration of borrowed bytes, from [`ProtectionDomain::with_registered`].
#[derive(Debug)]
pub struct BorrowedRegion {
    registration: Registration,
    iova: u64,
    len: usize,
}

/// Part of a [`BorrowedRegion`], as the data of a SEND or a WRITE.
#[derive(Debug)]
pub struct BorrowedSlice(Sge);

impl ProtectionDomain {
    /// Registers `bytes` for local reads while `act` runs. The emulator touches no page, and a real
    /// device pins them all.
    ///
    /// `act` should wait for the requests that use them. One that the device reaches later fails
    /// with a local protection error.
    ///
    /// ```
    /// # let pd = bnxt_re::Device::private()?.alloc_pd()?;
    /// # let (mut qp, _peer) = pd.connected_pair()?;
    /// # let target = pd.region(4096, bnxt_re::Access::REMOTE_WRITE)?;
    /// let bytes = vec![7; 4096];
    /// pd.with_registered(&bytes, |region| {
    ///     qp.post_send(bnxt_re::Request::write(region.slice(0..4096), target.remote()))?;
    ///     qp.send_cq().wait(std::time::Duration::from_secs(5))?.ok().map(drop)
    /// })??;
    /// assert_eq!(target.to_vec(), bytes);
    /// # Ok::<(), bnxt_re::Error>(())
    /// ```
    pub fn with_registered<R>(
        &self,
        bytes: &[u8],
        act: impl FnOnce(&BorrowedRegion) -> R,
    ) -> Result<R> {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the borrow outlasts the registration, which `act` cannot forget, and which
        // permits no write.
        let memory = unsafe { Registered::unowned(start.cast_mut(), len) };
        let iova = start.addr() as u64 | IOVA_TAG;
        let registration = self.register_at(RegionMemory::Owned(memory), iova, Access::empty())?;
        Ok(act(&BorrowedRegion { registration, iova, len }))
    }
}

impl BorrowedRegion {
    /// The bytes in `range`.
    ///
    /// # Panics
    /// If the range is outside the region, or is 4 GiB or longer.
    #[track_caller]
    pub fn slice(&self, range: Range<usize>) -> BorrowedSlice {
        let is_inside = range.start <= range.end && range.end <= self.len;
        assert!(is_inside, "{range:?} is outside a region of {} bytes", self.len);
        let length = range.len().try_into().expect("a slice is under 4 GiB");
        BorrowedSlice(Sge::new(self.iova + range.start as u64, self.registration.lkey.0, length))
    }
}

impl Payload<Buffers> for BorrowedSlice {
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::once(self.0)
    }

    fn into_token(self) -> Buffers {
        Buffers::default()
    }
}
