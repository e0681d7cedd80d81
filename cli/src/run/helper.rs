//! Helper processes, which clear up after their owner even if it is killed with SIGKILL.
//!
//! A helper has another name, session and parent than its owner, so that it survives a signal to
//! every `bnxt-re`, to the owner's process group, or to the owner's descendants, as CTest sends.

use super::supervise::fork_off;
use crate::text::warning;
use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, setsid};
use std::ffi::CStr;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The owner's last byte, which asks the helper to end, and the helper's, once it has done its work.
const END: u8 = 0xff;
/// How long a helper may take to end, before it is killed.
const END_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a helper may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// The owner's hold on a helper. Dropping it ends the helper, and warns if that had died.
pub struct Helper {
    name: &'static CStr,
    id: Pid,
    /// It hangs up when the helper exits.
    socket: UnixStream,
    /// Whether the owner has adopted it, as init or a subreaper does.
    is_child: bool,
    has_ended: bool,
}

impl Helper {
    /// Runs `work` in a new process, in which every signal stays blocked. Of the descriptors that
    /// this process has opened, `work` may use only the socket that it is given.
    pub fn start(name: &'static CStr, work: impl FnOnce(&UnixStream)) -> Result<Self> {
        let (mut socket, owner) = UnixStream::pair()?;
        let live = || {
            _ = setsid();
            _ = nix::sys::prctl::set_name(name);
            _ = (&owner).write_all(&getpid().as_raw().to_ne_bytes());
            work(&owner);
            _ = (&owner).write_all(&[END]);
        };
        let parent = fork_off(owner.as_fd(), || _ = fork_off(owner.as_fd(), live))?;
        drop(owner);
        waitpid(parent, None)?;
        await_answer(&socket)?;
        let mut id = [0; _];
        socket.read_exact(&mut id).context("cannot fork")?;
        let id = Pid::from_raw(i32::from_ne_bytes(id));
        let is_child = waitpid(id, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
        Ok(Self { name, id, socket, is_child, has_ended: false })
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Asks the helper to end, and waits until it has. Fails if it did not finish its work.
    pub fn end(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        let name = self.name.to_string_lossy();
        let exits_within = |limit| is_ready_within(&self.socket, PollFlags::empty(), limit);
        // The id of a helper that has exited may be another process's by now.
        if !exits_within(Duration::ZERO) {
            _ = (&self.socket).write_all(&[END]);
            _ = kill(self.id, Signal::SIGCONT);
        }
        if !exits_within(END_TIMEOUT) {
            _ = kill(self.id, Signal::SIGKILL);
            bail!("killed {name} (process {}), which did not end in {END_TIMEOUT:?}", self.id);
        }
        if self.is_child {
            _ = waitpid(self.id, None);
        }
        let mut rest = Vec::new();
        _ = (&self.socket).read_to_end(&mut rest);
        ensure!(rest.ends_with(&[END]), "{name} (process {}) died during the run", self.id);
        Ok(())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            warning!("{error}");
        }
    }
}

/// In a helper, waits until its owner ends it or dies. Returns whether the owner has died.
pub fn await_end(mut owner: &UnixStream) -> bool {
    owner.read_exact(&mut [0]).is_err()
}

/// Waits until a socket to a helper can be read.
pub fn await_answer(socket: &UnixStream) -> Result<()> {
    ensure!(
        is_ready_within(socket, PollFlags::POLLIN, ANSWER_TIMEOUT),
        "no answer in {ANSWER_TIMEOUT:?}; the process may have been stopped"
    );
    Ok(())
}

/// Whether a socket has one of these events, or hangs up, in time.
fn is_ready_within(socket: &UnixStream, events: PollFlags, limit: Duration) -> bool {
    let deadline = Instant::now() + limit;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match ppoll(&mut [PollFd::new(socket.as_fd(), events)], Some(left.into()), None) {
            Err(nix::Error::EINTR) => {}
            ready => return ready == Ok(1),
        }
    }
}
