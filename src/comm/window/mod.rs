//! One-sided windows, with MPI's meaning.

mod access;
mod element;
mod epochs;
mod fetch;
mod fetches;
mod handle;
mod locks;
mod notice;
mod operation;
mod origin;
mod registry;
mod result;
mod staging;
mod target;

pub use element::{Element, Integer, Op};
pub use epochs::Lock;
pub use fetch::Fetch;
pub use fetches::FetchId;
pub use handle::Window;
pub use notice::Notice;
pub use operation::{Operation, Verb, apply};
pub use registry::Windows;
pub use staging::{FreeList, Staging};
