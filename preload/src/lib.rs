//! What `bnxt-re run` loads into a program. It only translates: no RDMA rule lives here.
//!
//! `kernel` answers sysfs, uverbs and rdma_cm under the real libraries. `verbs` exports
//! libibverbs over our own driver, unless the stock provider has been asked for.

mod allocator;
mod blocking;
mod broker;
mod codes;
mod descriptor_set;
mod failure;
mod identity;
mod imports;
mod kernel;
mod leak_check;
mod per_process;
#[cfg(target_arch = "x86_64")]
mod pinning;
mod private;
mod settings;
mod signals;
mod verbs;
