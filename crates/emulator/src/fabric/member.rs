//! A device's membership of a fabric: its listener, and its leases on QP numbers.
//!
//! The file `numbers` has one word for each block of QP numbers, which names the engine that last
//! leased the block. A lease is an OFD lock on that word. It is never waited for, and the kernel
//! releases it when its holder dies. Each member also locks the offset equal to its id, far past
//! the end of the file, to show that it is alive. After the words comes the identity of each
//! block's last holder, for error messages.

use super::Fabric;
use super::listener::{Listener, Socket};
use super::{RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_backend::{Error, Identity, MAX_HOSTS, OsContext, QpNum, Result, Transport, this_host};
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{CloseOnFork, check_file_size, secret};
use nix::errno::Errno;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use zerocopy::IntoBytes;

/// QP numbers in a block.
pub const BLOCK_SIZE: u32 = 64;
/// The version of a link's ring and messages. Members with different versions cannot communicate.
pub(crate) const LINK_FORMAT: u32 = 8;
/// UD QP numbers stay below 65,536, since Broadcom's provider corrupts higher ones.
const FIRST_RC_BLOCK: u32 = (1 << 16) / BLOCK_SIZE;
/// Blocks of QP numbers on a fabric.
pub(crate) const BLOCKS: u32 = (1 << 20) / BLOCK_SIZE;
const OWNERS_AT: u64 = 8 * BLOCKS as u64;
const ID_BITS: u32 = 48;

/// A process id, its rank plus one (zero for no rank), and a device index.
type Owner = [u32; 3];

fn owner_at(block: u32) -> u64 {
    OWNERS_AT + u64::from(block) * size_of::<Owner>() as u64
}

/// The address of an engine on a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EngineAddress {
    /// The member's id.
    pub member: u64,
    /// The engine's index in that member.
    pub engine: u8,
}

/// A device's membership of a fabric.
#[derive(Debug)]
pub struct Member {
    id: u64,
    listener: Listener,
    numbers: CloseOnFork<File>,
    /// The blocks leased so far. The lock would not show them: OFD locks of one file never
    /// conflict.
    leased: Mutex<HashSet<u32>>,
    fabric: Fabric,
    owner: Owner,
}

fn socket_name(format: u32, id: u64) -> String {
    format!("nic-{format}-{id:x}")
}

fn parse_socket_name(name: &str) -> Option<(u32, u64)> {
    let (format, id) = name.strip_prefix("nic-")?.split_once('-')?;
    Some((format.parse().ok()?, u64::from_str_radix(id, 16).ok()?))
}

fn try_lock(file: &File, at: u64) -> io::Result<bool> {
    Ok(try_lock_range(file, RangeLock::Exclusive, at..at + 8)?)
}

fn is_alive(numbers: &File, member: u64) -> io::Result<bool> {
    let at = member & ((1 << ID_BITS) - 1);
    Ok(conflicting_lock(numbers, at..at + 8)?.is_some())
}

impl Fabric {
    /// How many devices are open on the fabric. None of them is woken.
    pub fn device_count(&self) -> io::Result<usize> {
        let numbers = File::open(self.path().join("numbers"))?;
        self.members()?.into_iter().map(|id| is_alive(&numbers, id).map(usize::from)).sum()
    }

    /// The ids of the fabric's members, some of which may have died.
    pub fn members(&self) -> io::Result<Vec<u64>> {
        let sockets = self.sockets()?.into_iter();
        Ok(sockets.filter(|&(format, _)| format == LINK_FORMAT).map(|(_, id)| id).collect())
    }

    /// The link format and id in the name of each member's socket.
    fn sockets(&self) -> io::Result<Vec<(u32, u64)>> {
        let names = fs::read_dir(self.path())?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| parse_socket_name(name.to_str()?)).collect())
    }

    /// Connects to a member's listener, without waiting for that member to run.
    pub(crate) fn connect_socket(&self, member: u64) -> io::Result<Socket> {
        Listener::call(self, &socket_name(LINK_FORMAT, member))
    }
}

impl Member {
    /// Joins a fabric, and removes the sockets of dead members.
    pub fn join(fabric: Fabric) -> Result<Self> {
        let action = format!("join the fabric in {}", fabric.path().display());
        check_file_size(owner_at(BLOCKS)).in_order_to(&action)?;
        let numbers = CloseOnFork::open(|| fabric.open_file("numbers")).in_order_to(&action)?;
        let id = loop {
            let id = (secret() >> (64 - ID_BITS) | 1 << (ID_BITS - 1)) & !7;
            if try_lock(&numbers, id).in_order_to(&action)? {
                break id;
            }
        };
        let listener =
            Listener::open(&fabric, socket_name(LINK_FORMAT, id)).in_order_to(&action)?;
        let member =
            Self { id, listener, numbers, leased: Mutex::default(), fabric, owner: [0; 3] };
        let formats = member.others().in_order_to(&action)?;
        match formats.into_iter().find(|&format| format != LINK_FORMAT) {
            None => Ok(member),
            Some(other) => Err(Error::Invalid(format!(
                "cannot {action}: a process there has link format {other}, and this build has \
                 {LINK_FORMAT}; use one version of bnxt-re, or separate fabrics"
            ))),
        }
    }

    /// The link format of each other live member. Dead members' sockets are removed.
    pub fn others(&self) -> io::Result<Vec<u32>> {
        let mut formats = Vec::new();
        for (format, id) in self.fabric.sockets()?.into_iter().filter(|&(_, id)| id != self.id) {
            if is_alive(&self.numbers, id)? {
                formats.push(format);
            } else {
                // Another member may have removed it first.
                let _ = fs::remove_file(self.fabric.path().join(socket_name(format, id)));
            }
        }
        Ok(formats)
    }

    /// Sets the identity that is recorded with each block that this member leases.
    #[must_use]
    pub fn with_identity(mut self, Identity { process, rank, device }: Identity) -> Self {
        self.owner = [process, rank.map_or(0, |rank| rank.wrapping_add(1)), device.into()];
        self
    }

    /// The device that last leased a QP's number. It may have died since.
    pub fn owner(&self, qp: QpNum) -> Option<Identity> {
        let mut owner = Owner::default();
        self.numbers.read_at(owner.as_mut_bytes(), owner_at(qp.0 / BLOCK_SIZE)).ok()?;
        let [process, rank, device] = owner;
        let (rank, device) = (rank.checked_sub(1), device as u8);
        (process != 0).then_some(Identity { process, rank, device })
    }

    /// This member's id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The fabric.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Leases the next free block of QP numbers for an engine, until the member leaves. Blocks are
    /// taken in rotation, so that a dead process's numbers are not reused soon.
    pub fn lease(
        &self,
        transport: Transport,
        engine: u8,
    ) -> Result<impl Iterator<Item = QpNum> + use<>> {
        // Block 0 (the special QPs) is never leased, so its word holds the two rotation cursors.
        let (blocks, cursor_at) = match transport {
            Transport::Ud => (1..FIRST_RC_BLOCK, 0),
            Transport::Rc => (FIRST_RC_BLOCK..BLOCKS, 4),
        };
        let mut leased = lock(&self.leased);
        let mut search = || -> io::Result<Option<u32>> {
            let mut cursor = [0; 4];
            self.numbers.read_at(&mut cursor, cursor_at)?;
            let start = match u32::from_le_bytes(cursor) {
                // A cluster's hosts start far apart, so that a number seldom names two QPs.
                0 => blocks.start + (blocks.len() * this_host().unwrap_or(0) / MAX_HOSTS) as u32,
                cursor => cursor.clamp(blocks.start, blocks.end),
            };
            for block in (start..blocks.end).chain(blocks.start..start) {
                let at = 8 * u64::from(block);
                if !leased.contains(&block) && try_lock(&self.numbers, at)? {
                    self.numbers
                        .write_all_at(&(self.id << 8 | u64::from(engine)).to_le_bytes(), at)?;
                    self.numbers.write_all_at(self.owner.as_bytes(), owner_at(block))?;
                    self.numbers.write_all_at(&(block + 1).to_le_bytes(), cursor_at)?;
                    leased.insert(block);
                    return Ok(Some(block));
                }
            }
            Ok(None)
        };
        let limit = blocks.len() * BLOCK_SIZE as usize;
        let found = search()
            .in_order_to(format_args!("lease QP numbers in {}", self.fabric.path().display()))?;
        let block = found
            .ok_or(Error::Exhausted { what: "QP numbers of this type on the fabric", limit })?;
        Ok((block * BLOCK_SIZE..(block + 1) * BLOCK_SIZE).map(QpNum))
    }

    /// The engine that last leased a QP's number. It may have died since.
    pub fn find(&self, qp: QpNum) -> io::Result<Option<EngineAddress>> {
        let block = qp.0 / BLOCK_SIZE;
        let mut word = [0; 8];
        if (1..BLOCKS).contains(&block) {
            self.numbers.read_at(&mut word, 8 * u64::from(block))?;
        }
        let word = u64::from_le_bytes(word);
        Ok((word != 0).then_some(EngineAddress { member: word >> 8, engine: word as u8 }))
    }

    /// The socket on which other members connect.
    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// See [`Listener::accept`].
    pub(crate) fn accept_socket(&self, rejection: impl Fn(Errno) -> Vec<u8>) -> io::Result<Socket> {
        self.listener.accept(rejection)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Remove dead members' sockets now, in case no other member joins later.
        let _ = self.others();
    }
}
