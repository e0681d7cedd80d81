//! rdma_cm, through the system's librdmacm. The library is loaded at run time.
//!
//! No id is given a QP, so the contexts that librdmacm opens for itself serve only to name devices.

pub mod abi;
mod channel;
mod library;

pub use channel::EventChannel;
