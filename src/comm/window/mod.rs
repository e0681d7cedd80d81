//! The program's side of one-sided windows, with MPI's semantics. The engine's side is in `rma`.

mod epochs;
mod fetch;
mod handle;
mod operations;

pub use fetch::Fetch;
pub use handle::Window;
