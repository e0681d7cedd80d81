//! Explanations: a sentence for each thing that goes wrong, kept in a bounded journal.

mod calls;
mod journal;
mod pages;
mod requests;
mod summary;
mod users;

pub use calls::{CallInProgress, explain_inherited};
pub use journal::Journal;
pub use pages::Explanation;
pub use requests::Story;
pub use summary::Summary;
pub use users::Used;
