//! The interface between the bnxt_re driver and a device.
//!
//! A device implements [`Backend`], the control calls that a kernel driver would serve, and
//! [`DoorbellPage`]. The other types here are those calls' arguments, errors and events.

mod advice;
mod attributes;
mod backend;
mod calls;
mod cause;
pub mod cm;
mod counters;
mod diagnostic;
mod error;
mod events;
mod identity;
mod ids;
mod nak;
mod pending;
mod port;
mod queues;
mod region;
mod status;
mod transitions;
mod usage;

pub use advice::Advice;
pub use attributes::{
    Access, AttributeMask, GID_SLOTS, Mtu, Path, QpAttributes, QpState, Transport,
};
pub use backend::{Backend, DoorbellPage, Progress};
pub use bnxt_re_os::{DoorbellRegister, QueueRegisters, Registered, Words};
pub use calls::Call;
pub use cause::{Cause, KeyFault, KeyRefusal, Refusal, RuleNumber, WqeFault};
pub use counters::{Counters, Traffic};
pub use diagnostic::{Attempt, DriverDiagnostic, Subject};
pub use error::{Error, OsContext, Result, within};
pub use events::{AsyncEvent, EventQueue, sleep_until_readable};
pub use identity::{
    CLUSTER_VARIABLE, HOST_VARIABLE, Identity, MAX_HOSTS, device_name, host_name, this_host,
};
pub use ids::{AhId, CqId, Gid, Key, PdId, QpNum, SrqId, WindowType, gid_of};
pub use nak::NakKind;
pub use pending::Event;
pub use port::{Atomicity, Features, GidEntry, GidType, Limits, LinkLayer};
pub use queues::{
    COMPLETION_VECTORS, Capabilities, CqSpec, QpSpec, ReceiveRing, ReceiveSource, Side, SrqSpec,
    check_completion_vector, check_cq_size, check_srq_mask, check_srq_size,
};
pub use region::{MAX_REGION_BYTES, RawRange, RegionFlags, RegionMemory};
pub use status::Status;
pub use transitions::check_transition;
pub use usage::{CqUsage, Fill};
