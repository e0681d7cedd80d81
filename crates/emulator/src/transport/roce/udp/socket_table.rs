//! The file in which the sockets on one address of a fabric find each other.
//!
//! The file holds a secret, then the last owner of each block of QP numbers, then a slot for each
//! socket. A slot is held by a lock, which the kernel drops at death and nobody waits for. Each
//! entry has one writer.

use crate::fabric::member::BLOCKS;
use crate::fabric::{Fabric, RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_backend::Gid;
use bnxt_re_os::{CloseOnFork, secret};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SLOTS: u16 = 2048;
const OWNERS_AT: u64 = size_of::<u64>() as u64;
const SLOTS_AT: u64 = OWNERS_AT + (BLOCKS as usize * size_of::<SocketId>()) as u64;

/// A socket's slot, and how many sockets have had that slot. The default value names no socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SocketId {
    slot: u16,
    generation: u16,
}

/// The entry of a bound socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Slot {
    /// The socket's network namespace, since two may have the same address. Zero until it is live.
    network: u64,
    pub id: SocketId,
    /// The socket's index in the `SO_REUSEPORT` group, as far as the socket knows.
    pub index: u16,
    /// 1 for a connection manager's socket, which takes QP 1's packets.
    pub is_cm: u16,
}

#[derive(Debug)]
pub struct SocketTable {
    file: CloseOnFork<File>,
    network: u64,
    /// Known only within the fabric, so it authenticates probes.
    pub secret: u64,
    own: Option<SocketId>,
}

fn path(fabric: &Fabric, address: Gid) -> PathBuf {
    fabric.path().join(format!("address-{}", address.to_canonical()))
}

fn slot_at(slot: u16) -> u64 {
    SLOTS_AT + u64::from(slot) * size_of::<Slot>() as u64
}

fn owner_at(block: u32) -> u64 {
    OWNERS_AT + u64::from(block) * size_of::<SocketId>() as u64
}

fn is_locked(file: &File, at: u64) -> bool {
    conflicting_lock(file, at..at + 1).is_ok_and(|lock| lock.is_some())
}

impl SocketTable {
    pub fn open(fabric: &Fabric, address: Gid) -> io::Result<Self> {
        let path = path(fabric, address);
        if !path.exists() {
            let mut temporary = tempfile::NamedTempFile::new_in(fabric.path())?;
            temporary.write_all(secret().as_bytes())?;
            match temporary.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => {
                    return Err(lost.error);
                }
                _ => {}
            }
        }
        let file = CloseOnFork::open(|| File::options().read(true).write(true).open(path))?;
        let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(1, |it| it.ino());
        let mut table = Self { file, network, secret: 0, own: None };
        table.file.read_exact_at(table.secret.as_mut_bytes(), 0)?;
        // This lock shows that the address is in use. Nothing locks its byte exclusively.
        table.lock(RangeLock::Shared, 0)?;
        Ok(table)
    }

    /// Whether any process of the fabric is using the address.
    pub fn is_open(fabric: &Fabric, address: Gid) -> bool {
        File::open(path(fabric, address)).is_ok_and(|file| is_locked(&file, 0))
    }

    fn lock(&self, kind: RangeLock, at: u64) -> nix::Result<bool> {
        try_lock_range(&self.file, kind, at..at + 1)
    }

    /// Bytes past the end of the file read as zeros.
    fn read<T: FromBytes + IntoBytes>(&self, at: u64) -> T {
        let mut value = T::new_zeroed();
        let _ = self.file.read_at(value.as_mut_bytes(), at);
        value
    }

    /// Takes a free slot for a bound socket. The slot is live once it is [written](Self::write).
    pub fn take_slot(&mut self, is_cm: bool) -> io::Result<Slot> {
        let slot =
            (0..SLOTS).find(|&slot| self.lock(RangeLock::Exclusive, slot_at(slot)) == Ok(true));
        let slot =
            slot.ok_or_else(|| io::Error::other(format!("{SLOTS} sockets share it already")))?;
        let generation = self.read::<Slot>(slot_at(slot)).id.generation.wrapping_add(1).max(1);
        let id = *self.own.insert(SocketId { slot, generation });
        let slot = Slot { network: 0, id, index: 0, is_cm: is_cm.into() };
        self.write(&slot).map(|()| Slot { network: self.network, ..slot })
    }

    pub fn write(&self, slot: &Slot) -> io::Result<()> {
        self.file.write_all_at(slot.as_bytes(), slot_at(slot.id.slot))
    }

    pub fn release_slot(&mut self) {
        if let Some(id) = self.own.take() {
            let _ = self.lock(RangeLock::Unlocked, slot_at(id.slot));
        }
    }

    fn is_live(&self, slot: &Slot) -> bool {
        slot.network == self.network
            && (self.own == Some(slot.id) || is_locked(&self.file, slot_at(slot.id.slot)))
    }

    /// The live sockets, in the order of their slots.
    pub fn slots(&self) -> Vec<Slot> {
        let length = self.file.metadata().map_or(0, |it| it.len()).saturating_sub(SLOTS_AT);
        let count = (length as usize / size_of::<Slot>()).min(SLOTS.into());
        let mut slots = vec![Slot::new_zeroed(); count];
        let _ = self.file.read_at(slots.as_mut_bytes(), SLOTS_AT);
        slots.retain(|slot| self.is_live(slot));
        slots
    }

    pub fn set_owner(&self, block: u32, owner: SocketId) -> io::Result<()> {
        self.file.write_all_at(owner.as_bytes(), owner_at(block))
    }

    /// The live socket that takes a block's packets. Block 0 has QP 1.
    pub fn owner(&self, block: u32) -> Option<Slot> {
        match block {
            0 => fastrand::choice(
                self.slots().into_iter().filter(|slot| slot.is_cm != 0).collect::<Vec<_>>(),
            ),
            BLOCKS.. => None,
            _ => {
                let id: SocketId = self.read(owner_at(block));
                let slot: Slot = self.read(slot_at(id.slot));
                (slot.id == id && self.is_live(&slot)).then_some(slot)
            }
        }
    }

    /// Each block that one of these sockets owns, in order, with that socket's index.
    pub fn routes(&self, slots: &[Slot]) -> Vec<(u32, u16)> {
        let mut owners = vec![SocketId::default(); BLOCKS as usize];
        let _ = self.file.read_at(owners.as_mut_bytes(), OWNERS_AT);
        let index = |owner: SocketId| {
            let at = slots.binary_search_by_key(&owner.slot, |slot| slot.id.slot).ok()?;
            (slots[at].id == owner).then_some(slots[at].index)
        };
        let owned = (0..).zip(owners).filter(|&(_, owner)| owner != SocketId::default());
        owned.filter_map(|(block, owner)| Some((block, index(owner)?))).collect()
    }
}
