//! The key table, which holds a NIC's regions and windows.

use super::rkey_randomisation::RkeyRandomisation;
use super::{Claim, Region};
use crate::port::MAX_KEYS;
use bnxt_re_backend::{Access, Error, Key, KeyFault, KeyRefusal, PdId, QpNum, Result, WindowType};
use bnxt_re_hw::{BindAccess, BindFlags, BindHeader};
use bnxt_re_os::Registered;
use std::collections::VecDeque;

/// Free indices held back, so that a stale key stays stale for long.
const QUARANTINE: usize = 64;

#[derive(Debug)]
struct Binding {
    region: Region,
    parent: Key,
    /// For type 2, the only QP that may use it.
    qp: Option<QpNum>,
}

#[derive(Debug)]
enum Holder {
    Nobody { was_window: bool },
    Region { region: Region, windows: usize },
    Window { pd: PdId, kind: WindowType, binding: Option<Binding>, has_been_bound: bool },
}

#[derive(Debug)]
struct Entry {
    key: Key,
    /// The last key of the region or window that had this entry before.
    former: Option<Key>,
    holder: Holder,
}

/// Every key of a device.
#[derive(Debug)]
pub struct Keys {
    /// Index 0 is never used, so that a zeroed key is never valid.
    entries: Vec<Entry>,
    free: VecDeque<usize>,
    /// If `None`, a key's index is its position in `entries` plus one.
    rkey_randomisation: Option<RkeyRandomisation>,
}

impl Keys {
    /// An empty table. One that faces a network gives keys that are hard to guess.
    pub fn new(faces_network: bool) -> Self {
        let rkey_randomisation = faces_network.then(RkeyRandomisation::default);
        Self { entries: Vec::new(), free: VecDeque::new(), rkey_randomisation }
    }

    /// How many regions and windows there are.
    pub fn count(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// Where a key's entry would be.
    fn place(&self, key: Key) -> usize {
        match &self.rkey_randomisation {
            None => key.index().wrapping_sub(1),
            Some(rkey_randomisation) => rkey_randomisation.place(key).unwrap_or(usize::MAX),
        }
    }

    fn entry(&self, key: Key) -> Result<&Holder, KeyFault> {
        match self.entries.get(self.place(key)) {
            Some(entry) if entry.key == key => Ok(&entry.holder),
            Some(entry) if entry.former == Some(key) => Err(KeyFault::Revoked),
            Some(entry) if entry.key.index() == key.index() => Err(match entry.holder {
                Holder::Window { .. } => KeyFault::NotCurrent,
                Holder::Nobody { was_window: true } => KeyFault::Revoked,
                _ => KeyFault::Unknown,
            }),
            _ => Err(KeyFault::Unknown),
        }
    }

    fn at(&mut self, key: Key) -> Option<&mut Entry> {
        let place = self.place(key);
        self.entries.get_mut(place).filter(|entry| entry.key.index() == key.index())
    }

    fn insert(&mut self, holder: impl FnOnce(Key) -> Holder) -> Result<Key> {
        if self.free.len() <= QUARANTINE && self.entries.len() < MAX_KEYS {
            let index = self.entries.len() as u32 + 1;
            // Neighbours get unrelated low bytes, so that arithmetic on a key does not pass.
            let key = Key(index << 8 | index.wrapping_mul(0x9e37_79b9) >> 24);
            let key =
                self.rkey_randomisation.as_mut().map_or(key, |it| it.new_key(self.entries.len()));
            self.entries.push(Entry { key, former: None, holder: holder(key) });
            return Ok(key);
        }
        let place =
            self.free.pop_front().ok_or(Error::Exhausted { what: "keys", limit: MAX_KEYS })?;
        let entry = &mut self.entries[place];
        let key = self.rkey_randomisation.as_mut().map_or(entry.key.next(), |it| it.new_key(place));
        *entry = Entry { key, former: Some(entry.key), holder: holder(key) };
        Ok(key)
    }

    fn remove(&mut self, key: Key) -> Holder {
        let place = self.place(key);
        self.free.push_back(place);
        let holder = &mut self.entries[place].holder;
        let was_window = matches!(holder, Holder::Window { .. });
        std::mem::replace(holder, Holder::Nobody { was_window })
    }

    pub fn add_region(
        &mut self,
        pd: PdId,
        access: Access,
        start: u64,
        memory: Registered,
    ) -> Result<Key> {
        self.insert(|key| Holder::Region {
            region: Region { key, pd, access, start, memory },
            windows: 0,
        })
    }

    pub fn remove_region(&mut self, key: Key) -> Result<Region> {
        let region = self.unbound_region(key)?;
        self.remove(key);
        Ok(region)
    }

    /// Replaces the region that has the same key, and returns the old one.
    pub fn replace_region(&mut self, region: Region) -> Result<Region> {
        let old = self.unbound_region(region.key)?;
        let place = self.place(old.key);
        self.entries[place].holder = Holder::Region { region, windows: 0 };
        Ok(old)
    }

    fn unbound_region(&self, key: Key) -> Result<Region> {
        match self.entry(key) {
            Ok(Holder::Region { region, windows: 0 }) => Ok(region.clone()),
            Ok(&Holder::Region { windows, .. }) => {
                Err(Error::Busy { what: "region", users: windows })
            }
            _ => Err(Error::NotFound { what: "region with key", handle: key.0 }),
        }
    }

    /// Each region's key and domain.
    pub fn region_owners(&self) -> impl Iterator<Item = (Key, PdId)> {
        self.entries.iter().filter_map(|entry| match &entry.holder {
            Holder::Region { region, .. } => Some((entry.key, region.pd)),
            _ => None,
        })
    }

    /// Each window's key and domain, and the region that it is bound to.
    pub fn window_owners(&self) -> impl Iterator<Item = (Key, PdId, Option<Key>)> {
        self.entries.iter().filter_map(|entry| match &entry.holder {
            Holder::Window { pd, binding, .. } => {
                Some((entry.key, *pd, binding.as_ref().map(|binding| binding.parent)))
            }
            _ => None,
        })
    }

    /// Unbinds every window on a region.
    pub fn close_windows(&mut self, region: Key) {
        if matches!(self.entry(region), Ok(Holder::Region { windows: 1.., .. })) {
            let on_region = self.window_owners().filter(|&(.., parent)| parent == Some(region));
            let windows: Vec<Key> = on_region.map(|(window, ..)| window).collect();
            windows.into_iter().for_each(|window| self.rebind(window, None));
        }
    }

    pub fn add_window(&mut self, pd: PdId, kind: WindowType) -> Result<Key> {
        self.insert(|_| Holder::Window { pd, kind, binding: None, has_been_bound: false })
    }

    /// Frees the window at this key's index, whatever its key is now, and says whose it was.
    pub fn remove_window(&mut self, key: Key) -> Result<PdId> {
        let Some(&mut Entry { holder: Holder::Window { pd, .. }, key, .. }) = self.at(key) else {
            return Err(Error::NotFound { what: "window with key", handle: key.0 });
        };
        self.rebind(key, None);
        self.remove(key);
        Ok(pd)
    }

    /// The region that a key names, unless it names a window.
    pub fn region(&self, key: Key) -> Result<&Region, KeyFault> {
        match self.entry(key)? {
            Holder::Region { region, .. } => Ok(region),
            Holder::Window { .. } => Err(KeyFault::NotARegion),
            Holder::Nobody { .. } => Err(KeyFault::Revoked),
        }
    }

    /// The memory that a window gives to a request that comes through `qp`.
    pub fn window(&self, key: Key, qp: QpNum) -> Result<&Region, KeyFault> {
        match self.entry(key)? {
            Holder::Window { binding: Some(binding), .. } => match binding.qp {
                Some(owner) if owner != qp => Err(KeyFault::OtherQp(owner)),
                _ => Ok(&binding.region),
            },
            Holder::Window { has_been_bound: false, .. } => Err(KeyFault::NeverBound),
            _ => Err(KeyFault::Revoked),
        }
    }

    /// Gives the window at this key's index that key and binding.
    fn rebind(&mut self, key: Key, new: Option<Binding>) {
        let new_parent = new.as_ref().map(|binding| binding.parent);
        let Some(Entry {
            key: current,
            holder: Holder::Window { binding, has_been_bound, .. },
            ..
        }) = self.at(key)
        else {
            return;
        };
        (*current, *has_been_bound) = (key, *has_been_bound || new.is_some());
        let old_parent = std::mem::replace(binding, new).map(|binding| binding.parent);
        for (parent, change) in [(new_parent, 1), (old_parent, -1)] {
            if let Some(Entry { holder: Holder::Region { windows, .. }, .. }) =
                parent.and_then(|key| self.at(key))
            {
                *windows = windows.wrapping_add_signed(change);
            }
        }
    }

    /// Checks that the window at this key's index is of the type and domain, and says whether
    /// it is bound.
    fn check_window(&mut self, key: Key, wanted: WindowType, user: PdId) -> Result<bool, KeyFault> {
        match &self.at(key).ok_or(KeyFault::Unknown)?.holder {
            Holder::Nobody { .. } => Err(KeyFault::Revoked),
            &Holder::Window { pd: owner, .. } if owner != user => {
                Err(KeyFault::OtherDomain { owner, user })
            }
            Holder::Window { kind, binding, .. } if *kind == wanted => Ok(binding.is_some()),
            _ => {
                Err(KeyFault::NotAWindow { wanted: if wanted == WindowType::One { 1 } else { 2 } })
            }
        }
    }

    /// Carries out a BIND that `qp` of domain `pd` posted.
    pub fn bind(&mut self, bind: &BindHeader, qp: QpNum, pd: PdId) -> Result<(), KeyRefusal> {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, bind.access.contains(BindAccess::REMOTE_READ));
        access.set(Access::REMOTE_WRITE, bind.access.contains(BindAccess::REMOTE_WRITE));
        access.set(Access::REMOTE_ATOMIC, bind.access.contains(BindAccess::REMOTE_ATOMIC));
        let mut needed = Access::WINDOW_BIND;
        needed.set(Access::LOCAL_WRITE, access.lets_peers_write());
        let (address, length) = (bind.address.get(), bind.length.get() & BindHeader::MAX_LENGTH);
        let claim = Claim { key: Key(bind.parent_key.get()), pd, needed, address, length };

        let key = Key(bind.window_key.get());
        let is_type_2 = bind.window.contains(BindFlags::TYPE_2);
        match self.check_window(key, if is_type_2 { WindowType::Two } else { WindowType::One }, pd)
        {
            Ok(true) if is_type_2 => Err(KeyFault::StillBound),
            Ok(false) if is_type_2 && length == 0 => Err(KeyFault::EmptyBind),
            checked => checked,
        }
        .map_err(|fault| Claim { key, ..claim }.refused(fault))?;
        if length == 0 {
            self.rebind(key, None);
            return Ok(());
        }

        let parent = self.region(claim.key).map_err(|fault| claim.refused(fault))?;
        parent.check(claim).map_err(|fault| claim.refused(fault))?;
        let offset = address.wrapping_sub(parent.start) as usize;
        let memory = parent.memory.part(offset, length as usize).expect("the range was checked");
        let start = if bind.window.contains(BindFlags::ZERO_BASED) { 0 } else { address };
        let region = Region { key, pd, access, start, memory };
        self.rebind(key, Some(Binding { region, parent: claim.key, qp: is_type_2.then_some(qp) }));
        Ok(())
    }

    /// Invalidates a type 2 window. A peer may do so only through the QP that bound it.
    pub fn invalidate(
        &mut self,
        key: Key,
        pd: PdId,
        through: Option<QpNum>,
    ) -> Result<(), KeyRefusal> {
        let mut check = || {
            self.entry(key)?;
            match (self.check_window(key, WindowType::Two, pd)?, through) {
                (true, Some(qp)) => self.window(key, qp).map(drop),
                _ => Ok(()),
            }
        };
        check().map_err(|fault| KeyRefusal { key, address: 0, length: 0, fault })?;
        self.rebind(key, None);
        Ok(())
    }
}
