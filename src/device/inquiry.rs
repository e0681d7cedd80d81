//! Asking the live NICs of a fabric something, from outside their programs.
//!
//! The caller sends a memfd that holds its inquiry. The NIC's background thread puts the reply
//! in its place, and hangs up.

use super::{Faults, Nic};
use crate::control::{Identity, OsContext, Result};
use crate::link::{Fabric, Message};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const MOST_BYTES: u64 = 256 << 20;

/// What can be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inquiry {
    /// Adds the faults that this line describes.
    Inject(String),
    /// Forgets all faults.
    ClearFaults,
}

/// What a NIC says to an inquiry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// It has been done.
    Done,
    /// It could not be, for this reason.
    Failed(String),
}

/// One NIC's part in an inquiry.
#[derive(Clone, Debug)]
pub struct Reply {
    /// Its process, as this one's PID namespace numbers it.
    pub process: Option<u32>,
    /// Who it is and what it said, if it did in time. One that is stopped acts when it goes on.
    pub said: Option<(Identity, Answer)>,
}

fn store(file: &File, value: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_extend(value, Vec::new()).map_err(io::Error::other)?;
    file.write_all_at(&bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

fn load<T: DeserializeOwned>(file: &File) -> Option<T> {
    let mut bytes = vec![0; file.metadata().ok()?.len().min(MOST_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;
    postcard::from_bytes(&bytes).ok()
}

/// What the memfd holds.
#[derive(Serialize, Deserialize)]
enum Letter {
    Asked(Inquiry),
    Answered(Identity, Answer),
}

impl Nic {
    pub(super) fn answer(&self, file: &File) {
        let Some(Letter::Asked(inquiry)) = load(file) else { return };
        let done =
            |outcome: Result<(), String>| outcome.map_or_else(Answer::Failed, |()| Answer::Done);
        let answer = match inquiry {
            Inquiry::Inject(line) => done(match line.parse::<Faults>() {
                Ok(faults) => self.inject(&faults).map_err(|error| error.to_string()),
                Err(error) => Err(error.to_string()),
            }),
            Inquiry::ClearFaults => done(self.clear_faults().map_err(|error| error.to_string())),
        };
        // The caller then finds no answer.
        let _ = store(file, &Letter::Answered(self.common.identity, answer));
    }
}

/// Asks every NIC that is open on a fabric, and waits up to `patience` for them.
pub fn inquire(fabric: &Fabric, inquiry: &Inquiry, patience: Duration) -> Result<Vec<Reply>> {
    /// Each takes two descriptors.
    const AT_ONCE: usize = 128;
    let ask = |members: &[u64]| -> io::Result<Vec<Reply>> {
        let mut calls = Vec::new();
        // One that cannot be called has gone.
        for channel in members.iter().filter_map(|&member| fabric.call(member).ok()) {
            let file = File::from(memfd_create("bnxt-re-inquiry", MFdFlags::MFD_CLOEXEC)?);
            store(&file, &Letter::Asked(inquiry.clone()))?;
            calls
                .extend(channel.send(&Message::Inquiry, &[file.as_fd()]).map(|()| (channel, file)));
        }
        let deadline = Instant::now() + patience;
        let replies = calls.iter().map(|(channel, file)| {
            let mut hang_up = [PollFd::new(channel.as_fd(), PollFlags::POLLIN)];
            let ready = ppoll(&mut hang_up, Some((deadline - Instant::now()).into()), None);
            let said = match (ready == Ok(1)).then(|| load(file)) {
                Some(Some(Letter::Answered(identity, answer))) => Some((identity, answer)),
                _ => None,
            };
            Reply { process: channel.process(), said }
        });
        Ok(replies.collect())
    };
    let replies = fabric.members().and_then(|all| all.chunks(AT_ONCE).map(ask).collect());
    let replies: Vec<_> = replies.in_order_to(format_args!("ask {}", fabric.path().display()))?;
    Ok(replies.concat())
}
