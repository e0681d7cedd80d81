//! Keeps a process on its fabric when it drops root or enters a `chroot`.
//!
//! A card's device files are open to everyone, but a fabric is closed to all but its user. So just
//! before the change we start a *broker*: a process that stays that user, and reaches the fabric
//! and the run's files for whoever holds its socket. No file changes its mode or its owner.

#![allow(unsafe_code)]

mod message;
mod server;

pub use message::Operation;

use bnxt_re::Fabric;
use bnxt_re_emulator::Diagnostics;
use bnxt_re_emulator::transport::roce::Interface;
use message::Request;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::stat::Mode;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use zerocopy::IntoBytes;

pub struct Broker {
    socket: OwnedFd,
    fabric: Fabric,
    /// The files and folders that it serves. The first is the fabric's.
    roots: Vec<PathBuf>,
    /// Whether the devices had an address before the change. If not, it makes no UDP sockets.
    pub has_address: bool,
}

/// A file that the broker serves: which of its roots, and the path from there.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    root: usize,
    path: &'a [u8],
}

impl<'a> Place<'a> {
    pub fn in_fabric(name: &'a [u8]) -> Self {
        Self { root: 0, path: name }
    }
}

static BROKER: OnceLock<Broker> = OnceLock::new();

/// This process's broker, which its `fork` children share.
#[inline]
pub fn broker() -> Option<&'static Broker> {
    BROKER.get()
}

/// Starts the broker, if this process is root and has none.
pub fn prepare() {
    if broker().is_some() || !nix::unistd::geteuid().is_root() || !crate::private::is_owner() {
        return;
    }
    match Broker::start() {
        // If another thread has been quicker, this one ends with its socket.
        Ok(started) => _ = BROKER.set(started),
        Err(error) => eprintln!("bnxt-re: this process is about to lose its fabric: {error}"),
    }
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
        let folders = [Some(fabric.path().into()), diagnostics.counters, diagnostics.reports];
        // The first NIC would have made them.
        folders.iter().flatten().for_each(|folder: &PathBuf| _ = std::fs::create_dir_all(folder));
        let (mut roots, mut handles) = (Vec::new(), Vec::new());
        for root in folders.into_iter().chain([diagnostics.trace, diagnostics.pcap]).flatten() {
            match open(&root, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
                // A daemon's launcher has gone, and its recording too.
                Err(Errno::ENOENT) if !roots.is_empty() => continue,
                handle => handles.push(handle?),
            }
            roots.push(root);
        }
        let (socket, theirs) = socket_pair()?;
        let has_address = matches!(Interface::address_from_env(), Ok(Some(_)));
        server::spawn(theirs.as_fd(), &handles, has_address)?;
        Ok(Self { socket, fabric, roots, has_address })
    }

    /// The fabric as it was found before the change.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Where a path leads, if the broker serves it.
    pub fn find<'a>(&self, path: &'a [u8]) -> Option<Place<'a>> {
        let path = Path::new(OsStr::from_bytes(path));
        self.roots.iter().enumerate().find_map(|(root, prefix)| {
            Some(Place { root, path: path.strip_prefix(prefix).ok()?.as_os_str().as_bytes() })
        })
    }

    /// Has the broker do something at `places`, to `socket` if there is one. It gives a descriptor
    /// if the operation makes one. EPIPE means that the broker has been killed.
    pub fn ask(
        &self,
        operation: Operation,
        places: &[Place<'_>],
        socket: Option<BorrowedFd<'_>>,
    ) -> nix::Result<Option<OwnedFd>> {
        let request = Request::new(operation, places)?;
        // Any number of threads and processes may be asking, so each reply has its own socket.
        let (ours, theirs) = socket_pair()?;
        message::send(self.socket.as_fd(), request.as_bytes(), [Some(theirs.as_fd()), socket])?;
        drop(theirs);
        match message::receive::<i32>(ours.as_fd())? {
            (0, [made, _]) => Ok(made),
            (errno, _) => Err(Errno::from_raw(errno)),
        }
    }
}
