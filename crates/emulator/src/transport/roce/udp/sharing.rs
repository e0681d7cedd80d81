//! One socket's share of port 4791, and how the sockets keep the steering right.
//!
//! The kernel shows no socket its index, and moves the last one into the place of one that closes.
//! So a *roll call* sends a note to each index, which tells its receiver where it is. A note for
//! an index past the end goes astray, but an index only ever falls, so the least heard is right.
//!
//! The roll is called when a socket comes or goes, when one is found dead, and when a packet comes
//! to the wrong one. The notes then carry that packet, for its owner to take.

use super::Interface;
use super::roster::{Roster, Seat, Ticket};
use super::sender::Sender;
use super::socket::Socket;
use super::steering::{NOTE, Program};
use crate::fabric::Fabric;
use crate::fabric::member::BLOCKS;
use crate::transport::roce::Envelope;
use bnxt_re_os::{ForkGeneration, uncancelled};
use nix::time::ClockId;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, big_endian};

/// How long a port in use is given to turn out to be our fabric's, or a dying process's.
const BIND_PATIENCE: Duration = Duration::from_millis(500);
/// How often a socket that is in use looks for deaths, and its allowance is renewed.
const REVIEW: Duration = Duration::from_millis(200);
/// The notes that misdirected packets' roll calls may take between reviews. After that each such
/// packet gets one, to where its owner is thought to be.
const ALLOWANCE: usize = 8192;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Note {
    kind: [u8; 4],
    index: big_endian::U32,
    secret: [u8; 8],
    /// Whose packet follows, if one does.
    owner: Ticket,
    envelope: [u8; 64],
}

/// The bytes before a packet that is passed on.
pub const NOTE_BYTES: usize = size_of::<Note>();

pub struct Share {
    /// It is there until the share is dropped.
    socket: Option<Socket>,
    pub sender: Sender,
    roster: Roster,
    seat: Seat,
    /// Whether the seat's index came from a note, and is not a guess.
    has_heard: bool,
    /// The live sockets, as last seen.
    company: Vec<Ticket>,
    next_review: Duration,
    allowance: usize,
    /// The blocks found to have no owner since the last review, so that a stranger's packets for
    /// them cost no system call.
    vacant: BTreeSet<u32>,
    fork_generation: ForkGeneration,
}

/// The time at the kernel's last tick. Unlike the exact time, it never takes a system call.
pub fn coarse_time() -> Duration {
    ClockId::CLOCK_MONOTONIC_COARSE.now().map_or(Duration::ZERO, Into::into)
}

/// Binds beside the fabric's other sockets, or alone if it has none.
fn bind(interface: &Interface, roster: &Roster) -> io::Result<Socket> {
    let deadline = Instant::now() + BIND_PATIENCE;
    loop {
        match interface.receiving_socket(roster.seats().is_empty()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            bound => return bound,
        }
    }
}

impl Share {
    pub fn take(fabric: &Fabric, interface: &Interface, is_manager: bool) -> io::Result<Self> {
        let (mut roster, sender) =
            (Roster::open(fabric, interface.gid())?, Sender::open(interface)?);
        let socket = bind(interface, &roster)?;
        let mut seat = roster.take_seat(is_manager)?;
        seat.index = roster.seats().len() as u16;
        roster.write(&seat)?;
        let mut share = Self {
            socket: Some(socket),
            sender,
            roster,
            seat,
            has_heard: false,
            company: Vec::new(),
            next_review: coarse_time() + REVIEW,
            allowance: ALLOWANCE,
            vacant: BTreeSet::new(),
            fork_generation: ForkGeneration::current(),
        };
        share.steer()?;
        share.call_roll();
        Ok(share)
    }

    pub fn socket(&self) -> &Socket {
        self.socket.as_ref().expect("it is open until the end")
    }

    /// Has a block of QP numbers steered here.
    pub fn adopt(&mut self, block: u32) -> io::Result<()> {
        self.roster.set_owner(block, self.seat.ticket)?;
        // A program that is too long must not stay in the way of the others' repairs.
        self.steer().inspect_err(|_| _ = self.roster.set_owner(block, Ticket::default()))
    }

    /// Writes the program. Another socket may be writing a newer one, so the roster is read again
    /// afterwards: whoever writes last has then seen every change.
    fn steer(&mut self) -> io::Result<()> {
        let mut attached = None;
        loop {
            let seats = self.roster.seats();
            let managers: Vec<_> =
                seats.iter().filter(|it| it.is_manager != 0).map(|it| it.index).collect();
            let program = Program::new(self.roster.routes(&seats), &managers);
            // Those that are gone stay until a review has called the roll for them.
            for Seat { ticket, .. } in seats {
                if !self.company.contains(&ticket) {
                    self.company.push(ticket);
                }
            }
            if attached.as_ref() == Some(&program) {
                return Ok(());
            }
            attached.insert(program).attach(&**self.socket())?;
        }
    }

    fn send_notes(&self, indices: Range<usize>, cargo: Option<(Ticket, &Envelope, &[u8])>) {
        let secret = self.roster.secret.to_ne_bytes();
        let mut note = Note { kind: [NOTE, 0, 0, 0], secret, ..Note::new_zeroed() };
        if let Some((owner, envelope, _)) = cargo {
            note.owner = owner;
            postcard::to_slice(envelope, &mut note.envelope).expect("every envelope fits");
        }
        for index in indices {
            note.index.set(index as u32);
            self.sender.send_home(&[note.as_bytes(), cargo.map_or(&[], |cargo| cargo.2)].concat());
        }
    }

    fn call_roll(&self) {
        self.send_notes(0..self.roster.seats().len(), None);
    }

    /// Looks for deaths now and then, in case the packets that would show one are going to a
    /// process that is stopped.
    #[inline]
    pub fn review(&mut self, now: Duration) {
        if now < self.next_review {
            return;
        }
        (self.next_review, self.allowance) = (now + REVIEW, ALLOWANCE);
        self.vacant.clear();
        let live = self.roster.seats().iter().map(|seat| seat.ticket).collect();
        if std::mem::replace(&mut self.company, live) != self.company {
            let _ = self.steer();
            self.call_roll();
        }
    }

    /// Passes on a packet for a block that is not ours, and says whether it did. If the kernel
    /// steered by this packet, and not by one that it was joined to, the steering is wrong.
    #[cold]
    pub fn pass_on(
        &mut self,
        block: u32,
        envelope: &Envelope,
        packet: &[u8],
        was_steered: bool,
    ) -> bool {
        if block >= BLOCKS || self.vacant.contains(&block) {
            return false;
        }
        let Some(owner) = self.roster.owner(block) else {
            self.vacant.insert(block);
            return false;
        };
        let mut indices = usize::from(owner.index)..usize::from(owner.index) + 1;
        if was_steered && self.allowance != 0 {
            if self.allowance == ALLOWANCE {
                let _ = self.steer();
            }
            indices = 0..self.roster.seats().len();
            self.allowance = self.allowance.saturating_sub(indices.len());
        }
        self.send_notes(indices, Some((owner.ticket, envelope, packet)));
        true
    }

    /// Whether a datagram is a note from this fabric.
    pub fn is_note(&self, bytes: &[u8]) -> bool {
        bytes.first() == Some(&NOTE)
            && Note::read_from_prefix(bytes)
                .is_ok_and(|(note, _)| u64::from_ne_bytes(note.secret) == self.roster.secret)
    }

    /// Learns from a note, and gives the envelope of its packet if that is ours.
    #[cold]
    pub fn hear(&mut self, bytes: &[u8]) -> Option<Envelope> {
        let (note, _) = Note::read_from_prefix(bytes).ok()?;
        let index = note.index.get() as u16;
        let was_guess = !std::mem::replace(&mut self.has_heard, true);
        if index < self.seat.index || was_guess && index != self.seat.index {
            self.seat.index = index;
            // If it fails, our packets go on being passed to us.
            let _ = self.roster.write(&self.seat).and_then(|()| self.steer());
        }
        postcard::from_bytes(&note.envelope).ok().filter(|_| note.owner == self.seat.ticket)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.fork_generation.is_inherited() {
            return;
        }
        uncancelled(|| {
            self.roster.leave_seat();
            let _ = self.steer();
            self.socket = None;
            self.call_roll();
        });
    }
}
