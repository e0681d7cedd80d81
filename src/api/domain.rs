//! Protection domains, memory registrations and address handles.

use super::{Device, QpBuilder, QueuePair};
use bnxt_re_backend::{
    Access, AhId, Attempt, Backend, Error, Key, Path, PdId, RegionMemory, Result,
};
use bnxt_re_os::Registered;
use std::sync::Arc;

/// A protection domain (PD): a group of QPs and the memory that they may use. Clones are handles to
/// the same one.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Domain>);

#[derive(Debug)]
struct Domain {
    id: PdId,
    device: Device,
}

impl ProtectionDomain {
    pub(super) fn new(device: Device) -> Result<Self> {
        Ok(Self(Arc::new(Domain { id: device.nic().alloc_pd()?, device })))
    }

    /// Its number, as error messages give it.
    pub fn id(&self) -> PdId {
        self.0.id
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

    /// Makes an address handle for a path, such as `Path::to(endpoint.gid)`.
    pub fn address_handle(&self, path: Path) -> Result<AddressHandle> {
        Ok(AddressHandle { id: self.device().nic().create_ah(self.id(), path)?, pd: self.clone() })
    }

    /// Records, among the device's explanations, a call that this layer has refused.
    pub(super) fn refused(&self, call: &'static str, error: Error) -> Error {
        Attempt::of(call).refused(error, &**self.device().nic())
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
        let key = self.device().nic().reg_mr(self.id(), memory, iova, access.into())?;
        Ok(Registration { key, pd: self.clone() })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // Every user of the PD holds a handle to it, so this fails only in a `fork` child.
        let _ = self.device.nic().dealloc_pd(self.id);
    }
}

/// A registered memory region. Once this is dropped, nothing touches the memory.
#[derive(Debug)]
pub(super) struct Registration {
    pub key: Key,
    pub pd: ProtectionDomain,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let nic = self.pd.device().nic();
        // Another thread may bind a window between the two calls.
        let deregister = || nic.unbind_windows(self.key).and_then(|()| nic.dereg_mr(self.key));
        while let Err(Error::InUse { .. }) = deregister() {}
    }
}

/// An address handle (AH): the destination port of UD sends. Keep it until the sends that use it
/// have completed.
#[derive(Debug)]
pub struct AddressHandle {
    pub(super) id: AhId,
    pd: ProtectionDomain,
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        let _ = self.pd.device().nic().destroy_ah(self.id);
    }
}
