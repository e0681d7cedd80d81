//! Threads that do not affect the host program's `fork` or exit.
//!
//! They use `pthread_create` directly. The standard library takes a lock as each thread starts and
//! ends, and a `fork` at that moment would leave the child unable to start any.

use super::scheduling::schedule_independently;
use super::{cancellation::uncancelled, fork::ForkGeneration, limits::check_address_space};
use super::{symbols::optional_symbol, tsan, valgrind};
use nix::libc::{self, c_void, pthread_attr_t, pthread_t};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use std::ffi::CStr;
use std::hint::black_box;
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

const STACK_BYTES: usize = 2 << 20;

type Body = Box<dyn FnOnce() + Send>;

/// A thread that does not keep its process alive. Dropping this leaves it running.
#[derive(Debug)]
pub struct Thread {
    id: Option<pthread_t>,
    fork_generation: ForkGeneration,
}

/// Blocks every signal on this thread, except for its own faults. Returns the previous mask.
pub fn block_signals() -> nix::Result<SigSet> {
    let mut blocked = SigSet::all();
    [Signal::SIGSEGV, Signal::SIGBUS].into_iter().for_each(|fault| blocked.remove(fault));
    blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)
}

impl Thread {
    /// Starts a named thread that takes none of the program's signals, and inherits neither the
    /// caller's CPU affinity nor its real-time priority. Returns once the thread is running.
    pub fn spawn_service(
        name: &'static CStr,
        run: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        // A new thread inherits the mask.
        let before = block_signals()?;
        let started = Arc::new(Barrier::new(2));
        let has_started = started.clone();
        let thread = Self::spawn(move || {
            let _ = nix::sys::prctl::set_name(name);
            schedule_independently();
            // A thread's first allocation maps and unmaps memory. libfabric and UCX rewrite the code
            // of those calls once they have opened a device, so it must be over by then.
            drop(black_box(Box::new(0_u8)));
            started.wait();
            run();
        });
        let _ = before.thread_set_mask();
        thread.inspect(|_| _ = has_started.wait())
    }

    /// Starts a thread. A panic ends that thread alone.
    pub fn spawn(run: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        // A thread that gets its stack, but not its first allocations, aborts the process.
        check_address_space(|| STACK_BYTES)?;
        // Look it up here: a library constructor that waits for the new thread holds the loader's
        // lock.
        let count = LiveThreads::find();
        let body: Body = Box::new(move || {
            count.inspect(|count| count.leave());
            let _ = tsan::ignored(|| catch_unwind(AssertUnwindSafe(run)));
            count.inspect(|count| count.rejoin());
        });
        let (body, fork_generation) = (Box::into_raw(Box::new(body)), ForkGeneration::current());
        let (mut id, mut attributes) = (0, MaybeUninit::uninit());
        // SAFETY: the attributes are initialised first. The body goes to the thread or is freed.
        unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, STACK_BYTES + stack_overhead(attributes));
            let error = libc::pthread_create(&mut id, attributes, start, body.cast());
            libc::pthread_attr_destroy(attributes);
            if error != 0 {
                drop(Box::from_raw(body));
                return Err(io::Error::from_raw_os_error(error));
            }
        }
        Ok(Self { id: Some(id), fork_generation })
    }

    /// Waits for the thread to end. Returns at once in a `fork` child, which does not have the
    /// thread.
    pub fn join(mut self) {
        if let Some(id) = self.take_id() {
            // SAFETY: the thread has been neither joined nor detached.
            uncancelled(|| unsafe { libc::pthread_join(id, null_mut()) });
        }
    }

    fn take_id(&mut self) -> Option<pthread_t> {
        self.id.take().filter(|_| !self.fork_generation.is_inherited())
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some(id) = self.take_id() {
            // SAFETY: the thread has been neither joined nor detached.
            unsafe { libc::pthread_detach(id) };
        }
    }
}

extern "C" fn start(body: *mut c_void) -> *mut c_void {
    // SAFETY: `Thread::spawn` has given up this box.
    let body = unsafe { Box::from_raw(body.cast::<Body>()) };
    let kept_on_stack = valgrind::thread_vector();
    black_box(&kept_on_stack);
    body();
    null_mut()
}

/// The bytes that glibc reserves in each stack, chiefly for the program's thread-local variables.
///
/// # Safety
/// The attributes must be initialised.
unsafe fn stack_overhead(attributes: *const pthread_attr_t) -> usize {
    type MinimumStack = unsafe extern "C" fn(*const pthread_attr_t) -> usize;
    optional_symbol(c"__pthread_get_minstack").map_or(0, |function| {
        // SAFETY: that is its signature.
        unsafe { std::mem::transmute::<NonNull<c_void>, MinimumStack>(function)(attributes) }
    })
}

/// glibc's count of threads, exported for debuggers since 2.34. The thread that brings it to zero
/// calls `exit`, which is how a process ends after `pthread_exit` in `main`.
#[derive(Clone, Copy)]
struct LiveThreads(&'static AtomicU32);

impl LiveThreads {
    fn find() -> Option<Self> {
        let count = optional_symbol(c"__nptl_nthreads")?;
        // SAFETY: it is an `unsigned int` that glibc changes atomically.
        Some(Self(unsafe { AtomicU32::from_ptr(count.as_ptr().cast()) }))
    }

    fn leave(self) {
        self.0.fetch_sub(1, SeqCst);
    }

    /// Adds back the one that glibc subtracts when this thread ends. At zero, `exit` is already
    /// running, and this thread must not call it again.
    fn rejoin(self) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |count| Some(count.max(1) + 1));
    }
}
