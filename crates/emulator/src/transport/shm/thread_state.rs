//! The scheduling state of a peer's threads, from `/proc`.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

/// A thread's scheduling state.
pub enum ThreadState {
    /// On a CPU, waiting for one, or in an uninterruptible sleep.
    Running { user_ticks: u64 },
    /// In an interruptible sleep, stopped or dead.
    NotRunnable,
    /// `/proc` could not be read.
    Unknown,
}

impl ThreadState {
    pub fn of(process: u32, thread: u64) -> Self {
        let threads = format!("/proc/{process}/task");
        let status = match fs::read(format!("{threads}/{thread}/stat")) {
            Ok(status) => status,
            Err(error) if error.kind() == ErrorKind::NotFound && Path::new(&threads).exists() => {
                return Self::NotRunnable;
            }
            Err(_) => return Self::Unknown,
        };
        // The fields follow the thread's name, which is in parentheses and may contain more of
        // them.
        let status = String::from_utf8_lossy(&status);
        let mut fields = status.rsplit(')').next().unwrap_or_default().split_whitespace();
        match (fields.next(), fields.nth(10).and_then(|ticks| ticks.parse().ok())) {
            (Some("R" | "D"), Some(user_ticks)) => Self::Running { user_ticks },
            (Some(_), Some(_)) => Self::NotRunnable,
            _ => Self::Unknown,
        }
    }
}

/// Whether every thread of a process is known to be asleep, stopped or dead.
pub fn has_no_runnable_thread(process: u32) -> bool {
    let is_not_runnable = |entry: fs::DirEntry| {
        let thread = entry.file_name().to_str().and_then(|name| name.parse().ok());
        thread.is_some_and(|it| matches!(ThreadState::of(process, it), ThreadState::NotRunnable))
    };
    let threads = fs::read_dir(format!("/proc/{process}/task"));
    threads.is_ok_and(|mut threads| threads.all(|entry| entry.is_ok_and(is_not_runnable)))
}
