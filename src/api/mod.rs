//! The safe API, in which ownership keeps the program and the device out of each other's memory.

#[cfg(feature = "tokio")]
mod awaiting;
mod backend;
mod borrowed;
mod buffer;
mod builder;
#[cfg(feature = "cm")]
mod cm;
mod completion;
mod connect;
mod cq;
mod device;
#[cfg(feature = "diag")]
mod diagnostics;
mod domain;
mod emulated_cq;
pub mod inspect;
mod opening;
#[cfg(feature = "roce")]
mod pcap;
mod qp;
mod raw;
mod reachability;
mod real_devices;
mod region;
mod request;
mod srq;
#[cfg(feature = "test-support")]
pub mod test_support;
mod window;

#[cfg(feature = "tokio")]
pub use awaiting::{AsyncCompletionQueue, AsyncQueuePair, SendPermit};
pub use borrowed::{BorrowedRegion, BorrowedSlice};
pub use buffer::{Buffer, Buffers};
pub use builder::QpBuilder;
#[cfg(feature = "cm")]
pub use cm::{ConnectRequest, Connection, ConnectionBuilder, Listener};
pub use completion::Completion;
pub use connect::{ConnectOptions, Endpoint};
pub use cq::CompletionQueue;
pub use device::Device;
pub use domain::{AddressHandle, ProtectionDomain};
pub use opening::DeviceBuilder;
#[cfg(feature = "roce")]
pub use pcap::Pcap;
pub use qp::{Chain, QueuePair};
pub use raw::RawRegion;
pub use region::{Region, RemoteAddress};
pub use request::{Destination, Request, Source};
pub use srq::SharedReceiveQueue;
pub use window::Window;
