//! The fault rules that all the processes of a NIC share, as files in its fabric.
//!
//! Each rule is one file, which holds the time at which it was set. Any process can therefore work
//! out a NIC's conditions from the files and the clock, and `for` is counted once. A file appears
//! and disappears atomically, so nobody waits for a lock that a stopped process might hold.
//!
//! A writer tells the open NICs after changing the files, and a NIC reads the files after joining
//! the fabric, so no NIC misses a change. A rule that was set in a run ends with its [`RunFifo`].

mod files;
mod run;
mod run_fifo;
mod shared_rule;
mod table;

pub use run::{Run, RunRecord};
pub use run_fifo::RunFifo;
pub use shared_rule::{SharedRule, SharedRules};
pub use table::Table;
