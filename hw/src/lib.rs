//! The queue formats of Broadcom's bnxt_re RDMA NICs, Thor and Thor2.
//!
//! Every layout here is a plain value. Copy it out of a ring as words, or build it and copy
//! its words in: nothing in this crate points into live memory. [`Decode`] lists their fields.
#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
mod codes;
mod cqe;
mod decode;
mod doorbell;
mod profile;
mod psn;
mod receive;
mod send;
mod sizes;
mod wqe;

pub use cqe::{
    Cqe, CqeControl, CqeType, NetworkType, RcCqe, ReceiveFlags, ReceiveStatus, RequesterCqe,
    RequesterStatus, TerminalCqe, UdCqe,
};
pub use decode::{Decode, Value};
pub use doorbell::{Doorbell, DoorbellType};
pub use profile::{MAX_CQE, MAX_MESSAGE, MAX_SGE, MAX_SRQ_SGE, MAX_SRQ_WR, Profile};
pub use psn::{MsnEntry, Psn, PsnEntry};
pub use receive::ReceiveHeader;
pub use send::{
    AtomicHeader, BindAccess, BindFlags, BindHeader, RdmaHeader, SendHeader, Sge, UdHeader,
    WqeControl, WqeFlags, WqeType,
};
pub use sizes::{Depths, ReceiveGeometry, SendGeometry, cq_request};
pub use wqe::WqeBytes;

/// Bytes in a slot, the unit in which work queues are laid out.
pub const SLOT_BYTES: u32 = 16;
/// Slots in the header of every WQE.
pub const HEADER_SLOTS: u32 = 2;
/// Slots that a static WQE or an SRQ entry occupies, whatever it holds.
pub const STATIC_SLOTS: u32 = 8;
