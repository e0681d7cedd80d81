//! Processes: what `/proc` says of one, and signalling this one.

use crate::text::escape_controls;
use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::unistd::{Pid, getpid};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;

const MAX_COMMAND_BYTES: u64 = 1024;

/// A process's command line, safe to print.
#[derive(Clone, Default)]
pub struct Command {
    /// The program, without its folder.
    pub name: String,
    /// The program and its arguments.
    pub line: String,
}

impl Command {
    pub fn of(pid: u32) -> Self {
        let mut bytes = Vec::new();
        // A process that has just gone has no command line.
        let _ = File::open(format!("/proc/{pid}/cmdline"))
            .and_then(|file| file.take(MAX_COMMAND_BYTES).read_to_end(&mut bytes));
        let text = String::from_utf8_lossy(&bytes);
        let mut words = text.trim_end_matches('\0').split('\0');
        let program = words.next().and_then(|path| path.rsplit('/').next());
        let program = program.filter(|name| !name.is_empty()).unwrap_or("?");
        let line: Vec<_> = [program].into_iter().chain(words).map(escape_controls).collect();
        Self {
            name: escape_controls(&program.chars().take(32).collect::<String>()),
            line: line.join(" "),
        }
    }
}

/// A field of `stat`, counted from the first after the program's name, which may hold any byte.
fn stat_field(pid: u32, nth: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(nth).map(String::from)
}

/// Whether the process is stopped, by a signal or a debugger.
pub fn is_stopped(pid: u32) -> bool {
    matches!(stat_field(pid, 0).as_deref(), Some("T" | "t"))
}

fn parent_of(process: Pid) -> Option<Pid> {
    stat_field(process.as_raw() as u32, 1)?.parse().ok().map(Pid::from_raw)
}

/// Every process.
pub fn processes() -> Result<Vec<Pid>> {
    // The ids in another PID namespace's /proc would name other processes here.
    ensure!(
        fs::read_link("/proc/self").is_ok_and(|own| *own == *getpid().to_string()),
        "cannot list processes: /proc is missing, or is that of another PID namespace; mount one \
         for this namespace, as `unshare --mount-proc` does"
    );
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw);
    Ok(fs::read_dir("/proc").context("cannot list processes")?.flatten().filter_map(id).collect())
}

/// The parent of each process.
pub fn parents() -> Result<BTreeMap<Pid, Pid>> {
    Ok(processes()?.into_iter().filter_map(|id| Some((id, parent_of(id)?))).collect())
}

/// The process that holds a `flock` on the file with this inode.
pub fn holder_of(inode: u64) -> Option<u32> {
    let (locks, ending) = (fs::read_to_string("/proc/locks").ok()?, format!(":{inode}"));
    locks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, _, pid, file, ..] if file.ends_with(&ending) => pid.parse().ok(),
        _ => None,
    })
}

/// Raises a signal that this thread has blocked, and lets it have its usual effect.
pub fn raise_blocked(signal: Signal) -> nix::Result<()> {
    raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    SigSet::from(signal).thread_block()
}
