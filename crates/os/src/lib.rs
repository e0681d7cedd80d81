//! Memory that more than one party touches, and raw system calls. This is the home of `unsafe`.
#![allow(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("bnxt-re needs 64-bit Linux");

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
pub mod sync;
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
pub use caps::{cap, check_file_size, check_room, exhausted_map_count};
pub use datagrams::{Datagrams, Label, Setting, discard_datagrams, interface_mtu, set_option};
pub use descriptors::receive_with_descriptors;
pub use exit::{AtExit, after_destructors, lock_at_exit, retry_at_exit};
pub use fork::{ForkGeneration, Owner, Uninherited};
pub use guarded::{Atomic, Fault, recover};
pub use mappings::Mappings;
pub use mirrored::Mirrored;
pub use owned::{Allocation, Piece};
pub use pages::{page_size, prefer_huge_pages};
pub use pinnable::{Unpinnable, check_pinnable};
pub use raw_syscall::raw_syscall;
pub use registered::Registered;
pub use registers::{DoorbellRegister, QueueRegisters};
pub use remote::{kernel_stores_words_once, thread_number, write_listed};
pub use rseq::{Guard, Rseq};
pub use scheduling::schedule_independently;
pub use secret::secret;
pub use shared::SharedMemory;
pub use shared::{map_sealed, sealed_file};
pub use span::Span;
#[cfg(loom)]
pub use sync::HEAVY_HALF_COMES;
pub use sync::lock;
pub use system_call::as_system_call;
pub use tagged::{Invalidator, TaggedSlots};
pub use thread::Thread;
pub use transfer::{Transfer, Transferred};
pub use words::{Ring, WordArray, Words};
