//! Real RDMA devices, through the system's libibverbs. The library is loaded at run time, so
//! building needs neither it nor its headers.
//!
//! This is the layer under `bnxt-re`'s safe API. Its queues take the same requests as those of
//! `bnxt-re-driver`, and likewise hold each request's [token](bnxt_re_driver::Token) until the device
//! has finished with its memory. Each object keeps alive what it was made from.
//!
//! Each row uses only those above it:
//!
//! | Path | Job |
//! | --- | --- |
//! | [`abi`], [`codes`], `library` | The C structs, their conversions, and the functions |
//! | `device/` | Listing and opening devices, ports, addresses and asynchronous events |
//! | `objects/` | Protection domains, regions, windows and address handles |
//! | `queues/` | CQs, QPs and SRQs |
//! | [`cm`] | rdma_cm, through librdmacm |
#![allow(unsafe_code)]

#[macro_use]
pub mod abi;
#[macro_use]
mod library;

pub mod cm;
pub mod codes;
mod device;
mod objects;
mod queues;

pub use device::{Context, DeviceInfo, GidChoice, Port, PortInfo, list};
pub use objects::{Ah, Mr, Mw, Pd};
pub use queues::{Cq, Qp, QpConfig, SendChain, Srq, max_inline};
