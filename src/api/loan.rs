//! Borrowed bytes that requests can send without a copy.
#![allow(unsafe_code)]

use super::domain::Registration;
use super::{Buffers, ProtectionDomain};
use bnxt_re_backend::{Access, Result};
use bnxt_re_driver::Payload;
use bnxt_re_hw::Sge;
use bnxt_re_os::Registered;

/// The registration of a slice, which only this process's own requests can read.
pub(crate) struct Loan(Registration);

/// Some bytes of a loan. A request that comes to them after the loan has ended fails.
#[derive(Debug)]
pub(crate) struct Excerpt(Sge);

impl ProtectionDomain {
    /// Registers `bytes` for as long as `act` runs. No page is touched.
    pub(crate) fn lend<R>(&self, bytes: &[u8], act: impl FnOnce(&Loan) -> R) -> Result<R> {
        // SAFETY: the borrow outlasts the registration, which `act` cannot forget, and which lets
        // nothing write.
        let memory = unsafe { Registered::unowned(bytes.as_ptr().cast_mut(), bytes.len()) };
        Ok(act(&Loan(self.register_memory(memory, Access::empty())?)))
    }
}

impl Loan {
    /// Names a part of the slice, of under 4 GiB. The device checks that it is one.
    pub fn excerpt(&self, part: &[u8]) -> Excerpt {
        Excerpt(Sge::new(part.as_ptr().addr() as u64, self.0.key.0, part.len() as u32))
    }
}

impl Excerpt {
    pub fn len(&self) -> usize {
        self.0.length.get() as usize
    }
}

impl Payload<Buffers> for Excerpt {
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::once(self.0)
    }

    fn into_token(self) -> Buffers {
        Buffers::default()
    }
}
