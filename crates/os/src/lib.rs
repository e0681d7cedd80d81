//! The operating-system layer of bnxt-re, and the home of its `unsafe` code.
//!
//! | Source folder | Provides | Main items |
//! | --- | --- | --- |
//! | `memory` | Memory that a device, a peer or the program may change at any time | [`Span`], [`Words`], [`Registered`], [`pinning`] |
//! | `sync` | Locks and fences for the data path | [`BiasedLock`], [`Barrier`], [`sync`] |
//! | `process` | Living in another program's process: forks, threads, exit, limits and debuggers | [`ForkGeneration`], [`Thread`], [`as_system_call`] |
//! | `socket` | Socket calls that `std` and `nix` lack | [`Datagrams`], [`receive_with_descriptors`] |
//!
//! Each folder uses only those below it. A function that trusts a raw address is `unsafe`.
//!
//! The `backtrace` feature makes [`CallStack::capture`] record frames, which the checker needs.
#![allow(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("bnxt-re needs 64-bit Linux");

mod memory;
mod process;
mod socket;
pub mod sync;

pub use memory::cross_memory::{kernel_stores_words_once, thread_number, write_listed};
pub use memory::guarded::{Atomic, Fault, recover};
pub use memory::mappings::{Mapping, Mappings};
pub use memory::pages::{page_size, prefer_huge_pages};
pub use memory::pinnable::{Unpinnable, check_pinnable};
pub use memory::region::{Allocation, Piece, Registered, SharedMemory};
pub use memory::registers::{DoorbellRegister, QueueRegisters};
pub use memory::rseq::{Guard, Rseq};
pub use memory::sealed::sealed_file;
pub use memory::transfer::{Transfer, Transferred};
pub use memory::words::{Ring, WordArray, Words};
pub use memory::{mapped_box::MappedBox, pinning, span::Span};
pub use process::epoll_wait::cancellable_epoll_wait;
pub use process::exit::{AtExit, after_destructors, lock_at_exit, retry_at_exit};
pub use process::fork::{CloseOnFork, ForkGeneration, Owner};
pub use process::limits::{cap, check_address_space, check_file_size, exhausted_map_count};
pub use process::{call_stack::CallStack, cancellation::uncancelled, raw_syscall::raw_syscall};
pub use process::{scheduling::schedule_independently, secret::secret};
pub use process::{
    system_call::as_system_call,
    thread::{Thread, block_signals},
    tsan, valgrind,
};
pub use socket::datagrams::{Datagrams, Label, Setting, interface_mtu, set_option};
pub use socket::descriptors::receive_with_descriptors;
#[cfg(loom)]
pub use sync::barrier::MODEL_HAS_HEAVY_FENCE;
pub use sync::biased::{BiasedGuard, BiasedLock};
pub use sync::ready_flag::ReadyFlag;
pub use sync::tagged::{Invalidator, TaggedSlots};
pub use sync::{barrier::Barrier, lock};
