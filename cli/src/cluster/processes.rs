//! Killing the processes of a host or of a cluster, whoever their parents are.

use super::namespaces::{Namespace, Namespaces};
use crate::process::processes;
use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A process that is stuck in the kernel does not die.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The folder of a thread that has not exited. The main thread may have, while others run.
fn live_thread(process: Pid) -> Option<PathBuf> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?.flatten();
    threads.map(|thread| thread.path()).find(|thread| thread.join("ns/net").read_link().is_ok())
}

/// Kills the processes that `is_member` picks, until none is left.
fn kill_all(is_member: impl Fn(&Path) -> bool) -> Result<()> {
    let start = Instant::now();
    loop {
        let others = processes()?.into_iter().filter(|&process| process != getpid());
        let members = others.filter(|&it| live_thread(it).is_some_and(|it| is_member(&it)));
        let members: Vec<_> = members.collect();
        if members.is_empty() {
            return Ok(());
        }
        ensure!(start.elapsed() < TIMEOUT, "process {} outlives SIGKILL", members[0]);
        members.iter().for_each(|&process| _ = kill(process, Signal::SIGKILL));
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn kill_host(namespaces: &Namespaces) -> Result<()> {
    kill_all(|thread| namespaces.contain(thread))
}

pub fn kill_cluster(user: &Namespace) -> Result<()> {
    kill_all(|thread| Namespace::of(thread, "user").is_ok_and(|own| own.is_within(user)))
}
