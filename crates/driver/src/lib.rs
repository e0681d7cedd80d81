//! The driver: turns requests into WQEs and doorbells, and CQEs into completions.
//!
//! It is generic over a [`Token`], which travels with each request and comes back with its
//! completion. The safe API's token owns the request's buffers; a raw user's is `()`.

mod backlog;
mod completion;
mod cq;
mod cq_ring;
mod doorbell;
mod fullness;
mod gauge;
mod handle;
mod opcode;
mod post;
mod qp;
mod raw;
mod receive;
mod request;
mod retire;
mod send;
mod shared;
mod srq;
mod success;
mod wqe;

pub use bnxt_re_backend::Status;
pub use completion::{CompletionFlags, CompletionOpcode, Polled, WorkCompletion};
pub use cq::{Cq, FastPoll};
pub use opcode::Opcode;
pub use post::SendChain;
pub use qp::{Qp, QpConfig, QpControl};
pub use receive::ReceiveQueue;
pub use request::{Bind, Datagram, Inline, Payload, Refused, SendFlags, SendRequest, Token};
pub use send::SendQueue;
pub use srq::{Srq, SrqChain};
