//! Raw registration and posting, for tests that keep the rules.
#![allow(unsafe_code)]

use bnxt_re::*;

/// Registers bytes that the test leaves alone until it has dropped the result.
pub fn register(pd: &ProtectionDomain, bytes: &mut [u8], access: Access) -> RawRegion {
    // SAFETY: each caller keeps the bytes alive, and unborrowed, for as long as the region.
    unsafe { pd.register_raw(bytes.as_mut_ptr(), bytes.len(), access) }.unwrap()
}

/// Posts on entries that name only memory given to [`register`].
pub fn post(qp: &mut QueuePair, request: Request<&[Sge]>) {
    // SAFETY: no reference covers that memory.
    unsafe { qp.post_send_raw(request) }.unwrap();
}
