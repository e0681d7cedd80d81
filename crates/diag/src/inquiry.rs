//! Asking the live NICs of a fabric something, from outside their programs.
//!
//! The caller sends a memfd that holds its inquiry. The NIC's background thread puts the reply
//! in its place, and hangs up.

use crate::Injector;
use bnxt_re_backend::{Identity, OsContext, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::hooks::Hooks;
use bnxt_re_emulator::transport::shm::{Channel, Message};
use bnxt_re_emulator::{Nic, Resources, Snapshot};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Weak;
use std::time::{Duration, Instant};

const MOST_BYTES: u64 = 256 << 20;

/// What can be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inquiry {
    /// Adds the faults that this line describes.
    Inject(String),
    /// Forgets all faults.
    ClearFaults,
    /// Describes its queues.
    Snapshot,
    /// Lists its objects.
    Resources,
}

/// What a NIC says to an inquiry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// It has been done.
    Done,
    /// It could not be, for this reason.
    Failed(String),
    /// Its queues.
    Snapshot(Box<Snapshot>),
    /// Its objects.
    Resources(Resources),
}

/// One NIC's part in an inquiry.
#[derive(Clone, Debug)]
pub struct Reply {
    /// Its id on the fabric.
    pub member: u64,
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

/// Answers the inquiries that come to one NIC.
pub(crate) struct InquiryServer(pub Weak<Nic>);

fn answer(nic: &Nic, inquiry: Inquiry) -> Result<Answer, Box<dyn std::error::Error>> {
    match inquiry {
        Inquiry::Inject(line) => Injector::of(nic)?.inject(&line.parse()?)?,
        Inquiry::ClearFaults => Injector::of(nic)?.clear(),
        Inquiry::Snapshot => return Ok(Answer::Snapshot(Box::new(nic.snapshot()))),
        Inquiry::Resources => return Ok(Answer::Resources(nic.resources()?)),
    }
    Ok(Answer::Done)
}

impl Hooks for InquiryServer {
    fn observes_traffic(&self) -> bool {
        false
    }

    fn on_inquiry(&self, file: &File) {
        let (Some(nic), Some(Letter::Asked(inquiry))) = (self.0.upgrade(), load(file)) else {
            return;
        };
        let answer =
            answer(&nic, inquiry).unwrap_or_else(|error| Answer::Failed(error.to_string()));
        // If this fails, the caller finds no answer.
        let _ = store(file, &Letter::Answered(nic.identity(), answer));
    }
}

/// Asks every NIC that is open on a fabric, and waits up to `patience` for them.
pub fn inquire(fabric: &Fabric, inquiry: &Inquiry, patience: Duration) -> Result<Vec<Reply>> {
    Inquirer::default().ask(fabric, inquiry, patience)
}

/// Asks the NICs of one fabric again and again.
///
/// One that has left a call unanswered gets no other until it takes that one. Calls would fill a
/// stopped process's backlog, and then its peers could not connect.
#[derive(Default)]
pub struct Inquirer {
    unanswered: HashMap<u64, Channel>,
}

fn hangs_up(channel: &Channel, deadline: Instant) -> bool {
    loop {
        let mut hang_up = [PollFd::new(channel.as_fd(), PollFlags::POLLIN)];
        match ppoll(&mut hang_up, Some((deadline - Instant::now()).into()), None) {
            Err(nix::Error::EINTR) => {}
            ready => return ready == Ok(1),
        }
    }
}

impl Inquirer {
    /// As [`inquire`].
    pub fn ask(
        &mut self,
        fabric: &Fabric,
        inquiry: &Inquiry,
        patience: Duration,
    ) -> Result<Vec<Reply>> {
        /// Each takes two descriptors.
        const AT_ONCE: usize = 128;
        self.unanswered.retain(|_, channel| !hangs_up(channel, Instant::now()));
        let ask = |members: &[u64]| self.ask_these(fabric, members, inquiry, patience);
        let replies = fabric.members().and_then(|all| all.chunks(AT_ONCE).map(ask).collect());
        let replies: Vec<_> =
            replies.in_order_to(format_args!("ask {}", fabric.path().display()))?;
        Ok(replies.into_iter().flatten().collect())
    }

    fn ask_these(
        &mut self,
        fabric: &Fabric,
        members: &[u64],
        inquiry: &Inquiry,
        patience: Duration,
    ) -> io::Result<Vec<Reply>> {
        let (mut replies, mut calls) = (Vec::new(), Vec::new());
        for &member in members {
            if let Some(channel) = self.unanswered.get(&member) {
                replies.push(Reply { member, process: channel.process(), said: None });
                continue;
            }
            match fabric.call(member) {
                Ok(channel) => {
                    let file = File::from(memfd_create("bnxt-re-inquiry", MFdFlags::MFD_CLOEXEC)?);
                    store(&file, &Letter::Asked(inquiry.clone()))?;
                    let sent = channel.send(&Message::Inquiry, &[file.as_fd()]);
                    calls.extend(sent.map(|()| (member, channel, file)));
                }
                // Its backlog is full.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    replies.push(Reply { member, process: None, said: None });
                }
                // It has gone.
                Err(_) => {}
            }
        }
        let deadline = Instant::now() + patience;
        for (member, channel, file) in calls {
            let (process, mut said) = (channel.process(), None);
            if !hangs_up(&channel, deadline) {
                self.unanswered.insert(member, channel);
            } else if let Some(Letter::Answered(identity, answer)) = load(&file) {
                said = Some((identity, answer));
            }
            replies.push(Reply { member, process, said });
        }
        Ok(replies)
    }
}
