//! Running inside another program's process: forks, threads, exit, limits and debugging tools.

pub mod call_stack;
pub mod cancellation;
pub mod epoll_wait;
pub mod exit;
pub mod fork;
pub mod limits;
pub mod raw_syscall;
pub mod scheduling;
pub mod secret;
pub mod stack;
pub mod symbols;
pub mod system_call;
pub mod thread;
pub mod tsan;
pub mod valgrind;
