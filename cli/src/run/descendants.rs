//! The launcher's descendants. They share its process group, so a signal to the group would hit the
//! launcher and its caller too.

use crate::process::{parents, processes};
use anyhow::{Context, Result};
use nix::poll::PollTimeout;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
/// Only the launcher's own children raise SIGCHLD, so other descendants are polled for.
const POLL_INTERVAL_MS: u8 = 20;

pub struct Descendants {
    /// Children of a shell that replaced itself with the launcher.
    inherited: Vec<Pid>,
}

impl Descendants {
    /// From now on, orphans become the launcher's children and so can still be found.
    pub fn watch() -> Result<Self> {
        set_child_subreaper(true).context("cannot adopt the program's children")?;
        Ok(Self { inherited: children(&parents()?, getpid()).collect() })
    }

    pub fn list(&self) -> Result<Vec<Pid>> {
        let all = parents()?;
        let own = children(&all, getpid()).filter(|child| !self.inherited.contains(child));
        let (mut found, mut next): (Vec<_>, _) = (own.collect(), 0);
        while let Some(&process) = found.get(next) {
            found.extend(children(&all, process));
            next += 1;
        }
        Ok(found)
    }

    /// Sends each descendant a signal, or with `None` only probes. Returns whether any was reached.
    fn signal(&self, signal: Option<Signal>) -> Result<bool> {
        Ok(self.list()?.into_iter().filter(|&process| kill(process, signal).is_ok()).count() != 0)
    }

    /// Sends SIGTERM and later SIGKILL, until none is left. `wait` must reap the children.
    pub fn end(&self, mut wait: impl FnMut(PollTimeout) -> Result<()>) -> Result<()> {
        self.signal(Some(Signal::SIGTERM))?;
        self.signal(Some(Signal::SIGCONT))?;
        let start = Instant::now();
        while self.signal((start.elapsed() > GRACE).then_some(Signal::SIGKILL))? {
            wait(POLL_INTERVAL_MS.into())?;
        }
        Ok(())
    }
}

/// The processes that were started with `NAME=value` in their environment, whoever their parent is
/// now.
pub fn started_with(setting: &str) -> Result<Vec<Pid>> {
    let has_it = |id: &Pid| {
        let environment = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == setting.as_bytes())
    };
    Ok(processes()?.into_iter().filter(has_it).collect())
}

fn children(parents: &BTreeMap<Pid, Pid>, of: Pid) -> impl Iterator<Item = Pid> {
    parents.iter().filter(move |(_, parent)| **parent == of).map(|(child, _)| *child)
}
