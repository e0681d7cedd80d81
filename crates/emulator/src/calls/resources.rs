//! The control calls on domains, regions, windows and address handles.

use crate::Nic;
use crate::diagnostics::explain::Used;
use crate::diagnostics::observer::Object;
use crate::handles::AddressHandle;
use crate::keys::Region;
use crate::port::{Destination, MAX_AH};
use bnxt_re_backend::{Access, AhId, Call, Error, Key, Path, PdId, Result, WindowType};
use bnxt_re_os::Registered;

fn check_region(memory: &Registered, start: u64, access: Access) -> Result<()> {
    access.check_for_region()?;
    let length = memory.span().len();
    if start.checked_add(length as u64).is_none() {
        return Err(Error::Invalid(format!(
            "{length} bytes from {start:#x} pass the last address"
        )));
    }
    Ok(())
}

impl Nic {
    /// Makes a protection domain.
    pub fn alloc_pd(&self) -> Result<PdId> {
        self.control(Call::AllocPd, || {
            let pd = PdId(self.objects()?.pds.insert(|_| Ok(()))?);
            self.common.observe(|observer| observer.created(Object::Pd(pd)));
            Ok(pd)
        })
    }

    /// Destroys a protection domain that nothing uses.
    pub fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        self.control(Call::DeallocPd, || {
            let mut objects = self.objects()?;
            objects
                .pds
                .remove(pd.0)
                .map_err(|error| objects.name_users(error, Used::Pd(pd), &self.common))?;
            self.common.observe(|observer| observer.destroyed(Object::Pd(pd)));
            Ok(())
        })
    }

    /// Registers memory, which requests will address from `start`. The key is local and remote.
    pub fn register(
        &self,
        pd: PdId,
        memory: Registered,
        start: u64,
        access: Access,
    ) -> Result<Key> {
        self.control(Call::RegMr, || {
            check_region(&memory, start, access)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let key = self.common.keys_mut().add_region(pd, access, start, memory)?;
            self.show_region(key);
            objects.pds.count_user(pd.0, 1);
            Ok(key)
        })
    }

    /// Replaces a region with another under the same key. A refusal leaves the old one as it was.
    pub fn reregister(
        &self,
        key: Key,
        pd: PdId,
        memory: Registered,
        start: u64,
        access: Access,
    ) -> Result<()> {
        self.control(Call::ReregMr, || {
            check_region(&memory, start, access)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let old =
                self.common.keys_mut().replace_region(Region { key, pd, access, start, memory });
            let old =
                old.map_err(|error| objects.name_users(error, Used::Region(key), &self.common))?;
            objects.pds.count_user(pd.0, 1);
            drop(objects);
            let withdrawn = self.withdraw(old);
            self.show_region(key);
            withdrawn
        })
    }

    fn show_region(&self, key: Key) {
        self.common.observe(|observer| {
            if let Ok(region) = self.common.keys().region(key) {
                observer.registered(region);
            }
        });
    }

    /// Unbinds every window on a region.
    pub fn close_windows(&self, region: Key) -> Result<()> {
        self.check_owner().map(|()| self.common.keys_mut().close_windows(region))
    }

    /// Deregisters a region with no windows. On return, nothing touches its memory.
    pub fn deregister(&self, key: Key) -> Result<()> {
        self.control(Call::DeregMr, || {
            self.check_owner()?;
            let removed = self.common.keys_mut().remove_region(key);
            match removed {
                Ok(region) => self.withdraw(region),
                Err(error) => {
                    Err(self.objects()?.name_users(error, Used::Region(key), &self.common))
                }
            }
        })
    }

    /// Ends every use of a region that has left the key table.
    fn withdraw(&self, region: Region) -> Result<()> {
        self.common.observe(|observer| observer.destroyed(Object::Region(region.key)));
        self.cells.iter().for_each(|cell| cell.engine.lock().forget_region(region.key));
        self.objects()?.pds.count_user(region.pd.0, -1);
        Ok(())
    }

    /// Makes a window, and gives its first key.
    pub fn alloc_window(&self, pd: PdId, kind: WindowType) -> Result<Key> {
        self.control(Call::AllocMw, || {
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let key = self.common.keys_mut().add_window(pd, kind)?;
            self.common.observe(|observer| observer.created(Object::Window(key)));
            objects.pds.count_user(pd.0, 1);
            Ok(key)
        })
    }

    /// Destroys the window that has, or has had, this key.
    pub fn dealloc_window(&self, key: Key) -> Result<()> {
        self.control(Call::DeallocMw, || {
            let mut objects = self.objects()?;
            let pd = self.common.keys_mut().remove_window(key)?;
            self.common.observe(|observer| observer.destroyed(Object::Window(key)));
            objects.pds.count_user(pd.0, -1);
            Ok(())
        })
    }

    /// Makes an address handle.
    pub fn create_ah(&self, pd: PdId, path: Path) -> Result<AhId> {
        self.control(Call::CreateAh, || {
            let destination = Destination::resolve(path, &self.common)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let mut handles = self.common.address_handles.lock();
            if handles.len() == MAX_AH {
                return Err(Error::Exhausted { what: "address handles", limit: MAX_AH });
            }
            objects.pds.count_user(pd.0, 1);
            let ah = AhId(handles.insert(AddressHandle { pd, destination }) as u32);
            self.common.observe(|observer| observer.created(Object::AddressHandle(ah)));
            Ok(ah)
        })
    }

    /// Destroys an address handle.
    pub fn destroy_ah(&self, ah: AhId) -> Result<()> {
        self.control(Call::DestroyAh, || {
            let mut objects = self.objects()?;
            let handle = self.common.address_handles.remove(ah);
            let handle = handle.ok_or(Error::NotFound { what: "address handle", handle: ah.0 })?;
            objects.pds.count_user(handle.pd.0, -1);
            self.common.observe(|observer| observer.destroyed(Object::AddressHandle(ah)));
            Ok(())
        })
    }
}
