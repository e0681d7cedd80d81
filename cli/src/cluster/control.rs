//! Requests to the controller, through a Unix socket in the cluster's folder.
//!
//! A request is a line of JSON. The reply is one byte, with any descriptors, and then a line of JSON.

use super::namespaces::{self, Namespace, Namespaces};
use crate::run::helper::await_answer;
use anyhow::{Context, Error, Result, anyhow};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;

pub const SOCKET: &str = "controller";
const MAX_LINE_BYTES: u64 = 4 << 20;
/// The user namespace, and a host's four.
const MAX_DESCRIPTORS: usize = 5;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Asks for a host's [`Settings`] and namespaces.
    Enter(String),
    /// Fault rules, in the one-line syntax.
    Inject(String),
    Clear,
}

/// The environment of a host's programs.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    /// What the launcher sets on every host.
    pub shared: Vec<(OsString, OsString)>,
    /// What differs between hosts.
    pub own: Vec<(OsString, OsString)>,
}

impl Settings {
    pub fn apply(&self, program: &mut Command) {
        program.envs(self.shared.iter().chain(&self.own).cloned());
    }
}

/// The socket's path, which goes through `/proc` since the folder's may be too long for an address.
fn at_socket<T>(folder: &Path, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    act(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
}

pub fn listen(folder: &Path) -> io::Result<UnixListener> {
    at_socket(folder, UnixListener::bind)
}

pub fn connect(folder: &Path) -> io::Result<UnixStream> {
    at_socket(folder, UnixStream::connect)
}

fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

pub fn read_line<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub fn reply<T: Serialize>(
    stream: &UnixStream,
    outcome: Result<T>,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(descriptors));
    sendmsg(stream, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?;
    write_line(stream, &outcome.map_err(|error| format!("{error:#}")))
}

pub fn receive_reply<T: DeserializeOwned>(stream: &UnixStream) -> Result<(T, Vec<OwnedFd>)> {
    await_answer(stream).context("cannot reach the cluster's controller, rdma-cluster")?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let outcome =
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)
            .ok()
            .and_then(|_| read_line::<Result<T, String>>(stream).ok())
            .context("the cluster has ended")?;
    let descriptors = match rights.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    Ok((outcome.map_err(Error::msg)?, descriptors))
}

fn send(folder: &Path, request: &Request) -> Result<UnixStream> {
    let sent = connect(folder).and_then(|stream| write_line(&stream, request).map(|()| stream));
    sent.with_context(|| format!("cannot reach the cluster in {}", folder.display()))
}

pub fn ask(folder: &Path, request: &Request) -> Result<()> {
    receive_reply(&send(folder, request)?).map(|((), _)| ())
}

/// The way into a host. Drop it promptly: the controller waits for that, so that a host cannot lose
/// power between its reply and the process's arrival.
pub struct Entry {
    settings: Settings,
    user: Namespace,
    host: Namespaces,
    _connection: UnixStream,
}

pub fn ask_for_entry(folder: &Path, host: &str) -> Result<Entry> {
    let connection = send(folder, &Request::Enter(host.into()))?;
    let (settings, descriptors) = receive_reply(&connection)?;
    let descriptors = <[OwnedFd; MAX_DESCRIPTORS]>::try_from(descriptors)
        .map_err(|_| anyhow!("cannot receive the namespaces of {host}: too many open files"))?;
    let [user, host @ ..] = descriptors.map(|descriptor| Namespace(descriptor.into()));
    Ok(Entry { settings, user, host: Namespaces(host), _connection: connection })
}

impl Entry {
    /// Makes `program` start on the host, as a child of this process.
    pub fn apply(self, program: &mut Command) {
        self.settings.apply(program);
        namespaces::before_exec(program, move || self.join());
    }

    /// Moves this process to the host, and gives `program` the settings. A process that is already in
    /// the cluster keeps those that it has changed.
    pub fn move_here(mut self, program: &mut Command) -> io::Result<()> {
        if Namespace::of("/proc/self", "user")?.is(&self.user) {
            self.settings.shared.retain(|(name, _)| std::env::var_os(name).is_none());
        }
        self.settings.apply(program);
        self.join()
    }

    fn join(&self) -> io::Result<()> {
        namespaces::enter(&self.user, &self.host)
    }
}
