//! The program's handles to a job, and the calls on them.

mod builder;
pub mod collective;
mod counter;
mod endpoint;
mod handle;
mod receive;
mod send;
mod send_large;

pub use builder::JobBuilder;
pub use counter::Counter;
pub use endpoint::Endpoint;
pub use handle::Job;
