//! Failures that only the driver sees, which it reports to the device's log.

use super::{Backend, Cause, CqId, Error, QpNum, SrqId, Status};
use std::fmt;

/// The queue that a call, a request or an event is about. Queues sort in a valid order of
/// destruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Subject {
    Qp(QpNum),
    Srq(SrqId),
    Cq(CqId),
}

macro_rules! subjects {
    ($($variant:ident($name:ty) = $word:literal),*) => {
        $(impl From<$name> for Subject {
            fn from(name: $name) -> Self {
                Self::$variant(name)
            }
        })*

        impl fmt::Display for Subject {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(name) => write!(f, "{} {name}", $word),)*
                }
            }
        }
    };
}

subjects!(Qp(QpNum) = "QP", Cq(CqId) = "CQ", Srq(SrqId) = "SRQ");

/// A call or a request, as its explanation begins: "WRITE (wr_id 7) on QP 0x12".
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// A call's name in verbs, without `ibv_`, or a request's opcode.
    pub name: &'static str,
    /// The queue, if there is one.
    pub subject: Option<Subject>,
    /// The request's `wr_id`.
    pub id: Option<u64>,
}

impl Attempt {
    /// The call or request of this name.
    pub fn of(name: &'static str) -> Self {
        Self { name, subject: None, id: None }
    }

    /// Adds the queue.
    #[must_use]
    pub fn on(self, subject: impl Into<Subject>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// Adds the request's `wr_id`.
    #[must_use]
    pub fn with_id(self, id: u64) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Logs the refusal with the device, and returns `error`.
    #[cold]
    pub fn refused(self, error: Error, device: &dyn Backend) -> Error {
        device.explain(DriverDiagnostic::Refused { call: self, error: &error });
        error
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        match self.id {
            // Large ids are usually pointers or bit fields.
            Some(id) if id > u32::MAX.into() => write!(f, " (wr_id {id:#x})")?,
            Some(id) => write!(f, " (wr_id {id})")?,
            None => {}
        }
        self.subject.map_or(Ok(()), |subject| write!(f, " on {subject}"))
    }
}

/// A failure that the driver or its frontend has detected.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)] // The variants' docs say what the fields are.
pub enum DriverDiagnostic<'a> {
    /// A call was refused.
    Refused { call: Attempt, error: &'a Error },
    /// A call was refused with this `errno`, for a reason that only the C API can have.
    Misused { call: Attempt, errno: i32, reason: &'a str },
    /// A post found the send queue full of this many requests, none of them signalled.
    NeverSignalled { call: Attempt, requests: usize },
    /// A receive has failed, or a request has been flushed.
    Failed { qp: QpNum, request: Attempt, status: Status, cause: &'a Cause },
}
