//! Two processes of this program on a private fabric, with a socket between them.

mod cleanup;

use anyhow::{Context, Result, anyhow};
use bnxt_re::{Fabric, QueuePair};
use cleanup::Cleanup;
use nix::sys::{prctl::set_pdeathsig, signal::Signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// What the second process is started for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Role {
    Demo,
    Bench,
}

/// The other process. Dropping this in the first one ends the second, and removes the fabric.
pub struct Partner {
    // Dropped first, so that the child is killed before it can see its socket close.
    cleanup: Cleanup,
    socket: BufReader<UnixStream>,
    pub fabric: Fabric,
    /// Whether this process started the other.
    pub is_first: bool,
}

impl Partner {
    /// Starts the second process.
    pub fn start(role: Role) -> Result<Self> {
        let cleanup = Cleanup::begin()?;
        let fabric = cleanup.own_fabric(|| Ok(Fabric::private()?))?;
        let (socket, theirs) = UnixStream::pair().context("cannot make a socket")?;
        let program = std::env::current_exe().context("cannot find this program's file")?;
        cleanup.spawn(
            Command::new(program).arg("partner").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()),
        )?;
        let mut partner = Self { cleanup, socket: BufReader::new(socket), fabric, is_first: true };
        partner.send(&(role, partner.fabric.path().to_owned()))?;
        Ok(partner)
    }

    /// In the second process, connects to the first.
    pub fn join() -> Result<(Role, Self)> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.peer_addr().context("only `demo` and `bench` start a partner")?;
        let cleanup = Cleanup::begin()?;
        // If the parent is killed with SIGKILL, this process cleans up and exits.
        set_pdeathsig(Signal::SIGTERM)?;
        let mut socket = BufReader::new(socket);
        let (role, path): (Role, PathBuf) = read_line(&mut socket)?;
        let fabric = cleanup.own_fabric(|| Ok(Fabric::at(path)?))?;
        Ok((role, Self { cleanup, socket, fabric, is_first: false }))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.socket.get_mut().write_all(line.as_bytes()).map_err(|_| gone())
    }

    /// Blocks until the other process sends a message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        read_line(&mut self.socket)
    }

    /// Sends a value and receives the other process's. The two take turns, since a value may not
    /// fit in the socket's buffer.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        if self.is_first {
            self.send(ours)?;
            return self.receive();
        }
        let theirs = self.receive()?;
        self.send(ours)?;
        Ok(theirs)
    }

    /// Connects each QP to its counterpart, and waits until the other process has done so too.
    pub fn connect(&mut self, qps: &mut [QueuePair]) -> Result<()> {
        let endpoints: Vec<_> = qps.iter().map(QueuePair::endpoint).collect();
        for (qp, peer) in qps.iter_mut().zip(self.exchange(&endpoints)?) {
            qp.connect(peer)?;
        }
        self.exchange(&())
    }

    /// Waits for the second process to exit, and fails if it did.
    pub fn finish(self) -> Result<()> {
        self.cleanup.wait()
    }
}

fn gone() -> anyhow::Error {
    anyhow!("the other process has gone")
}

fn read_line<T: DeserializeOwned>(socket: &mut impl BufRead) -> Result<T> {
    let line = socket.lines().next().and_then(Result::ok).ok_or_else(gone)?;
    serde_json::from_str(&line).context("cannot understand the other process")
}
