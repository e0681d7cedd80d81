//! The explanations of refused calls.

use super::{Journal, Relevance, call_hash};
use crate::outputs::Outputs;
use bnxt_re_backend::{Attempt, DriverDiagnostic, Error, Identity};
use nix::errno::Errno;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

thread_local! {
    /// How many of this thread's refused calls have been explained.
    static EXPLAINED: Cell<u64> = const { Cell::new(0) };
}

/// A call through a front end. Its refusal may come from any layer, and is explained only once.
#[derive(Clone, Copy)]
pub struct CallInProgress(u64);

impl CallInProgress {
    /// Marks the start of the call.
    pub fn begin() -> Self {
        Self(EXPLAINED.get())
    }

    /// Whether the driver or the device has explained a refusal since.
    pub fn is_explained(self) -> bool {
        EXPLAINED.get() != self.0
    }
}

/// Explains a `fork` child's first use of its parent's device, whose journal it must not touch.
#[cold]
pub fn explain_inherited(call: Attempt) {
    static LAST_CHILD: AtomicU32 = AtomicU32::new(0);
    if LAST_CHILD.swap(std::process::id(), Relaxed) != std::process::id()
        && let Ok(journal) = Journal::new(Identity::here(0), &Outputs::from_env())
    {
        journal.refusal(call, &Error::Inherited);
    }
}

fn failed(call: Attempt, errno: i32) -> String {
    format!("{call} failed with {:?}", Errno::from_raw(errno))
}

/// Libraries find features and limits by asking for them, so such a refusal may be no failure.
fn relevance(call: Attempt, error: Option<&Error>) -> Relevance {
    match (call.name.starts_with("query"), error) {
        (true, Some(Error::Unsupported(_))) => Relevance::Routine,
        (true, _) | (_, Some(Error::Unsupported(_))) => Relevance::Probe,
        (_, Some(Error::Limit { .. })) if call.subject.is_none() => Relevance::Probe,
        _ => Relevance::Refusal(call_hash(call)),
    }
}

impl Journal {
    /// Explains a call that the driver has refused.
    pub(crate) fn driver_refusal(&self, diagnostic: DriverDiagnostic<'_>) {
        match diagnostic {
            DriverDiagnostic::Failed { .. } => return,
            DriverDiagnostic::Refused { call, error: Error::Inherited } => explain_inherited(call),
            DriverDiagnostic::Refused { call, error } => self.refusal(call, error),
            DriverDiagnostic::Misused { call, errno, reason } => self.misuse(call, errno, reason),
            DriverDiagnostic::NeverSignalled { call, requests } => {
                self.record(call.subject, || {
                    format!(
                        "{}: the send queue is full with {requests} unsignalled requests, so no \
                     completion will ever free it. Set IBV_SEND_SIGNALED on at least one request \
                     in every {requests}, and poll for it",
                        failed(call, Errno::ENOMEM as i32)
                    )
                })
            }
        }
        EXPLAINED.set(EXPLAINED.get() + 1);
    }

    pub(super) fn refusal(&self, call: Attempt, error: &Error) {
        let (repeat_key, errno) = ((call.name, call.subject), error.errno());
        let sentence = || format!("{}: {error}{}", failed(call, errno), error.advice());
        match error {
            // Programs spin on a full queue, so a repeat must be recognised without formatting
            // anything.
            Error::SendQueueFull { .. } | Error::ReceiveQueueFull { .. } => {
                self.record_as(Relevance::Routine, repeat_key, sentence)
            }
            _ => self.record_as(
                relevance(call, Some(error)),
                (repeat_key, error.to_string()),
                sentence,
            ),
        }
    }

    /// Explains a call that was refused with an `errno` and no [`Error`].
    pub fn misuse(&self, call: Attempt, errno: i32, reason: &str) {
        self.record_as(relevance(call, None), (call.name, call.subject, reason), || {
            format!("{}: {reason}", failed(call, errno))
        });
    }
}
