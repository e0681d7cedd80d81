//! What `/proc` says of a peer's threads.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

/// What a thread is doing.
pub enum ThreadState {
    /// It is on a CPU, waiting for one, or in an uninterruptible sleep.
    Running { user_ticks: u64 },
    /// It is in an interruptible sleep, stopped or dead.
    Resting,
    /// `/proc` could not be read.
    Unknown,
}

impl ThreadState {
    pub fn of(process: u32, thread: u64) -> Self {
        let threads = format!("/proc/{process}/task");
        let status = match fs::read(format!("{threads}/{thread}/stat")) {
            Ok(status) => status,
            Err(error) if error.kind() == ErrorKind::NotFound && Path::new(&threads).exists() => {
                return Self::Resting;
            }
            Err(_) => return Self::Unknown,
        };
        // The fields follow the name, which is in brackets and may hold more of them.
        let status = String::from_utf8_lossy(&status);
        let mut fields = status.rsplit(')').next().unwrap_or_default().split_whitespace();
        match (fields.next(), fields.nth(10).and_then(|ticks| ticks.parse().ok())) {
            (Some("R" | "D"), Some(user_ticks)) => Self::Running { user_ticks },
            (Some(_), Some(_)) => Self::Resting,
            _ => Self::Unknown,
        }
    }
}

/// Whether each thread of a process is seen to be asleep, stopped or dead.
pub fn has_no_runnable_thread(process: u32) -> bool {
    let is_resting = |entry: fs::DirEntry| {
        let thread = entry.file_name().to_str().and_then(|name| name.parse().ok());
        thread.is_some_and(|it| matches!(ThreadState::of(process, it), ThreadState::Resting))
    };
    let threads = fs::read_dir(format!("/proc/{process}/task"));
    threads.is_ok_and(|mut threads| threads.all(|entry| entry.is_ok_and(is_resting)))
}
