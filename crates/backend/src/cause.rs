//! Why a request failed, with the numbers involved.

use super::{Access, AhId, CqId, Gid, Identity, Key, PdId, QpNum, QpState, Status, Transport};
use bnxt_re_hw::{RequesterStatus, WqeType};
use serde::{Deserialize, Serialize};
use std::fmt;
use thiserror::Error;

/// Why a request failed, a QP stopped or a datagram was dropped.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum Cause {
    #[error("its own memory was refused: {0}")]
    LocalKey(KeyRefusal),
    #[error("the message is {length} bytes, and the limit is {limit}")]
    TooLong { length: u32, limit: u32 },
    #[error("the send queue is malformed at slot {slot}: {fault}")]
    Malformed { slot: u32, fault: WqeFault },
    #[error("the window operation was refused: {0}")]
    Window(KeyRefusal),
    #[error("QP {peer} refused it: {refusal}")]
    RefusedByPeer { peer: QpNum, refusal: Refusal },
    #[error("QP {peer} did not answer in {tries} tries: {last}")]
    RetriesExceeded { peer: QpNum, tries: u8, last: Refusal },
    #[error("QP {peer} had no receive posted in {tries} tries; post one first, or raise rnr_retry")]
    RnrRetriesExceeded { peer: QpNum, tries: u8 },
    #[error("it refused a {request} from QP {peer}: {refusal}")]
    RefusedRequest { peer: QpNum, request: WqeType, refusal: Refusal },
    #[error("a datagram from QP {from} to QP {to} was dropped: {refusal}")]
    Dropped { from: QpNum, to: QpNum, refusal: Refusal },
    #[error("CQ {cq} overran its {entries} entries; poll it sooner, or make it larger")]
    Overrun { cq: CqId, entries: u32 },
    #[error("the program moved it to the error state, or its rdma_cm connection ended")]
    MovedToError,
    #[error("{rule} injected this failure")]
    Injected { status: RequesterStatus, rule: RuleNumber },
    #[error("{0} injected a fatal error of the whole device")]
    DeviceFailed(RuleNumber),
    #[error("{0} removed the device")]
    DeviceRemoved(RuleNumber),
    /// A real device gives only a status, and a code whose meaning its vendor defines.
    #[error("{}{}", status.likely_cause(), vendor_note(*vendor_error))]
    Reported { status: Status, vendor_error: u32 },
    /// A real device's provider refused a request of a chain that had been accepted.
    #[error("the provider refused to post it: {}", std::io::Error::from_raw_os_error(*errno))]
    NotPosted { errno: i32 },
}

fn vendor_note(code: u32) -> String {
    if code == 0 { String::new() } else { format!(" (vendor error {code:#x})") }
}

/// A fault rule's position in its device's list, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
#[error("fault rule {0}")]
pub struct RuleNumber(pub u32);

/// What is wrong with a send queue's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum WqeFault {
    #[error("the doorbell's index is {index}, and the queue ends at {size}")]
    Doorbell { index: u32, size: u32 },
    #[error("{transport} has no request of type {kind}")]
    Type { kind: WqeType, transport: Transport },
    #[error("the WQE says that it fills {slots} slots, and 2 to {limit} are possible")]
    Size { slots: u32, limit: u32 },
    #[error("the WQE's data ends {missing} bytes short of its length")]
    ShortData { missing: u32 },
    #[error("a {0} cannot be inline")]
    Inline(WqeType),
    #[error("there is no address handle {0} in the QP's protection domain")]
    AddressHandle(AhId),
}

/// Why a responder did not execute a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its fields are.
pub enum Refusal {
    #[error("no receive is posted")]
    NotReady { timer: u8 },
    #[error("there is no such QP on this fabric")]
    NoSuchQp,
    #[error("its process has exited or closed the device")]
    PeerGone,
    #[error("its process is not reading, and the link to it is full")]
    Congested,
    #[error("{0} is not an address of this host")]
    NoRoute(Gid),
    #[error("the link to its process could not be made: {}", std::io::Error::from_raw_os_error(*errno))]
    LinkFailed { errno: i32 },
    #[error("it is in {0}, and answers only from RTR on")]
    State(QpState),
    #[error("it is a {0} QP")]
    Transport(Transport),
    #[error("it is connected to QP {0} instead")]
    OtherPeer(QpNum),
    #[error(
        "it expects PSN {expected:#x} and got {got:#x}; its rq_psn must equal the sender's sq_psn"
    )]
    Psn { expected: u32, got: u32 },
    #[error("its Q_Key is {expected:#x}, and the datagram has {got:#x}")]
    QKey { expected: u32, got: u32 },
    #[error("its path MTU is {own}, and the sender's is {senders}")]
    Mtu { own: u32, senders: u32 },
    #[error("the request is malformed or out of sequence")]
    Malformed,
    #[error("the QP's access flags lack {0}")]
    QpAccess(Access),
    #[error("its max_dest_rd_atomic is 0, so it takes no reads or atomics")]
    NoReadDepth,
    #[error("an atomic's address must be a multiple of 8, and {address:#x} is not")]
    Misaligned { address: u64 },
    #[error("{0}")]
    Key(KeyRefusal),
    #[error("the invalidation was refused: {0}")]
    Invalidate(KeyRefusal),
    #[error("the message is {length} bytes, and the posted receive holds {room}")]
    ReceiveTooShort { length: u32, room: u32 },
    #[error("the posted receive's memory was refused: {0}")]
    ReceiveKey(KeyRefusal),
    #[error("the posted receive's WQE is malformed")]
    ReceiveMalformed,
    #[error("it sent a NAK, which gives no reason")]
    Nak {
        #[serde(with = "StatusByte")]
        status: RequesterStatus,
    },
    #[error("no packet has come back from {}", .0.to_canonical())]
    Unanswered(Gid),
    #[error("the same packet was lost each time")]
    Lost,
    #[error("{rule} injected this refusal")]
    Injected {
        #[serde(with = "StatusByte")]
        status: RequesterStatus,
        rule: RuleNumber,
    },
    #[error("{rule} has taken down {at}")]
    PortDown { at: Identity, rule: RuleNumber },
    #[error("{0} has put a partition between the two devices")]
    Partitioned(RuleNumber),
    #[error("its process could not take the link: {}", std::io::Error::from_raw_os_error(*errno))]
    LinkDeclined { errno: i32 },
    #[error("the network interface of {at} is down, or has no carrier")]
    InterfaceDown { at: Identity },
}

/// Serialises a status, since `bnxt-re-hw` does not depend on serde.
#[derive(Serialize, Deserialize)]
#[serde(remote = "RequesterStatus")]
struct StatusByte(u8);

/// A use of a key that failed its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRefusal {
    /// The key that was given.
    pub key: Key,
    /// The first byte that was asked for.
    pub address: u64,
    /// How many bytes were asked for.
    pub length: u64,
    /// What was wrong.
    pub fault: KeyFault,
}

/// What was wrong with the use of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)] // The variants' docs say what the fields are.
pub enum KeyFault {
    /// No region or window has had this key.
    Unknown,
    /// The key has been deregistered or invalidated.
    Revoked,
    /// The key belongs to `owner`, and the QP to `user`.
    OtherDomain { owner: PdId, user: PdId },
    /// The key is of a type 2 window that this other QP bound.
    OtherQp(QpNum),
    /// The key gives `granted`, and the request needs `needed`.
    Rights { needed: Access, granted: Access },
    /// The key covers only `length` bytes from `start`.
    Bounds { start: u64, length: u64 },
    /// The key is of a window, where a region is needed.
    NotARegion,
    /// The key is not of a window of type `wanted`.
    NotAWindow { wanted: u8 },
    /// The type 2 window is still bound.
    StillBound,
    /// The program has unmapped or protected the memory since registration.
    Unmapped,
    /// The key has a window's index, but the window has another key now.
    NotCurrent,
    /// The window has never been bound.
    NeverBound,
    /// A bind of a type 2 window has a length of 0.
    EmptyBind,
}

impl KeyRefusal {
    /// Describes how the access exceeds the `size` bytes at `start`: "the 8-byte range at 0x10 ends
    /// 1 byte past".
    pub fn overreach(&self, start: u64, size: u64) -> String {
        let Self { address, length, .. } = *self;
        let end = |from: u64, bytes: u64| u128::from(from) + u128::from(bytes);
        let (verb, by, side) = match start.checked_sub(address) {
            Some(early @ 1..) => ("starts", early.into(), "before"),
            _ => ("ends", end(address, length).saturating_sub(end(start, size)), "past"),
        };
        let plural = if by == 1 { "" } else { "s" };
        format!("the {length}-byte range at {address:#x} {verb} {by} byte{plural} {side}")
    }
}

impl fmt::Display for KeyRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, address, length, fault } = *self;
        match fault {
            KeyFault::Unknown => write!(f, "key {key} is unknown"),
            KeyFault::Revoked => write!(f, "key {key} has been deregistered or invalidated"),
            KeyFault::OtherDomain { owner, user } => {
                write!(f, "key {key} belongs to protection domain {owner}, and the QP to {user}")
            }
            KeyFault::OtherQp(qp) => write!(f, "window {key} is bound to QP {qp}"),
            KeyFault::Rights { needed, granted } => {
                write!(f, "key {key} lacks {}: it gives {granted}", needed - granted)
            }
            KeyFault::Bounds { start, length: size } => {
                let overreach = self.overreach(start, size);
                write!(f, "{overreach} the {size}-byte region at {start:#x} (key {key})")
            }
            KeyFault::Unmapped => write!(
                f,
                "part of the {length}-byte range at {address:#x} (key {key}) has been unmapped or protected since it was registered"
            ),
            KeyFault::NotCurrent => {
                write!(f, "key {key} is not its window's current key, which each bind changes")
            }
            KeyFault::NeverBound => write!(f, "window {key} has never been bound"),
            KeyFault::EmptyBind => {
                write!(f, "window {key} is of type 2, and the bind is of 0 bytes")
            }
            KeyFault::NotARegion => write!(f, "key {key} is a window, and a region is needed"),
            KeyFault::NotAWindow { wanted } => write!(f, "key {key} is not a type {wanted} window"),
            KeyFault::StillBound => write!(f, "window {key} is still bound; invalidate it first"),
        }
    }
}
