//! The connection manager (CM): what the kernel's rdma_cm and ib_cm do for librdmacm.
//!
//! The CM tells each side of a connection the other's QP number, and the attributes for its own QP.
//! It never touches a QP: the program calls `ibv_modify_qp`. Calls fail with Linux's error numbers.
//!
//! A process starts one [`ConnectionManager`] and opens [`EventChannel`]s on it. A channel has a
//! method for each librdmacm call.
//!
//! Each folder uses only those below it:
//!
//! | Path | Job | In Linux |
//! | --- | --- | --- |
//! | `manager`, `channel`, `explain` | The public calls, the CM's thread, and explanations of failures | `ucma.c` |
//! | `ids/` | Each id's addresses, state machine and events | `cma.c` |
//! | `transport/` | Reliable delivery: Unix sockets within a fabric, and QP 1 between hosts. The disconnection of dead processes | `cm.c`, `mad.c` |
//! | `protocol/` | The CM messages and their encoding as MADs | `cm_msgs.h` |

mod channel;
mod explain;
mod ids;
mod manager;
mod protocol;
mod transport;

pub use channel::EventChannel;
pub use ids::{Event, EventKind, Id, IdOption, PathParams, Route};
pub use manager::{Config, ConnectionManager};
pub use protocol::{
    ACK_DELAY, ConnParam, IdResource, PortSpace, RejectReason, ResourceState, SidrStatus, UDP_QKEY,
};
#[cfg(feature = "test-support")]
pub use protocol::{Body, ConnectRequest, Mad, Message, MsgResponse, OptionalFields, RetryPolicy};
#[cfg(feature = "roce")]
pub use transport::Disconnector;
pub use transport::{ProcessIds, Uplink, list_ids};
