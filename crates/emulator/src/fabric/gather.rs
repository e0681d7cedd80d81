//! An all-gather over the fabric: each rank of a job publishes a value, and gets every rank's.
//!
//! Rank 0 listens on a socket named after the job. No value is stored in a file, so a killed job
//! leaves at most a dead socket, which refuses connections.

use super::Fabric;
use bnxt_re_backend::{Error, OsContext, Result, within};
use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const MAX_VALUE_BYTES: usize = 1 << 16;
const MAX_JOB_NAME: usize = 64;
/// The longest sleep between checks of the fabric's directory.
const RECHECK_MS: u8 = 50;
/// How long a connected rank may take to send or receive its message.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Offer {
    rank: usize,
    size: usize,
    value: Vec<u8>,
}

/// Every rank's value, or the reason why the gather failed.
type Outcome = Result<Vec<Vec<u8>>, String>;

/// While this lives, a gather that waits for its rank fails at once. See [`Fabric::report_exit`].
#[derive(Debug)]
pub struct ExitNotice {
    path: PathBuf,
    _lock: File,
}

impl Drop for ExitNotice {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Fabric {
    /// The most ranks that one job on a fabric can have.
    pub const MAX_RANKS: usize = 256;

    /// Publishes `value` under the key of `job` and `rank`, waits until all `size` ranks have
    /// published, and returns their values by rank. The ranks may then gather again.
    ///
    /// A job's name has 1 to 64 letters, digits, `-` and `_`, and a value at most 64 KiB. If some
    /// ranks have not come after `timeout`, the error names them.
    pub fn gather(
        &self,
        job: &str,
        rank: usize,
        size: usize,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        let job = Job::new(self, job)?;
        within("the number of ranks", size as u64, Self::MAX_RANKS as u64)?;
        within("the size of a published value", value.len() as u64, MAX_VALUE_BYTES as u64)?;
        if rank >= size {
            return Err(Error::Invalid(format!("a job of {size} has no rank {rank}")));
        }
        let offer = Offer { rank, size, value: value.to_vec() };
        let outcome = match (rank, size) {
            (0, 1) => Ok(Ok(vec![offer.value])),
            (0, _) => job.lead(offer, timeout),
            _ => job.follow(&offer, timeout),
        };
        let name = job.name;
        outcome
            .in_order_to(format_args!("gather the ranks of job {name}"))?
            .map_err(|why| Error::Invalid(format!("in job {name}, {why}")))
    }

    /// For a launcher: tells the other ranks that this one has exited, so that they do not wait.
    pub fn report_exit(&self, job: &str, rank: usize) -> Result<ExitNotice> {
        let path = Job::new(self, job)?.notice(rank);
        // The lock distinguishes this file from a stale one that a killed launcher left.
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        Ok(ExitNotice { path, _lock: lock.in_order_to("report a rank's exit")? })
    }

    /// For a launcher that has ended a job: removes the socket that a killed rank 0 leaves.
    pub fn forget_job(&self, job: &str) -> Result<()> {
        Job::new(self, job).map(|job| job.remove_socket())
    }
}

struct Job<'a> {
    fabric: &'a Fabric,
    name: &'a str,
}

impl<'a> Job<'a> {
    fn new(fabric: &'a Fabric, name: &'a str) -> Result<Self> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !plain || !(1..=MAX_JOB_NAME).contains(&name.len()) {
            return Err(Error::Invalid(format!(
                "{name:?} cannot name a job: it must be 1 to {MAX_JOB_NAME} letters, digits, - and _"
            )));
        }
        Ok(Self { fabric, name })
    }

    fn socket(&self) -> String {
        format!("job-{}", self.name)
    }

    fn remove_socket(&self) {
        let _ = fs::remove_file(self.fabric.path().join(self.socket()));
    }

    fn at_socket<R>(&self, act: impl FnOnce(&Path) -> io::Result<R>) -> io::Result<R> {
        self.fabric.with_socket(&self.socket(), |address| act(address.path().expect("it has one")))
    }

    fn notice(&self, rank: usize) -> PathBuf {
        self.fabric.path().join(format!("{}.{rank}.exited", self.socket()))
    }

    /// The reason to stop waiting for the `missing` ranks, if there is one.
    fn give_up(&self, missing: &[usize], since: Instant, timeout: Duration) -> Option<String> {
        let has_exited = |&&rank: &&usize| {
            File::open(self.notice(rank)).is_ok_and(|notice| notice.try_lock_shared().is_err())
        };
        if let Some(rank) = missing.iter().find(has_exited) {
            return Some(format!("rank {rank} exited without joining"));
        }
        (since.elapsed() >= timeout).then(|| {
            let ranks: Vec<_> = missing.iter().map(usize::to_string).collect();
            let plural = if ranks.len() > 1 { "s" } else { "" };
            format!("rank{plural} {} did not join in {timeout:?}", ranks.join(", "))
        })
    }

    /// Connects to rank 0, if it is listening.
    fn connect(&self) -> io::Result<Option<UnixStream>> {
        let absent = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
        match self.at_socket(|path| UnixStream::connect(path)) {
            Err(error) if absent.contains(&error.kind()) => Ok(None),
            Err(error) => Err(error),
            Ok(leader) => self.fabric.check_peer(leader.as_fd()).map(|()| Some(leader)),
        }
    }

    fn follow(&self, offer: &Offer, timeout: Duration) -> io::Result<Outcome> {
        let (start, mut pause) = (Instant::now(), Duration::from_micros(200));
        let leader = loop {
            if let Some(leader) = self.connect()? {
                break leader;
            }
            if let Some(why) = self.give_up(&[0], start, timeout) {
                return Ok(Err(why));
            }
            std::thread::sleep(pause);
            pause = Duration::from_millis(RECHECK_MS.into()).min(pause * 2);
        };
        // Only rank 0 knows which ranks are missing, so let its timeout expire first.
        let limit = timeout.saturating_add(REPLY_TIMEOUT);
        let outcome = send(&leader, offer).and_then(|()| receive(&leader, limit));
        Ok(outcome.unwrap_or_else(|error| match error.kind() {
            ErrorKind::WouldBlock => Err(format!("rank 0 did not answer in {limit:?}")),
            _ => Err("rank 0 left before all ranks had joined".into()),
        }))
    }

    fn lead(&self, own: Offer, timeout: Duration) -> io::Result<Outcome> {
        if self.connect()?.is_some() {
            return Ok(Err("rank 0 joined twice".into()));
        }
        self.remove_socket();
        let listener = self.at_socket(|path| UnixListener::bind(path))?;
        let mut followers = Vec::new();
        let outcome = self.collect(&listener, own, timeout, &mut followers);
        // Remove the socket before replying, so that a rank's next gather cannot connect to it.
        self.remove_socket();
        let outcome = outcome?;
        for follower in followers {
            // A rank that has died since is detected later, by the ranks that talk to it.
            let _ = send(&follower, &outcome);
        }
        Ok(outcome)
    }

    fn collect(
        &self,
        listener: &UnixListener,
        own: Offer,
        timeout: Duration,
        followers: &mut Vec<UnixStream>,
    ) -> io::Result<Outcome> {
        let (start, mut values) = (Instant::now(), vec![None; own.size]);
        values[0] = Some(own.value);
        loop {
            let missing: Vec<_> = (0..own.size).filter(|&rank| values[rank].is_none()).collect();
            if missing.is_empty() {
                return Ok(Ok(values.into_iter().flatten().collect()));
            }
            match poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], RECHECK_MS) {
                Ok(0) | Err(nix::Error::EINTR) => match self.give_up(&missing, start, timeout) {
                    Some(why) => return Ok(Err(why)),
                    None => continue,
                },
                ready => ready?,
            };
            let (follower, _) = listener.accept()?;
            if self.fabric.check_peer(follower.as_fd()).is_err() {
                continue;
            }
            // A rank that disconnects in the middle of its message has published nothing.
            let Ok(Offer { rank, size, value }) = receive(&follower, REPLY_TIMEOUT) else {
                continue;
            };
            followers.push(follower);
            if size != own.size {
                let size_here = own.size;
                return Ok(Err(format!("rank {rank} counts {size} ranks, and rank 0 {size_here}")));
            }
            if !missing.contains(&rank) {
                return Ok(Err(format!("rank {rank} joined twice")));
            }
            values[rank] = Some(value);
        }
    }
}

/// Each direction of a stream carries one message.
fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
    stream.write_all(&postcard::to_extend(message, Vec::new()).expect("a Vec takes it all"))?;
    stream.shutdown(Shutdown::Write)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream, limit: Duration) -> io::Result<T> {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(limit))?;
    stream.take(2 * (Fabric::MAX_RANKS * MAX_VALUE_BYTES) as u64).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(|_| ErrorKind::InvalidData.into())
}
