//! The directory in which devices find each other.

use super::home::claim;
use bnxt_re_backend::{Error, OsContext, Result};
use bnxt_re_os::ForkGeneration;
use nix::sys::socket::{UnixAddr, getsockopt, sockopt};
use nix::unistd::{geteuid, mkdtemp};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A network of devices on this host: a directory that only its user can enter.
///
/// Devices on one fabric reach each other, and no others.
#[derive(Clone, Debug)]
pub struct Fabric(Arc<Directory>);

#[derive(Debug)]
struct Directory {
    path: PathBuf,
    user: u32,
    /// For a private fabric, the process that removes the directory.
    remover: Option<ForkGeneration>,
}

impl Fabric {
    /// The environment variable that selects a fabric, by name or by its directory's path.
    pub const VARIABLE: &str = "BNXT_RE_FABRIC";

    /// The fabric that [`Self::VARIABLE`] selects, or else this user's default one.
    pub fn from_env() -> Result<Self> {
        match std::env::var_os(Self::VARIABLE).filter(|value| !value.is_empty()) {
            None => Self::named("default"),
            Some(value) => match value.to_str().filter(|name| !name.contains('/')) {
                Some(name) => Self::named(name),
                None => Self::at(value),
            },
        }
    }

    /// This user's fabric of that name. It is created if it does not exist.
    pub fn named(name: &str) -> Result<Self> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            let reason = format!(
                "{name:?} cannot name a fabric: it must be a file name with no leading dot"
            );
            return Err(Error::Invalid(reason));
        }
        Self::at(Self::home()?.join(name))
    }

    /// The fabric in this directory. It is created if it does not exist.
    pub fn at(path: impl AsRef<Path>) -> Result<Self> {
        let path = std::path::absolute(path).in_order_to("find the fabric's directory")?;
        // Drop a trailing slash, which would make the kernel follow a symbolic link.
        let path: PathBuf = path.components().collect();
        claim(&path)?;
        Ok(Self::new(path, None))
    }

    /// A new fabric with no other users. It is removed when its last handle and device are dropped.
    ///
    /// Another process joins it with [`Self::at`] or [`Self::VARIABLE`] and its [`Self::path`].
    pub fn private() -> Result<Self> {
        let directory = std::path::absolute(std::env::temp_dir().join("bnxt-re-private-XXXXXX"))
            .and_then(|template| Ok(mkdtemp(&template)?))
            .in_order_to("make a private fabric in the temporary folder")?;
        Ok(Self::new(directory, Some(ForkGeneration::current())))
    }

    fn new(path: PathBuf, remover: Option<ForkGeneration>) -> Self {
        Self(Arc::new(Directory { path, user: geteuid().as_raw(), remover }))
    }

    /// The fabric's directory.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Runs `act` on the address of a socket in the fabric. A path that is too long for
    /// `sockaddr_un` is shortened through `/proc`.
    pub(super) fn with_socket<R>(
        &self,
        name: &str,
        act: impl FnOnce(&UnixAddr) -> io::Result<R>,
    ) -> io::Result<R> {
        if let Ok(address) = UnixAddr::new(&self.path().join(name)) {
            return act(&address);
        }
        let directory = File::open(self.path())?;
        // `/proc/self` shows no descriptors once the main thread has ended.
        let shortcut = PathBuf::from(format!("/proc/thread-self/fd/{}", directory.as_raw_fd()));
        if !shortcut.exists() {
            return Err(io::Error::other(
                "the path is too long for a socket, and /proc is not there to shorten it",
            ));
        }
        act(&UnixAddr::new(&shortcut.join(name))?)
    }

    /// Rejects a socket whose peer is another user. The directory's mode is not enough: anyone who
    /// can write to a parent directory could replace the fabric's.
    pub(super) fn check_peer(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.check_user(getsockopt(&socket, sockopt::PeerCredentials)?.uid())
    }

    /// Opens or creates a file in the fabric. Fails if another user owns it.
    pub fn open_file(&self, name: &str) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.custom_flags(nix::libc::O_NOFOLLOW).open(self.path().join(name))?;
        self.check_user(file.metadata()?.uid()).map(|()| file)
    }

    fn check_user(&self, user: u32) -> io::Result<()> {
        if user == self.0.user { Ok(()) } else { Err(nix::Error::EACCES.into()) }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if self.remover.is_some_and(|fork_generation| !fork_generation.is_inherited()) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}
