//! CQs, QPs and SRQs.
//!
//! Each work queue has a ring of records, one for each outstanding request. A request's `wr_id` is
//! the address of its record, so a poll finds the program's id and the token with no search.
//!
//! Polls hold their CQ's lock. Resetting or destroying a QP holds it too, and takes that QP's
//! completions out of the CQ before it touches the records. So no poll sees a stale `wr_id`.
//!
//! Locks are taken in this order: CQs by address, a PD's windows, a QP's cause.

mod channel;
mod cq;
mod flusher;
mod lock;
mod qp;
mod reader;
mod receive;
mod records;
mod retire;
mod reusable;
mod send;
mod srq;
mod staging;
mod wiped;
mod work_request;

pub use cq::Cq;
pub use qp::{Qp, QpConfig, max_inline};
use receive::ReceiveQueue;
pub use send::SendChain;
use send::SendQueue;
pub use srq::Srq;
