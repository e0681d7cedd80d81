//! The file in which the sockets on one address of a fabric find each other.
//!
//! It holds a secret, then the ticket of each block of QP numbers' last owner, then a seat for
//! each socket. A seat is held by a lock, which the kernel drops at death and nobody waits for.
//! Each part has one writer.

use crate::fabric::Fabric;
use crate::fabric::member::BLOCKS;
use crate::fabric::range_lock;
use bnxt_re_backend::Gid;
use bnxt_re_os::{Uninherited, secret};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SEATS: u16 = 2048;
const OWNERS_AT: u64 = size_of::<u64>() as u64;
const SEATS_AT: u64 = OWNERS_AT + (BLOCKS as usize * size_of::<Ticket>()) as u64;

/// Names a socket: its seat, and how many have had that seat. The default names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ticket {
    seat: u16,
    turn: u16,
}

/// A socket that is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Seat {
    /// Its network namespace, since two may have the same address. Zero until it is bound.
    network: u64,
    pub ticket: Ticket,
    /// Its place among the port's sockets, as far as it knows.
    pub index: u16,
    /// One if it takes QP 1's packets.
    pub is_manager: u16,
}

#[derive(Debug)]
pub struct Roster {
    file: Uninherited<File>,
    network: u64,
    /// What only this fabric knows.
    pub secret: u64,
    own: Option<Ticket>,
}

fn path(fabric: &Fabric, address: Gid) -> PathBuf {
    fabric.path().join(format!("address-{}", address.to_canonical()))
}

fn seat_at(seat: u16) -> u64 {
    SEATS_AT + u64::from(seat) * size_of::<Seat>() as u64
}

fn owner_at(block: u32) -> u64 {
    OWNERS_AT + u64::from(block) * size_of::<Ticket>() as u64
}

fn is_locked(file: &File, at: u64) -> bool {
    let mut holder = range_lock(F_WRLCK, at..at + 1);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut holder)).is_ok() && i32::from(holder.l_type) != F_UNLCK
}

impl Roster {
    pub fn open(fabric: &Fabric, address: Gid) -> io::Result<Self> {
        let path = path(fabric, address);
        if !path.exists() {
            let mut draft = tempfile::NamedTempFile::new_in(fabric.path())?;
            draft.write_all(secret().as_bytes())?;
            match draft.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => {
                    return Err(lost.error);
                }
                _ => {}
            }
        }
        let file = Uninherited::open(|| File::options().read(true).write(true).open(path))?;
        let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(1, |it| it.ino());
        let mut roster = Self { file, network, secret: 0, own: None };
        roster.file.read_exact_at(roster.secret.as_mut_bytes(), 0)?;
        roster.lock(F_RDLCK, 0)?;
        Ok(roster)
    }

    /// Whether anything on a fabric has that address.
    pub fn is_open(fabric: &Fabric, address: Gid) -> bool {
        File::open(path(fabric, address)).is_ok_and(|file| is_locked(&file, 0))
    }

    fn lock(&self, kind: i32, at: u64) -> nix::Result<()> {
        fcntl(&*self.file, FcntlArg::F_OFD_SETLK(&range_lock(kind, at..at + 1))).map(drop)
    }

    /// What is past the file's end reads as zeros.
    fn read<T: FromBytes + IntoBytes>(&self, at: u64) -> T {
        let mut value = T::new_zeroed();
        let _ = self.file.read_at(value.as_mut_bytes(), at);
        value
    }

    /// Takes a free seat for a socket that has been bound. It counts once it is [written](Self::write).
    pub fn take_seat(&mut self, is_manager: bool) -> io::Result<Seat> {
        let seat = (0..SEATS).find(|&seat| self.lock(F_WRLCK, seat_at(seat)).is_ok());
        let seat =
            seat.ok_or_else(|| io::Error::other(format!("{SEATS} sockets share it already")))?;
        let turn = self.read::<Seat>(seat_at(seat)).ticket.turn.wrapping_add(1).max(1);
        let ticket = *self.own.insert(Ticket { seat, turn });
        let seat = Seat { network: 0, ticket, index: 0, is_manager: is_manager.into() };
        self.write(&seat).map(|()| Seat { network: self.network, ..seat })
    }

    pub fn write(&self, seat: &Seat) -> io::Result<()> {
        self.file.write_all_at(seat.as_bytes(), seat_at(seat.ticket.seat))
    }

    pub fn leave_seat(&mut self) {
        if let Some(ticket) = self.own.take() {
            let _ = self.lock(F_UNLCK, seat_at(ticket.seat));
        }
    }

    fn is_live(&self, seat: &Seat) -> bool {
        seat.network == self.network
            && (self.own == Some(seat.ticket) || is_locked(&self.file, seat_at(seat.ticket.seat)))
    }

    /// The live sockets, in the order of their seats.
    pub fn seats(&self) -> Vec<Seat> {
        let length = self.file.metadata().map_or(0, |it| it.len()).saturating_sub(SEATS_AT);
        let count = (length as usize / size_of::<Seat>()).min(SEATS.into());
        let mut seats = vec![Seat::new_zeroed(); count];
        let _ = self.file.read_at(seats.as_mut_bytes(), SEATS_AT);
        seats.retain(|seat| self.is_live(seat));
        seats
    }

    pub fn set_owner(&self, block: u32, owner: Ticket) -> io::Result<()> {
        self.file.write_all_at(owner.as_bytes(), owner_at(block))
    }

    /// The live socket that takes a block's packets. Block 0 has QP 1.
    pub fn owner(&self, block: u32) -> Option<Seat> {
        match block {
            0 => fastrand::choice(
                self.seats().into_iter().filter(|seat| seat.is_manager != 0).collect::<Vec<_>>(),
            ),
            BLOCKS.. => None,
            _ => {
                let ticket: Ticket = self.read(owner_at(block));
                let seat: Seat = self.read(seat_at(ticket.seat));
                (seat.ticket == ticket && self.is_live(&seat)).then_some(seat)
            }
        }
    }

    /// Each block that one of these sockets owns, in order, with that socket's index.
    pub fn routes(&self, seats: &[Seat]) -> Vec<(u32, u16)> {
        let mut owners = vec![Ticket::default(); BLOCKS as usize];
        let _ = self.file.read_at(owners.as_mut_bytes(), OWNERS_AT);
        let index = |owner: Ticket| {
            let at = seats.binary_search_by_key(&owner.seat, |seat| seat.ticket.seat).ok()?;
            (seats[at].ticket == owner).then_some(seats[at].index)
        };
        let owned = (0..).zip(owners).filter(|&(_, owner)| owner != Ticket::default());
        owned.filter_map(|(block, owner)| Some((block, index(owner)?))).collect()
    }
}
