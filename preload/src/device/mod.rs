//! What the kernel interfaces and the libibverbs exports share, so that both show the same device.

#[macro_use]
mod layouts;

pub mod codes;
pub mod delayed_acks;
pub mod failure;
pub mod identity;
pub mod removal;
pub mod settings;
mod version_check;
