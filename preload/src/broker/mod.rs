//! Keeps a process on its fabric when it drops root or enters a `chroot`.
//!
//! A real NIC's device files are world-accessible, but a fabric's directory belongs to one user. So
//! just before the change the process starts a *broker*: a helper process that stays root, and
//! opens the fabric's and the run's files for any holder of its socket. No file changes its mode or
//! its owner.

#![allow(unsafe_code)]

mod message;
mod server;

pub use message::{Location, Operation};

use bnxt_re::Fabric;
use bnxt_re_diag::Diagnostics;
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::transport::roce::{Addresses, Interface};
use message::Request;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::stat::Mode;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use zerocopy::IntoBytes;

pub struct Broker {
    socket: OwnedFd,
    /// The fabric, as resolved while the process was still root.
    pub fabric: Fabric,
    /// The files and directories that the broker serves. The first is the fabric's directory.
    roots: Vec<PathBuf>,
    /// The run's IP addresses, as resolved while the process was still root.
    addresses: Vec<IpAddr>,
}

/// The index of the fabric's directory among the broker's roots.
pub const FABRIC: usize = 0;

static BROKER: OnceLock<Broker> = OnceLock::new();

/// This process's broker, which its `fork` children share.
#[inline]
pub fn broker() -> Option<&'static Broker> {
    BROKER.get()
}

/// Starts the broker, if this process is root and has none.
pub fn prepare() {
    if broker().is_some()
        || !nix::unistd::geteuid().is_root()
        || !crate::descriptors::internal::owns_descriptors()
    {
        return;
    }
    match Broker::start() {
        // If another thread won the race, this broker's socket is dropped and the broker exits.
        Ok(started) => {
            let _ = BROKER.set(started);
            Interface::delegate_roce_port(bind_roce_port);
        }
        Err(error) => eprintln!("bnxt-re: this process is about to lose its fabric: {error}"),
    }
}

/// Sends a request to the broker, and returns the descriptor that the broker created, if any.
/// `None` means that there is no broker, or that it has been killed.
pub fn call_broker(
    operation: Operation,
    argument: i32,
    locations: &[Location<'_>],
    socket: Option<BorrowedFd<'_>>,
) -> Option<nix::Result<Option<OwnedFd>>> {
    let broker = broker()?;
    let reply =
        Request::new(operation, argument, locations).and_then(|it| broker.call(&it, socket));
    Some(reply).filter(|it| !matches!(it, Err(Errno::EPIPE)))
}

/// As [`call_broker`], for an operation that creates a descriptor.
pub fn request_descriptor(
    operation: Operation,
    argument: i32,
    at: &[Location<'_>],
) -> Option<nix::Result<OwnedFd>> {
    // The kernel drops a passed descriptor if the receiver is at its `RLIMIT_NOFILE`.
    Some(call_broker(operation, argument, at, None)?.and_then(|made| made.ok_or(Errno::EMFILE)))
}

fn bind_roce_port(interface: &Interface, is_first: bool) -> Option<std::io::Result<OwnedFd>> {
    let index = broker()?.addresses.iter().position(|&address| address == interface.address)?;
    let argument = (index as i32) << 1 | i32::from(is_first);
    Some(request_descriptor(Operation::BindRocePort, argument, &[])?.map_err(Into::into))
}

fn socket_pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
}

impl Broker {
    fn start() -> Result<Self, Box<dyn std::error::Error>> {
        if server::would_be_init() {
            return Err("its next child must be the init of its new PID namespace".into());
        }
        let (fabric, diagnostics) = (Fabric::from_env()?, Diagnostics::from_env()?);
        let outputs = Outputs::from_env();
        let directories = [Some(fabric.path().into()), outputs.counters, outputs.reports];
        // These may not exist until a NIC opens, and the broker needs them now.
        directories.iter().flatten().for_each(|dir: &PathBuf| _ = std::fs::create_dir_all(dir));
        let (mut roots, mut handles) = (Vec::new(), Vec::new());
        for root in directories.into_iter().chain([diagnostics.trace, outputs.pcap]).flatten() {
            match open(&root, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
                // A daemon can outlive its launcher, which removes the trace directory.
                Err(Errno::ENOENT) if !roots.is_empty() => continue,
                handle => handles.push(handle?),
            }
            roots.push(root);
        }
        let (socket, theirs) = socket_pair()?;
        let listed = Addresses::from_env().unwrap_or_default();
        let interfaces: Vec<_> = listed.all().iter().copied().flat_map(Interface::with).collect();
        server::spawn(theirs.as_fd(), &handles, &interfaces)?;
        let addresses = interfaces.iter().map(|interface| interface.address).collect();
        Ok(Self { socket, fabric, roots, addresses })
    }

    /// Splits a path into a root and a relative path, if the broker serves it.
    pub fn find<'a>(&self, path: &'a [u8]) -> Option<Location<'a>> {
        let path = Path::new(OsStr::from_bytes(path));
        self.roots.iter().enumerate().find_map(|(root, prefix)| {
            Some(Location { root, path: path.strip_prefix(prefix).ok()?.as_os_str().as_bytes() })
        })
    }

    fn call(
        &self,
        request: &Request,
        socket: Option<BorrowedFd<'_>>,
    ) -> nix::Result<Option<OwnedFd>> {
        // Many threads and processes share the broker's socket, so each reply has a socket of its
        // own.
        let (ours, theirs) = socket_pair()?;
        message::send(self.socket.as_fd(), request.as_bytes(), [Some(theirs.as_fd()), socket])?;
        drop(theirs);
        match message::receive::<i32>(ours.as_fd())? {
            (0, [made, _]) => Ok(made),
            (errno, _) => Err(Errno::from_raw(errno)),
        }
    }
}
