//! Hooks on the calls in which event loops sleep. A thread that takes completion events runs the
//! device in them, so a peer's message wakes that thread and no other.

use crate::elf::real_function::rtld_next;
use crate::elf::symbols::in_glibc;
use crate::runtime::errno::{fail, keeping_errno};
use crate::runtime::handlers::BlockedSignals;
use crate::runtime::system_call::{as_system_call, pthread_testcancel};
use crate::runtime::waiter::ThreadWaiter;
use bnxt_re_emulator::Waiter;
use nix::errno::Errno;
use nix::libc::{self, c_int, epoll_event, nfds_t, pollfd, sigset_t, timespec};
use nix::sys::epoll::EpollFlags;
use nix::sys::time::TimeSpec;
use std::os::fd::BorrowedFd;
use std::ptr::{from_ref, null};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Each descriptor costs a system call for each sleep. With more than this, a second wake-up through
/// the progress thread is cheaper.
const MAX_WATCHED: usize = 16;

/// libc's functions, from inside which a cancelled thread is unwound.
mod glibc {
    use super::{c_int, epoll_event, nfds_t, pollfd, sigset_t, timespec};

    unsafe extern "C-unwind" {
        pub fn epoll_pwait(
            epoll: c_int,
            events: *mut epoll_event,
            room: c_int,
            millis: c_int,
            mask: *const sigset_t,
        ) -> c_int;
        pub fn ppoll(
            list: *mut pollfd,
            count: nfds_t,
            time: *const timespec,
            mask: *const sigset_t,
        ) -> c_int;
    }
}

/// One call of `poll` or `epoll_wait`.
struct Wait<'a> {
    /// The descriptors. For `epoll_wait`, that is the epoll set itself.
    descriptors: &'a [pollfd],
    timeout: Option<Duration>,
    /// Whether the call goes on after a stop and SIGCONT, as `poll` does and `epoll_wait` does not.
    restarts: bool,
}

impl Wait<'_> {
    /// `call` is libc's function, with another timeout and signal mask.
    fn run(
        self,
        (mut waiter, signals): (ThreadWaiter, BlockedSignals),
        call: impl Fn(Option<Duration>, Option<&sigset_t>) -> c_int,
    ) -> c_int {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // Unless `is_due`, the kernel is asked only after this thread has raised an event.
        let look = |is_due| {
            let count =
                (Waiter::publish_events() || is_due).then(|| call(Some(Duration::ZERO), None));
            count.filter(|&count| count != 0).map(Errno::result)
        };
        let outcome = keeping_errno(|| {
            let mut outcome = as_system_call(|| waiter.begin(deadline, look));
            // A waiter's sleep fails alike after a stop and after a handler.
            while outcome.is_none()
                && let millis = Waiter::millis(left())
                && millis != 0
                && !(self.restarts && signals.admits_handler())
                && as_system_call(|| self.watch(&mut waiter))
            {
                let sleep = waiter.sleep_call();
                let woken_by;
                (waiter, woken_by) = waiter.released_for(|| sleep(millis, Some(&signals.mask)));
                outcome = match woken_by {
                    Err(Errno::EINTR) if self.restarts => {
                        signals.forget_handlers();
                        signals.admits_handler().then_some(Err(Errno::EINTR))
                    }
                    Err(Errno::EINTR) => Some(Err(Errno::EINTR)),
                    Err(_) => break,
                    Ok(woken_by) => as_system_call(|| waiter.resume(&woken_by, || look(true))),
                };
            }
            let (mut waiter, outcome) = waiter.released_for(|| {
                outcome.unwrap_or_else(|| Errno::result(call(left(), Some(signals.mask.as_ref()))))
            });
            as_system_call(|| waiter.end());
            drop((waiter, signals));
            outcome
        });
        outcome.unwrap_or_else(fail)
    }

    fn watch(&self, waiter: &mut Waiter) -> bool {
        let open = || self.descriptors.iter().filter(|entry| entry.fd >= 0);
        let watch = |entry: &pollfd| {
            // One descriptor may be listed twice, for different events.
            let same = open().filter(|other| other.fd == entry.fd);
            let events = same.fold(0, |events, other| events | c_int::from(other.events as u16));
            // SAFETY: `epoll_ctl` only fails on a number that is not open.
            let descriptor = unsafe { BorrowedFd::borrow_raw(entry.fd) };
            waiter.watch(descriptor, EpollFlags::from_bits_truncate(events)).is_ok()
        };
        (1..=MAX_WATCHED).contains(&open().count()) && open().all(watch)
    }
}

/// The thread's waiter, if the call may block and it can run some engines. A call that does not
/// block runs them once, here.
#[inline]
fn waiter_for(
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Option<(ThreadWaiter, BlockedSignals)> {
    let mut waiter = IS_LAST.load(Relaxed).then(ThreadWaiter::existing)??;
    pthread_testcancel();
    keeping_errno(|| {
        let signals = BlockedSignals::new(mask).ok()?;
        let will_wait = |waiter: &mut Waiter| {
            // A handler may have jumped out of the last wait.
            waiter.end();
            if timeout == Some(Duration::ZERO) {
                waiter.poll();
                return false;
            }
            waiter.has_engines()
        };
        (!waiter.may_be_in_handler(&signals) && as_system_call(|| will_wait(&mut waiter)))
            .then_some((waiter, signals))
    })
}

/// Whether no other library hooks these calls after this one. It could have descriptors of its own,
/// as rsockets' preload has.
static IS_LAST: AtomicBool = AtomicBool::new(false);

on_load!({
    let names = [c"epoll_wait", c"epoll_pwait", c"poll", c"ppoll"];
    IS_LAST.store(names.into_iter().all(|name| in_glibc(name) == rtld_next(name)), Relaxed)
});

fn from_millis(millis: c_int) -> Option<Duration> {
    millis.try_into().ok().map(Duration::from_millis)
}

/// An invalid timeout gives zero, so that libc gets the call and refuses it.
fn from_timespec(time: Option<&timespec>) -> Option<Duration> {
    let valid = |time: &timespec| {
        let nanos = u32::try_from(time.tv_nsec).ok().filter(|&nanos| nanos < 1_000_000_000)?;
        Some(Duration::new(time.tv_sec.try_into().ok()?, nanos))
    };
    time.map(|time| valid(time).unwrap_or_default())
}

/// # Safety
/// As for `epoll_pwait`.
unsafe fn wait_on_epoll(
    (epoll, events, room): (c_int, *mut epoll_event, c_int),
    millis: c_int,
    mask: Option<&sigset_t>,
) -> Option<c_int> {
    let timeout = from_millis(millis);
    let waiter = waiter_for(timeout, mask).filter(|_| epoll >= 0 && room > 0)?;
    let descriptors = &[pollfd { fd: epoll, events: libc::POLLIN, revents: 0 }];
    let call = |left: Option<Duration>, mask: Option<&sigset_t>| {
        let millis = left.map_or(-1, |left| left.as_nanos().div_ceil(1_000_000) as c_int);
        // SAFETY: the caller's promise.
        unsafe { glibc::epoll_pwait(epoll, events, room, millis, mask.map_or(null(), from_ref)) }
    };
    Some(Wait { descriptors, timeout, restarts: false }.run(waiter, call))
}

/// # Safety
/// As for `ppoll`.
unsafe fn wait_on_list(
    (list, count): (*mut pollfd, nfds_t),
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Option<c_int> {
    let waiter = waiter_for(timeout, mask).filter(|_| !list.is_null() && count != 0)?;
    // SAFETY: the caller's promise.
    let descriptors = &unsafe { std::slice::from_raw_parts(list, count as usize) }.to_vec();
    let call = |left: Option<Duration>, mask: Option<&sigset_t>| {
        let left = left.map(TimeSpec::from);
        let left = left.as_ref().map_or(null(), |left| left.as_ref());
        // SAFETY: as above.
        unsafe { glibc::ppoll(list, count, left, mask.map_or(null(), from_ref)) }
    };
    Some(Wait { descriptors, timeout, restarts: true }.run(waiter, call))
}

hooks! { real;
    [epoll_wait](epoll: c_int, events: *mut epoll_event, room: c_int, millis: c_int) -> c_int {
        wait_on_epoll((epoll, events, room), millis, None)
            .unwrap_or_else(|| real(epoll, events, room, millis))
    }
    [epoll_pwait](epoll: c_int, events: *mut epoll_event, room: c_int, millis: c_int, mask: *const sigset_t) -> c_int {
        wait_on_epoll((epoll, events, room), millis, mask.as_ref())
            .unwrap_or_else(|| real(epoll, events, room, millis, mask))
    }
    [poll](list: *mut pollfd, count: nfds_t, millis: c_int) -> c_int {
        wait_on_list((list, count), from_millis(millis), None)
            .unwrap_or_else(|| real(list, count, millis))
    }
    [ppoll](list: *mut pollfd, count: nfds_t, time: *const timespec, mask: *const sigset_t) -> c_int {
        wait_on_list((list, count), from_timespec(time.as_ref()), mask.as_ref())
            .unwrap_or_else(|| real(list, count, time, mask))
    }
}
