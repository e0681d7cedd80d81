//! RDMA on any Linux machine, with no card, root, daemon or kernel module.
//!
//! This crate is a userspace driver for the queues of Broadcom's bnxt_re NICs, and an emulated
//! NIC behind them. Every request is written as a real WQE, announced by a real doorbell and
//! answered by a real CQE. Every failure says why it happened. The same program runs on the
//! machine's own RDMA devices, through a libibverbs that is loaded at run time.
//!
//! ```
//! use bnxt_re::{Device, Request};
//! use std::time::Duration;
//!
//! let pd = Device::private()?.alloc_pd()?;
//! let (mut a, mut b) = pd.connected_pair()?;
//!
//! b.post_recv(1, pd.buffer(64)?)?;
//! a.post_send(Request::send(b"hello"))?;
//! let received = b.recv_cq().wait(Duration::from_secs(5))?.ok()?;
//! assert_eq!(received.data(), b"hello");
//! # Ok::<(), bnxt_re::Error>(())
//! ```
//!
//! # Where to start
//!
//! - A [`Device`] is an emulated NIC on a [`Fabric`], or one of the machine's real ones. [`Device::open`]
//!   joins the fabric of this user's other processes, or opens the device that `BNXT_RE_NIC` names.
//! - A [`ProtectionDomain`] makes memory and queues.
//! - A [`Buffer`] is memory for this process's own requests. It moves into a post and comes
//!   back in the [`Completion`].
//! - A [`Region`] is memory that peers may read and write, so it is reached by copy or atomic.
//! - A [`QueuePair`] connects to a peer's [`Endpoint`], and takes each [`Request`].
//! - A `Listener` and `QueuePair::connect_to` connect QPs by `"host:port"`, as in `std::net`.
//! - A [`CompletionQueue`] is polled or waited on. With the `tokio` feature it is awaited, and an
//!   `AsyncQueuePair` gives each task the completions of its own requests.
//! - The module `comm` has jobs of several ranks, with messages, counters and one-sided windows.
//!
//! # Features
//!
//! All but `tokio` are on by default. Without them the crate builds faster, and keeps the verbs API
//! on real devices, and on the emulator within one host.
//!
//! | Feature | Adds | Variables that need it |
//! | --- | --- | --- |
//! | `cm` | Connections by address | |
//! | `comm` | The module `comm` | |
//! | `roce` | RoCEv2 between hosts, and `Pcap` | `BNXT_RE_ADDRESS`, `BNXT_RE_PCAP` |
//! | `diag` | `Faults`, `Trace` and the checker | `BNXT_RE_FAULTS`, `BNXT_RE_TRACE`, `BNXT_RE_CHECK` |
//! | `tokio` | Awaitable completions and connections. It turns on `cm` | |
//!
//! If a variable asks for a feature that is off, opening a device fails with an error that names
//! the feature.

mod api;
#[cfg(feature = "comm")]
pub mod comm;

#[cfg(feature = "roce")]
pub use api::Pcap;
pub use api::inspect;
#[cfg(feature = "test-support")]
pub use api::test_support;
pub use api::{
    AddressHandle, BorrowedRegion, BorrowedSlice, Buffer, Buffers, Chain, Completion,
    CompletionQueue, ConnectOptions, Destination, Device, DeviceBuilder, Endpoint,
    ProtectionDomain, QpBuilder, QueuePair, RawRegion, Region, RemoteAddress, Request,
    SharedReceiveQueue, Source, Window,
};
#[cfg(feature = "tokio")]
pub use api::{AsyncCompletionQueue, AsyncQueuePair, SendPermit};
#[cfg(feature = "cm")]
pub use api::{ConnectRequest, Connection, ConnectionBuilder, Listener};
pub use bnxt_re_backend::{
    Access, AhId, AsyncEvent, Atomicity, AttributeMask, Call, Capabilities, Cause, Counters, CqId,
    Error, Features, Gid, GidEntry, GidType, Identity, Key, KeyFault, KeyRefusal, Limits,
    LinkLayer, Mtu, OsContext, Path, PdId, QpAttributes, QpNum, QpState, Refusal, Result,
    RuleNumber, SrqId, Traffic, Transport, WindowType, WqeFault,
};
#[cfg(feature = "diag")]
pub use bnxt_re_diag::{
    FaultError, Faults, Finding, Mistake, Severity, Trace, TraceOptions, TraceSummary,
};
pub use bnxt_re_driver::{CompletionOpcode, Refused, Status};
pub use bnxt_re_emulator::fabric::Fabric;
pub use bnxt_re_emulator::{Explanation, Incident};
pub use bnxt_re_hw as hw;
pub use bnxt_re_hw::{Profile, Sge};
pub use bnxt_re_verbs::{DeviceInfo, PortInfo};
