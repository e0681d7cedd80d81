//! The launcher's descendants. They share its process group, so a signal to the group would hit the
//! launcher and its caller too.

use crate::process::parent_of;
use anyhow::{Context, Result, ensure};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use std::collections::BTreeMap;
use std::fs;

pub struct Descendants {
    /// Children of a shell that replaced itself with the launcher.
    inherited: Vec<Pid>,
}

impl Descendants {
    /// From now on, orphans become the launcher's children and so can still be found.
    pub fn watch() -> Result<Self> {
        set_child_subreaper(true).context("cannot adopt the ranks' children")?;
        Ok(Self { inherited: children(&processes()?, getpid()).collect() })
    }

    /// Sends each descendant a signal, or with `None` only probes. Returns whether any was reached.
    pub fn signal(&self, signal: Option<Signal>) -> Result<bool> {
        let all = processes()?;
        let mut found: Vec<_> = children(&all, getpid()).collect();
        found.retain(|child| !self.inherited.contains(child));
        let mut reached = false;
        while let Some(process) = found.pop() {
            reached |= kill(process, signal).is_ok();
            found.extend(children(&all, process));
        }
        Ok(reached)
    }
}

/// The processes that were started with `NAME=value` in their environment, whoever their parent is
/// now.
pub fn started_with(setting: &str) -> Result<Vec<Pid>> {
    let has_it = |id: &Pid| {
        let environment = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == setting.as_bytes())
    };
    Ok(processes()?.into_keys().filter(has_it).collect())
}

fn children(parents: &BTreeMap<Pid, Pid>, of: Pid) -> impl Iterator<Item = Pid> {
    parents.iter().filter(move |(_, parent)| **parent == of).map(|(child, _)| *child)
}

/// The parent of each process.
fn processes() -> Result<BTreeMap<Pid, Pid>> {
    // The ids in another PID namespace's /proc would name other processes here.
    ensure!(
        fs::read_link("/proc/self").is_ok_and(|own| *own == *getpid().to_string()),
        "cannot list processes: /proc is missing, or is that of another PID namespace; mount one \
         for this namespace, as `unshare --mount-proc` does"
    );
    let read = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let [id, parent] = [id, parent_of(id)?].map(|id| Pid::from_raw(id as i32));
        Some((id, parent))
    };
    Ok(fs::read_dir("/proc").context("cannot list processes")?.flatten().filter_map(read).collect())
}
