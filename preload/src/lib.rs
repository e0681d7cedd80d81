//! The library that `bnxt-re run` preloads into a program. It only translates: no RDMA rule lives
//! here.
//!
//! Each folder uses only those below it in this table.
//!
//! | Folder | Job |
//! | --- | --- |
//! | `hooks` | Interposes on libc's file, socket, signal and user functions |
//! | `kernel` | Plays the kernel under the real libraries: sysfs, netlink, uverbs and rdma_cm |
//! | `verbs` | Exports libibverbs' functions over the driver, unless the stock provider is chosen |
//! | `loader` | Makes `dlsym` and `RTLD_DEEPBIND` find those exports |
//! | `device` | What `kernel` and `verbs` share: settings, attributes, codes and errors |
//! | `pinning` | Interposes on the calls that unmap or free memory |
//! | `imports` | Binds this library's own calls straight to libc |
//! | `broker` | Keeps a process on its fabric after it drops root |
//! | `descriptors` | Hides this library's descriptors from the program |
//! | `elf` | Reads the symbols and segments of loaded objects |
//! | `runtime` | Heap, signals, `errno` and `fork` handling for code inside a C program |

#[macro_use]
mod device;
#[macro_use]
mod runtime;

mod broker;
mod descriptors;
mod elf;
mod hooks;
mod imports;
mod kernel;
mod loader;
#[cfg(target_arch = "x86_64")]
mod pinning;
mod verbs;
