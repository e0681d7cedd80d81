//! Protection domains, memory registrations and address handles.

use super::backend::ByBackend;
use super::{Device, QpBuilder, QueuePair};
use bnxt_re_backend::{
    Access, AhId, Attempt, Backend, Error, Key, Path, PdId, RegionMemory, Result,
};
use bnxt_re_emulator::Nic;
use bnxt_re_os::Registered;
use std::fmt;
use std::sync::Arc;

/// A protection domain (PD): a group of QPs and the memory that they may use. Clones are handles to
/// the same one.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Domain>);

struct Domain {
    pd: ByBackend<EmulatedPd, Arc<bnxt_re_verbs::Pd>>,
    device: Device,
}

pub(super) struct EmulatedPd {
    pub id: PdId,
    pub nic: Arc<Nic>,
}

impl ProtectionDomain {
    pub(super) fn new(device: Device) -> Result<Self> {
        let pd = match &device.0 {
            ByBackend::Emulated(nic) => {
                ByBackend::Emulated(EmulatedPd { id: nic.alloc_pd()?, nic: Arc::clone(nic) })
            }
            ByBackend::Verbs(real) => ByBackend::Verbs(bnxt_re_verbs::Pd::new(&real.context)?),
        };
        Ok(Self(Arc::new(Domain { pd, device })))
    }

    pub(super) fn backend(&self) -> &ByBackend<EmulatedPd, Arc<bnxt_re_verbs::Pd>> {
        &self.0.pd
    }

    /// Its number, as error messages give it.
    pub fn id(&self) -> PdId {
        match self.backend() {
            ByBackend::Emulated(pd) => pd.id,
            ByBackend::Verbs(pd) => pd.id(),
        }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A builder for QPs. `pd.qp().rc()` gives one with the defaults.
    pub fn qp(&self) -> QpBuilder {
        QpBuilder::new(self.clone())
    }

    /// Two RC QPs with the defaults, connected to each other, each with a CQ of its own.
    pub fn connected_pair(&self) -> Result<(QueuePair, QueuePair)> {
        let (mut a, mut b) = (self.qp().rc()?, self.qp().rc()?);
        a.connect(b.endpoint())?;
        b.connect(a.endpoint())?;
        Ok((a, b))
    }

    /// Makes an address handle for a path, such as a peer's [`Endpoint::path`](crate::Endpoint::path).
    pub fn address_handle(&self, path: Path) -> Result<AddressHandle> {
        let (id, real) = match self.backend() {
            ByBackend::Emulated(pd) => (pd.nic.create_ah(pd.id, path)?, None),
            ByBackend::Verbs(pd) => {
                bnxt_re_verbs::Ah::new(pd, path).map(|ah| (ah.id(), Some(ah)))?
            }
        };
        Ok(AddressHandle { id, _real: real, pd: self.clone() })
    }

    /// Records, among the emulator's explanations, a call that this layer has refused.
    pub(super) fn refused(&self, call: &'static str, error: Error) -> Error {
        match self.backend() {
            ByBackend::Emulated(pd) => Attempt::of(call).refused(error, &*pd.nic),
            ByBackend::Verbs(_) => error,
        }
    }

    pub(super) fn register_memory(
        &self,
        memory: Registered,
        access: Access,
    ) -> Result<Registration> {
        let iova = memory.span().address() as u64;
        self.register_at(RegionMemory::Owned(memory), iova, access)
    }

    pub(super) fn register_at(
        &self,
        memory: RegionMemory,
        iova: u64,
        access: Access,
    ) -> Result<Registration> {
        let (lkey, rkey, real) = match self.backend() {
            ByBackend::Emulated(pd) => {
                pd.nic.reg_mr(pd.id, memory, iova, access.into()).map(|key| (key, key, None))?
            }
            ByBackend::Verbs(pd) => bnxt_re_verbs::Mr::new(pd, memory, iova, access)
                .map(|mr| (mr.lkey(), mr.rkey(), Some(mr)))?,
        };
        Ok(Registration { lkey, rkey, _real: real, pd: self.clone() })
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProtectionDomain({} on {})", self.id(), self.device().name())
    }
}

impl Drop for EmulatedPd {
    fn drop(&mut self) {
        // Every user of the PD holds a handle to it, so this fails only in a `fork` child.
        let _ = self.nic.dealloc_pd(self.id);
    }
}

/// A registered memory region. Once this is dropped, nothing touches the memory.
pub(super) struct Registration {
    pub lkey: Key,
    pub rkey: Key,
    /// A real device's region, which deregisters itself.
    _real: Option<bnxt_re_verbs::Mr>,
    pd: ProtectionDomain,
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {} in {:?}", self.rkey, self.pd)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let ByBackend::Emulated(EmulatedPd { nic, .. }) = self.pd.backend() else { return };
        // Another thread may bind a window between the two calls.
        let deregister = || nic.unbind_windows(self.rkey).and_then(|()| nic.dereg_mr(self.rkey));
        while let Err(Error::InUse { .. }) = deregister() {}
    }
}

/// An address handle (AH): the destination port of UD sends. Keep it until the sends that use it
/// have completed.
pub struct AddressHandle {
    pub(super) id: AhId,
    /// A real device's handle, which destroys itself.
    _real: Option<bnxt_re_verbs::Ah>,
    pd: ProtectionDomain,
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle({})", self.id)
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if let ByBackend::Emulated(pd) = self.pd.backend() {
            let _ = pd.nic.destroy_ah(self.id);
        }
    }
}
