//! The access check. Every route uses it: [`QpAccess`] holds the rules of the responder's QP, and
//! [`Region::check`] those of the key.

use bnxt_re_backend::{Access, Key, KeyFault, KeyRefusal, PdId, QpAttributes, Refusal};
use bnxt_re_hw::{Sge, WqeType};
use bnxt_re_os::{Registered, Span};

/// A memory region, or the part of one that a window is bound to.
#[derive(Clone, Debug)]
pub struct Region {
    /// Its lkey and rkey.
    pub key: Key,
    /// Its protection domain.
    pub pd: PdId,
    /// Its access flags.
    pub access: Access,
    /// The address by which requests name the first byte.
    pub start: u64,
    /// Its bytes.
    pub memory: Registered,
}

/// An access that a request wants to make through a key.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The lkey or rkey.
    pub key: Key,
    /// The protection domain of the QP or SRQ.
    pub pd: PdId,
    /// The access flags that it needs.
    pub needed: Access,
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub length: u64,
}

impl Claim {
    /// The claim on the whole of an SGE.
    #[inline]
    pub(crate) fn of(sge: Sge, pd: PdId, needed: Access) -> Self {
        Self {
            key: Key(sge.lkey.get()),
            pd,
            needed,
            address: sge.address.get(),
            length: sge.length.get().into(),
        }
    }

    #[cold]
    pub(crate) fn unmapped(self) -> Box<KeyRefusal> {
        Box::new(self.refused(KeyFault::Unmapped))
    }

    pub(crate) fn refused(self, fault: KeyFault) -> KeyRefusal {
        KeyRefusal { key: self.key, address: self.address, length: self.length, fault }
    }
}

impl Region {
    /// The claimed bytes, if the region's domain, flags and bounds allow the access.
    #[inline(always)]
    pub fn check(&self, claim: Claim) -> Result<Span<'_>, KeyFault> {
        if self.pd != claim.pd {
            return Err(KeyFault::OtherDomain { owner: self.pd, user: claim.pd });
        }
        if !self.access.contains(claim.needed) {
            return Err(KeyFault::Rights { needed: claim.needed, granted: self.access });
        }
        let whole = self.memory.span();
        // An address before the start wraps to an offset past any end.
        whole
            .get(claim.address.wrapping_sub(self.start) as usize, claim.length as usize)
            .ok_or(KeyFault::Bounds { start: self.start, length: whole.len() as u64 })
    }
}

/// The access flag that a one-sided request needs.
#[inline]
fn needed_for(kind: WqeType) -> Access {
    match kind {
        _ if kind.is_write() => Access::REMOTE_WRITE,
        WqeType::RDMA_READ => Access::REMOTE_READ,
        _ => Access::REMOTE_ATOMIC,
    }
}

/// What a QP lets its peer do.
#[derive(Clone, Copy, Default)]
pub struct QpAccess {
    pd: PdId,
    /// `qp_access_flags`.
    flags: Access,
    /// The same, less READ and atomics if `max_dest_rd_atomic` is 0.
    allowed: Access,
}

impl QpAccess {
    pub fn new(pd: PdId, attributes: &QpAttributes) -> Self {
        let flags = attributes.access.unwrap_or_default();
        let allowed = match attributes.max_dest_rd_atomic.unwrap_or(0) {
            0 => flags - Access::REMOTE_READ - Access::REMOTE_ATOMIC,
            _ => flags,
        };
        Self { pd, flags, allowed }
    }

    /// For a direct mapping, whose region has only the flags that [`Self::rights_on`] gave.
    #[inline]
    pub fn unrestricted(pd: PdId) -> Self {
        Self { pd, flags: Access::all(), allowed: Access::all() }
    }

    /// Checks a one-sided request against the QP, and gives what to check against its rkey.
    #[inline]
    pub fn claim(
        self,
        kind: WqeType,
        (key, address): (Key, u64),
        length: u32,
    ) -> Result<Claim, Refusal> {
        let needed = needed_for(kind);
        if !self.allowed.contains(needed) {
            let has_flag = self.flags.contains(needed);
            return Err(if has_flag { Refusal::NoReadDepth } else { Refusal::QpAccess(needed) });
        }
        if kind.is_atomic() && !address.is_multiple_of(8) {
            return Err(Refusal::Misaligned { address });
        }
        Ok(Claim { key, pd: self.pd, needed, address, length: length.into() })
    }

    /// The accesses to a region that pass both checks, if it is in the QP's domain.
    pub fn rights_on(self, region: &Region) -> Option<Access> {
        (region.pd == self.pd).then_some(self.allowed & region.access)
    }
}
