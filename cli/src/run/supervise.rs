//! Standing between a program and its caller so that neither can tell.
//!
//! The program stays in the launcher's process group, so it has the terminal, and the terminal's
//! signals reach it directly.

#![allow(unsafe_code)]

use anyhow::Result;
use nix::libc;
use nix::sys::prctl::{set_dumpable, set_pdeathsig};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgrp, getpid, getsid, tcgetpgrp};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CALLER_IGNORES_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's runtime, which ignores SIGPIPE and forgets what it found.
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

/// Every signal, held back until there is a program to pass it to.
pub struct Signals {
    pending: SignalFd,
    callers_mask: SigSet,
}

impl Signals {
    pub fn hold() -> Result<Self> {
        let callers_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self {
            pending: SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?,
            callers_mask,
        })
    }

    /// Runs the program, and passes on the signals that were meant for it.
    pub fn supervise(&self, mut program: Command) -> Result<ExitStatus> {
        let mask = self.callers_mask;
        // SAFETY: no handler is installed, and the child makes only system calls.
        unsafe {
            // If the caller ignores SIGCHLD, the kernel would discard the program's status.
            let on_child = signal(Signal::SIGCHLD, SigHandler::SigDfl)?;
            program.pre_exec(move || {
                signal(Signal::SIGCHLD, on_child)?;
                if CALLER_IGNORES_SIGPIPE.load(Relaxed) {
                    signal(Signal::SIGPIPE, SigHandler::SigIgn)?;
                }
                set_pdeathsig(Signal::SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            });
        }
        let mut child = match program.spawn() {
            Ok(child) => child,
            Err(error) => return Ok(failed_to_start(&program, error)),
        };
        // A terminal that hangs up tells the session's leader alone.
        let leads_session = getsid(None) == Ok(getpid());
        loop {
            let info = match self.pending.read_signal() {
                Ok(None) | Err(nix::Error::EINTR) => continue,
                Ok(Some(info)) => info,
                Err(error) => return Err(error.into()),
            };
            let number = info.ssi_signo as i32;
            let from_terminal = info.ssi_code == libc::SI_KERNEL
                && number != libc::SIGALRM
                && !(leads_session && [libc::SIGHUP, libc::SIGCONT].contains(&number));
            if number == libc::SIGCHLD {
                if let Some(status) = child.try_wait()? {
                    return Ok(status);
                }
                stop_with(Pid::from_raw(child.id() as _))?;
            } else if !from_terminal && info.ssi_pid != child.id() {
                // SAFETY: it has not been waited for, so the id is still its own.
                unsafe { libc::kill(child.id() as _, number) };
            }
        }
    }
}

/// Stops if the program has, since a shell takes the terminal back only when the launcher does.
fn stop_with(program: Pid) -> nix::Result<()> {
    let state = waitid(Id::Pid(program), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG);
    let Ok(WaitStatus::Stopped(_, stop)) = state else { return Ok(()) };
    // A script that stops the program by its id would continue the program alone.
    let has_terminal = || File::open("/dev/tty").is_ok_and(|tty| tcgetpgrp(tty) == Ok(getpgrp()));
    if stop == Signal::SIGSTOP && !(getpgrp() == getpid() && has_terminal()) {
        return Ok(());
    }
    let only = SigSet::from(stop);
    raise(stop).and_then(|()| only.thread_unblock()).and_then(|()| only.thread_block())
}

/// Says why, and gives the status that a shell would.
fn failed_to_start(program: &Command, error: io::Error) -> ExitStatus {
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    let action = format!("cannot run {}", program.get_program().display());
    crate::complain(&anyhow::Error::new(error).context(action));
    ExitStatus::from_raw(code << 8)
}

/// Ends as the program did: with its code, or of its signal.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // A core of ours would overwrite the program's.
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
