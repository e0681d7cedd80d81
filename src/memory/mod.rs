//! Memory that more than one party touches, and raw system calls. This is the home of `unsafe`.
#![allow(unsafe_code)]

mod barrier;
mod biased;
mod call_stack;
mod cancellation;
mod caps;
mod datagrams;
mod descriptors;
mod exit;
mod fork;
mod guarded;
mod mappings;
mod mirrored;
mod owned;
mod pages;
mod pinnable;
pub mod pinning;
mod raw_syscall;
mod registered;
mod registers;
mod remote;
mod rseq;
mod scheduling;
mod secret;
mod shared;
mod span;
mod stack;
pub(crate) mod sync;
mod system_call;
mod tagged;
mod thread;
mod transfer;
pub mod tsan;
pub mod valgrind;
mod words;

pub use barrier::Barrier;
pub use biased::{BiasedGuard, BiasedLock};
pub use call_stack::CallStack;
pub use cancellation::uncancelled;
pub(crate) use caps::{cap, check_file_size, check_room, exhausted_map_count};
pub(crate) use datagrams::{
    Datagrams, Label, Setting, discard_datagrams, interface_mtu, set_option,
};
pub(crate) use descriptors::receive_with_descriptors;
pub(crate) use exit::{AtExit, after_destructors, lock_at_exit, retry_at_exit};
pub use fork::{Lineage, Owner, Uninherited};
pub use guarded::{Atomic, Fault, recover};
pub use mappings::Mappings;
pub(crate) use mirrored::Mirrored;
pub(crate) use owned::{Allocation, Piece};
pub use pages::{page_size, prefer_huge_pages};
pub use pinnable::{Unpinnable, check_pinnable};
pub use raw_syscall::raw_syscall;
pub use registered::Registered;
pub use registers::{DoorbellRegister, QueueRegisters};
pub(crate) use remote::{kernel_stores_words_once, thread_number, write_listed};
pub use rseq::{Guard, Rseq};
pub(crate) use scheduling::schedule_independently;
pub(crate) use secret::secret;
pub use shared::SharedMemory;
pub(crate) use shared::{map_sealed, sealed_file};
pub use span::Span;
#[cfg(loom)]
pub use sync::HEAVY_HALF_COMES;
pub use sync::lock;
pub use system_call::as_system_call;
pub(crate) use tagged::{Invalidator, TaggedSlots};
pub(crate) use thread::Thread;
pub(crate) use transfer::{Transfer, Transferred};
pub use words::{Ring, WordArray, Words};
