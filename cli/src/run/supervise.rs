//! Runs a program as a child, and relays its signals, stops and exit status transparently.
//!
//! The program stays in the launcher's process group, so it has the terminal, and the terminal's
//! signals reach it directly.

#![allow(unsafe_code)]

use super::deadline::Deadline;
use super::descendants::Descendants;
use crate::process::raise_blocked;
use crate::text::warning;
use anyhow::{Result, ensure};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::{set_dumpable, set_pdeathsig};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{ForkResult, Pid, fork, getpgrp, getpid, getsid, tcgetpgrp};
use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CALLER_IGNORES_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Records the inherited SIGPIPE action, before Rust's runtime sets it to SIG_IGN.
// SAFETY: the section holds pointers to functions, and this one needs no runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed.
        let found = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        CALLER_IGNORES_SIGPIPE.store(found == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Blocks every signal, and reads them from a signalfd to relay them to the program.
pub struct Signals {
    pending: SignalFd,
    callers_mask: SigSet,
    callers_on_child: SigHandler,
    interrupted: Cell<bool>,
    /// A socket to a process without which the run cannot go on.
    required: RefCell<Option<OwnedFd>>,
}

impl Signals {
    pub fn hold() -> Result<Self> {
        let callers_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // If the caller ignores SIGCHLD, the kernel would discard the program's status.
        // SAFETY: no handler is installed.
        let callers_on_child = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self {
            callers_on_child,
            interrupted: Cell::new(false),
            required: RefCell::new(None),
            pending: SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?,
            callers_mask,
        })
    }

    /// Makes [`Self::relay`] fail, once, when this socket hangs up.
    pub fn fail_on_hang_up(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.required.replace(Some(socket.try_clone_to_owned()?));
        Ok(())
    }

    /// Waits for a signal, and returns whether one came in time.
    fn await_signal(&self, timeout: PollTimeout) -> Result<bool> {
        let required = self.required.take();
        let mut watched = vec![PollFd::new(self.pending.as_fd(), PollFlags::POLLIN)];
        watched.extend(required.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::empty())));
        let ready = loop {
            match poll(&mut watched, timeout) {
                Err(nix::Error::EINTR) => {}
                ready => break ready?,
            }
        };
        ensure!(watched[1..].iter().all(|it| it.any() == Some(false)), "a helper has died");
        self.required.replace(required);
        Ok(ready != 0)
    }

    /// Whether SIGINT, SIGTERM or SIGQUIT has arrived. The program may still have exited with 0.
    pub fn was_interrupted(&self) -> bool {
        self.interrupted.get()
    }

    /// Runs the program, and passes on the signals that were meant for it.
    pub fn supervise(&self, program: Command, deadline: &Deadline<'_>) -> Result<ExitStatus> {
        let descendants = deadline.is_set().then(Descendants::watch).transpose()?;
        let program = match self.start(program) {
            Ok(program) => program,
            Err(status) => return Ok(status),
        };
        while let Some(timeout) = deadline.remaining() {
            self.relay(&[program], timeout)?;
            if let Some((_, status)) = reap().find(|&(child, _)| child == program) {
                return Ok(status);
            }
            stop_with(program)?;
        }
        let descendants = descendants.expect("only a deadline that is set can pass");
        let status = deadline.expire(&descendants);
        descendants.end(|timeout| self.relay(&[], timeout).map(|()| reap().for_each(drop)))?;
        Ok(status)
    }

    /// Starts a program with the caller's signal settings. On failure, prints why and returns a
    /// status.
    pub fn start(&self, mut program: Command) -> Result<Pid, ExitStatus> {
        let (mask, on_child) = (self.callers_mask, self.callers_on_child);
        // SAFETY: no handler is installed, and the child makes only system calls.
        unsafe {
            program.pre_exec(move || {
                signal(Signal::SIGCHLD, on_child)?;
                restore_sigpipe()?;
                set_pdeathsig(Signal::SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            });
        }
        let child = program.spawn().map_err(|error| failed_to_start(&program, error))?;
        Ok(Pid::from_raw(child.id() as _))
    }

    /// Passes signals on to programs that are not yet reaped, until some child changes state or
    /// `timeout` has passed. With a timeout, it takes one signal at most.
    pub fn relay(&self, programs: &[Pid], timeout: PollTimeout) -> Result<()> {
        // On a hangup, the terminal signals only the session leader.
        let leads_session = getsid(None) == Ok(getpid());
        loop {
            if !self.await_signal(timeout)? {
                return Ok(());
            }
            let Some(info) = self.pending.read_signal()? else { continue };
            let number = info.ssi_signo as i32;
            if number == libc::SIGCHLD {
                return Ok(());
            }
            if [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT].contains(&number) {
                self.interrupted.set(true);
            }
            let from_terminal = info.ssi_code == libc::SI_KERNEL
                && number != libc::SIGALRM
                && !(leads_session && [libc::SIGHUP, libc::SIGCONT].contains(&number));
            if !from_terminal && !programs.contains(&Pid::from_raw(info.ssi_pid as _)) {
                for program in programs {
                    // SAFETY: the program has not been reaped, so its id has not been reused.
                    unsafe { libc::kill(program.as_raw(), number) };
                }
            }
            if timeout.is_some() {
                return Ok(());
            }
        }
    }
}

/// Rust's `Command` resets SIGPIPE to its default action.
fn restore_sigpipe() -> io::Result<()> {
    if CALLER_IGNORES_SIGPIPE.load(Relaxed) {
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }?;
    }
    Ok(())
}

/// Replaces this process with a program. On failure, prints why and returns a status.
pub fn exec(mut program: Command) -> ExitStatus {
    // SAFETY: there is no `fork`, and the hook makes only a system call.
    let error = unsafe { program.pre_exec(restore_sigpipe) }.exec();
    failed_to_start(&program, error)
}

/// Runs `work` in a `fork` child, in which every signal stays blocked. The descriptors that `exec`
/// would close are closed there, except for `kept`, so `work` must neither use nor own them.
pub fn fork_off(kept: BorrowedFd<'_>, work: impl FnOnce()) -> nix::Result<Pid> {
    // SAFETY: the launcher has one thread, so the child finds no lock held.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child);
    }
    for descriptor in open_descriptors().into_iter().filter(|&it| it != kept.as_raw_fd()) {
        // SAFETY: the child never returns or unwinds to the descriptor's owner.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::close(descriptor);
            }
        }
    }
    let has_panicked = catch_unwind(AssertUnwindSafe(work)).is_err();
    // SAFETY: `_exit` only ends the child. The launcher runs the destructors.
    unsafe { libc::_exit(has_panicked.into()) }
}

fn open_descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The children that have ended.
pub fn reap() -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: `status` outlives the call. nix's own would lose a death by a real-time signal.
        let child = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        (child > 0).then(|| (Pid::from_raw(child), ExitStatus::from_raw(status)))
    })
}

/// Stops the launcher if the program has stopped, since a shell takes the terminal back only when
/// the launcher does.
pub fn stop_with(program: Pid) -> nix::Result<()> {
    let state = waitid(Id::Pid(program), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG);
    let Ok(WaitStatus::Stopped(_, stop)) = state else { return Ok(()) };
    // A script that sends SIGSTOP to the program's id would send SIGCONT only to that id.
    let has_terminal = || File::open("/dev/tty").is_ok_and(|tty| tcgetpgrp(tty) == Ok(getpgrp()));
    if stop == Signal::SIGSTOP && !(getpgrp() == getpid() && has_terminal()) {
        return Ok(());
    }
    raise_blocked(stop)
}

/// Prints the error, and returns the status that a shell would.
fn failed_to_start(program: &Command, error: io::Error) -> ExitStatus {
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    warning!("cannot run {}: {error}", program.get_program().display());
    ExitStatus::from_raw(code << 8)
}

/// Exits as the program did: with its code, or by its signal.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // The launcher's core dump would overwrite the program's.
    let _ = set_dumpable(false);
    // SAFETY: no handler is installed, and the set is initialised.
    unsafe {
        let mut only = *SigSet::empty().as_ref();
        libc::sigaddset(&mut only, number);
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
    }
    ExitCode::from(128 + number as u8)
}
