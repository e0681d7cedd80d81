//! A socket's membership of the `SO_REUSEPORT` group on port 4791, and how steering stays correct.
//!
//! The kernel does not tell a socket its index in the group, and when a socket closes it moves the
//! last one into the gap. So a member sends a *probe* to each index, which tells the receiver its
//! own. A probe for an index past the end reaches an arbitrary socket, but an index only ever
//! decreases, so the lowest index that a socket has received is the right one.
//!
//! All indices are probed when a socket joins or leaves, when one is found dead, and when a packet
//! arrives at the wrong socket. The probes then carry that packet, for its owner to take.

use super::sender::Sender;
use super::socket::Socket;
use super::socket_table::{Slot, SocketId, SocketTable};
use super::steering::{PROBE, Program};
use crate::fabric::Fabric;
use crate::fabric::member::BLOCKS;
use crate::transport::roce::{Interface, IpUdpFields};
use bnxt_re_os::{ForkGeneration, uncancelled};
use nix::time::ClockId;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, big_endian};

/// How long to retry EADDRINUSE. The holder may be a new socket of this fabric, or a dying one.
const BIND_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a busy socket checks for dead members, and renews its probe budget.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How many probes misdirected packets may cause per interval. After that, each such packet is sent
/// only to its owner's recorded index.
const PROBE_BUDGET: usize = 8192;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Probe {
    kind: [u8; 4],
    index: big_endian::U32,
    secret: [u8; 8],
    /// The owner of the packet that follows, if one does.
    owner: SocketId,
    envelope: [u8; 64],
}

/// The bytes before a forwarded packet.
pub const PROBE_BYTES: usize = size_of::<Probe>();

pub struct GroupMember {
    /// `None` only during `drop`.
    socket: Option<Socket>,
    pub sender: Sender,
    table: SocketTable,
    slot: Slot,
    /// Whether the slot's index came from a probe, and is not a guess.
    is_index_known: bool,
    /// The live sockets, as last seen.
    known_sockets: Vec<SocketId>,
    next_check: Duration,
    probe_budget: usize,
    /// The blocks found to have no owner since the last check, so that more packets for them
    /// cost no system call.
    unowned: BTreeSet<u32>,
    fork_generation: ForkGeneration,
}

/// The time at the kernel's last tick. Unlike the exact time, reading it never takes a system call.
pub fn coarse_time() -> Duration {
    ClockId::CLOCK_MONOTONIC_COARSE.now().map_or(Duration::ZERO, Into::into)
}

/// Binds a socket into the fabric's group, or as the first of a new group.
fn bind(interface: &Interface, table: &SocketTable) -> io::Result<Socket> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match interface.receiving_socket(table.slots().is_empty()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            bound => return bound,
        }
    }
}

impl GroupMember {
    pub fn join(fabric: &Fabric, interface: &Interface, is_cm: bool) -> io::Result<Self> {
        let (mut table, sender) =
            (SocketTable::open(fabric, interface.gid())?, Sender::open(interface)?);
        let socket = bind(interface, &table)?;
        let mut slot = table.take_slot(is_cm)?;
        slot.index = table.slots().len() as u16;
        table.write(&slot)?;
        let mut member = Self {
            socket: Some(socket),
            sender,
            table,
            slot,
            is_index_known: false,
            known_sockets: Vec::new(),
            next_check: coarse_time() + CHECK_INTERVAL,
            probe_budget: PROBE_BUDGET,
            unowned: BTreeSet::new(),
            fork_generation: ForkGeneration::current(),
        };
        member.steer()?;
        member.probe_all();
        Ok(member)
    }

    pub fn socket(&self) -> &Socket {
        self.socket.as_ref().expect("it is open until the end")
    }

    /// Steers a block of QP numbers to this socket.
    pub fn adopt(&mut self, block: u32) -> io::Result<()> {
        self.table.set_owner(block, self.slot.id)?;
        // If the program is now too long, undo the change so that others can still attach theirs.
        self.steer().inspect_err(|_| _ = self.table.set_owner(block, SocketId::default()))
    }

    /// Attaches the steering program. Another socket may be attaching a newer one, so the table is
    /// read again afterwards: whoever attaches last has then seen every change.
    fn steer(&mut self) -> io::Result<()> {
        let mut attached = None;
        loop {
            let slots = self.table.slots();
            let cm_indices: Vec<_> =
                slots.iter().filter(|it| it.is_cm != 0).map(|it| it.index).collect();
            let program = Program::new(self.table.routes(&slots), &cm_indices);
            // Sockets that have gone stay listed until `check_for_deaths` has probed.
            for Slot { id, .. } in slots {
                if !self.known_sockets.contains(&id) {
                    self.known_sockets.push(id);
                }
            }
            if attached.as_ref() == Some(&program) {
                return Ok(());
            }
            attached.insert(program).attach(&**self.socket())?;
        }
    }

    fn send_probes(
        &self,
        indices: Range<usize>,
        forwarded: Option<(SocketId, &IpUdpFields, &[u8])>,
    ) {
        let secret = self.table.secret.to_ne_bytes();
        let mut probe = Probe { kind: [PROBE, 0, 0, 0], secret, ..Probe::new_zeroed() };
        if let Some((owner, envelope, _)) = forwarded {
            probe.owner = owner;
            postcard::to_slice(envelope, &mut probe.envelope).expect("every envelope fits");
        }
        for index in indices {
            probe.index.set(index as u32);
            self.sender.send_to_self(
                &[probe.as_bytes(), forwarded.map_or(&[], |forwarded| forwarded.2)].concat(),
            );
        }
    }

    fn probe_all(&self) {
        self.send_probes(0..self.table.slots().len(), None);
    }

    /// Checks for dead members once per interval. Misdirected packets would reveal a death too, but
    /// they may be going to a process that is stopped.
    #[inline]
    pub fn check_for_deaths(&mut self, now: Duration) {
        if now < self.next_check {
            return;
        }
        (self.next_check, self.probe_budget) = (now + CHECK_INTERVAL, PROBE_BUDGET);
        self.unowned.clear();
        let live = self.table.slots().iter().map(|slot| slot.id).collect();
        if std::mem::replace(&mut self.known_sockets, live) != self.known_sockets {
            let _ = self.steer();
            self.probe_all();
        }
    }

    /// Forwards a packet for another socket's block, and returns whether it did.
    ///
    /// `was_steered` means that the kernel steered by this packet, and not by an earlier one of its
    /// GRO run. The steering program is then out of date.
    #[cold]
    pub fn forward(
        &mut self,
        block: u32,
        envelope: &IpUdpFields,
        packet: &[u8],
        was_steered: bool,
    ) -> bool {
        if block >= BLOCKS || self.unowned.contains(&block) {
            return false;
        }
        let Some(owner) = self.table.owner(block) else {
            self.unowned.insert(block);
            return false;
        };
        let mut indices = usize::from(owner.index)..usize::from(owner.index) + 1;
        if was_steered && self.probe_budget != 0 {
            if self.probe_budget == PROBE_BUDGET {
                let _ = self.steer();
            }
            indices = 0..self.table.slots().len();
            self.probe_budget = self.probe_budget.saturating_sub(indices.len());
        }
        self.send_probes(indices, Some((owner.id, envelope, packet)));
        true
    }

    /// Whether a datagram is a probe from this fabric.
    pub fn is_probe(&self, bytes: &[u8]) -> bool {
        bytes.first() == Some(&PROBE)
            && Probe::read_from_prefix(bytes)
                .is_ok_and(|(probe, _)| u64::from_ne_bytes(probe.secret) == self.table.secret)
    }

    /// Learns this socket's index from a probe. Returns its packet's envelope, if that is ours.
    #[cold]
    pub fn receive_probe(&mut self, bytes: &[u8]) -> Option<IpUdpFields> {
        let (probe, _) = Probe::read_from_prefix(bytes).ok()?;
        let index = probe.index.get() as u16;
        let was_guess = !std::mem::replace(&mut self.is_index_known, true);
        if index < self.slot.index || was_guess && index != self.slot.index {
            self.slot.index = index;
            // On failure, the other sockets go on forwarding our packets.
            let _ = self.table.write(&self.slot).and_then(|()| self.steer());
        }
        postcard::from_bytes(&probe.envelope).ok().filter(|_| probe.owner == self.slot.id)
    }
}

impl Drop for GroupMember {
    fn drop(&mut self) {
        if self.fork_generation.is_inherited() {
            return;
        }
        uncancelled(|| {
            self.table.release_slot();
            let _ = self.steer();
            self.socket = None;
            self.probe_all();
        });
    }
}
