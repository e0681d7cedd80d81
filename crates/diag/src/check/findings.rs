//! What the checker has found, with repeats folded.

use crate::check::report::Outlet;
use bnxt_re_emulator::hooks::Object;
use serde::{Deserialize, Serialize};
use std::fmt;

/// Findings of one mistake and severity that are kept apart. The last takes in any more.
const OBJECTS_PER_MISTAKE: usize = 8;

/// How sure the checker is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// The program works only by luck, if at all.
    Error,
    /// It is often a bug, but some correct programs do it.
    Warning,
}

/// The kind of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mistake {
    /// A send buffer changed before its completion.
    BufferChanged,
    /// A region was deregistered under a request.
    Deregistered,
    /// Memory was unmapped under a request.
    Unmapped,
    /// Two receives that are outstanding share memory.
    OverlappingReceives,
    /// A CQ is too small for what is outstanding on it.
    CqTooSmall,
    /// The ends of a connection have different path MTUs.
    MtuMismatch,
    /// A QP may have more READs and atomics outstanding than its peer takes.
    ReadDepthMismatch,
    /// Objects were left at exit, or when their device was closed.
    Leak,
    /// Events were taken and never acknowledged.
    UnacknowledgedEvents,
    /// A WQE or a doorbell breaks the format.
    MalformedWqe,
    /// A doorbell's epoch does not follow its queue's laps.
    WrongEpoch,
    /// An entry of a PSN or MSN table does not describe its WQE.
    WrongTableEntry,
    /// More memory is pinned than `RLIMIT_MEMLOCK` would let this process pin.
    MemlockLimit,
    /// A QP has a Q_Key that only a privileged process may set.
    ControlledQKey,
    /// An rdma_cm id has a port that only a privileged process may bind.
    PrivilegedPort,
    /// A request names a region's pages after the program has unmapped them.
    StaleRegion,
    /// The buffer of a receive was freed while it was posted.
    Freed,
}

/// A mistake that the checker has seen a program make.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether it is certainly a bug.
    pub severity: Severity,
    /// What kind it is.
    pub mistake: Mistake,
    /// The first case, with its numbers and the fix.
    pub message: String,
    /// The calls that the message refers to, innermost first. It may be empty.
    pub stack: Vec<String>,
    /// Where the memory that it is about was unmapped or freed. It may be empty.
    pub release_stack: Vec<String>,
    /// How many cases it stands for.
    pub count: u64,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Error { "error" } else { "warning" })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.severity, self.message)?;
        if self.count > 1 {
            write!(f, " ({} times)", self.count)?;
        }
        self.stack.iter().try_for_each(|frame| write!(f, "\n    {frame}"))?;
        if !self.release_stack.is_empty() {
            f.write_str("\n  The memory was released at:")?;
        }
        self.release_stack.iter().try_for_each(|frame| write!(f, "\n    {frame}"))
    }
}

/// The fields of a [`Finding`] that describe its first case.
pub struct Description {
    pub message: String,
    pub stack: Vec<String>,
    pub release_stack: Vec<String>,
}

impl From<(String, Vec<String>)> for Description {
    fn from((message, stack): (String, Vec<String>)) -> Self {
        Self { message, stack, release_stack: Vec::new() }
    }
}

pub struct Findings {
    found: Vec<Finding>,
    /// What each is about.
    objects: Vec<Object>,
    outlet: Outlet,
}

impl Findings {
    pub fn new(outlet: Outlet) -> Self {
        Self { found: Vec::new(), objects: Vec::new(), outlet }
    }

    pub fn all(&self) -> Vec<Finding> {
        self.found.clone()
    }

    pub fn error(&mut self, mistake: Mistake, about: Object, say: impl FnOnce() -> String) {
        self.add(Severity::Error, mistake, about, || (say(), Vec::new()));
    }

    pub fn warning(&mut self, mistake: Mistake, about: Object, say: impl FnOnce() -> String) {
        self.add(Severity::Warning, mistake, about, || (say(), Vec::new()));
    }

    /// Counts a case. Only a first one is described, by its message and its stack.
    #[cold]
    pub fn add<D: Into<Description>>(
        &mut self,
        severity: Severity,
        mistake: Mistake,
        about: Object,
        describe: impl FnOnce() -> D,
    ) {
        let alike = (self.found.iter_mut().zip(&self.objects))
            .filter(|(found, _)| (found.severity, found.mistake) == (severity, mistake));
        let same = alike
            .zip(1..)
            .find(|&((_, &object), place)| object == about || place == OBJECTS_PER_MISTAKE);
        if let Some(((same, _), _)) = same {
            same.count += 1;
            // The process may be killed, and then its counts are at least half of the truth.
            if same.count.is_power_of_two() {
                self.save();
            }
            return;
        }
        let Description { message, stack, release_stack } = describe().into();
        self.found.push(Finding { severity, mistake, message, stack, release_stack, count: 1 });
        self.objects.push(about);
        self.outlet.announce(&self.found);
    }

    pub fn save(&self) {
        self.outlet.save(&self.found);
    }
}
