//! The safe API on libibverbs: the suite in `tests/backends`, the command, and a mock library.

mod command;
mod connections;
mod counters;
mod mock;
mod providers;
mod soft_roce;
mod verdicts;
