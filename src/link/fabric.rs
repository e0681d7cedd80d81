//! The directory in which devices find each other.

use crate::control::{Error, OsContext, Result};
use crate::memory::Lineage;
use nix::sys::socket::UnixAddr;
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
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
    /// For a private fabric, the process that removes it.
    remover: Option<Lineage>,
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

    /// This user's fabric of that name, which is made if it is new.
    pub fn named(name: &str) -> Result<Self> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            let reason = format!(
                "{name:?} cannot name a fabric: it must be a file name with no leading dot"
            );
            return Err(Error::Invalid(reason));
        }
        // The place does not depend on the environment, so that all of a user's shells agree.
        let uid = geteuid();
        let runtime = PathBuf::from(format!("/run/user/{uid}"));
        let home = match runtime.is_dir() {
            true => runtime.join("bnxt-re"),
            false => PathBuf::from(format!("/tmp/bnxt-re-{uid}")),
        };
        claim(&home)?;
        Self::at(home.join(name))
    }

    /// The fabric in this directory, which is made if it is new.
    pub fn at(path: impl AsRef<Path>) -> Result<Self> {
        let path = std::path::absolute(path).in_order_to("find the fabric's directory")?;
        claim(&path)?;
        Ok(Self(Arc::new(Directory { path, remover: None })))
    }

    /// A new fabric that nothing else is on. It is removed with its last handle and device.
    ///
    /// Another process joins it with [`Self::at`] or [`Self::VARIABLE`] and its [`Self::path`].
    pub fn private() -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("bnxt-re-private-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .in_order_to("make a private fabric")?;
        Ok(Self(Arc::new(Directory { path: directory.keep(), remover: Some(Lineage::current()) })))
    }

    /// The fabric's directory.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Runs `act` on the address of a socket here, whose path may be too long to give in full.
    pub(super) fn with_socket<R>(
        &self,
        name: &str,
        act: impl FnOnce(&UnixAddr) -> io::Result<R>,
    ) -> io::Result<R> {
        if let Ok(address) = UnixAddr::new(&self.path().join(name)) {
            return act(&address);
        }
        let directory = File::open(self.path())?;
        act(&UnixAddr::new(&*format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()))?)
    }
}

/// Makes a directory, or checks that the one which is there is this user's alone.
fn claim(path: &Path) -> Result<()> {
    let shown = path.display();
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => made.in_order_to(format_args!("make the fabric directory {shown}"))?,
    }
    let found = fs::symlink_metadata(path).in_order_to(format_args!("inspect {shown}"))?;
    let problem = if !found.is_dir() {
        "it is a file or a link".to_owned()
    } else if found.uid() != geteuid().as_raw() {
        format!("it belongs to user {}", found.uid())
    } else if found.mode() & 0o077 != 0 {
        format!("its mode is {:o}, and must be 700", found.mode() & 0o777)
    } else {
        return Ok(());
    };
    let advice = format!("fix it, or set {} to another directory", Fabric::VARIABLE);
    Err(Error::Invalid(format!("{shown} cannot hold a fabric: {problem}; {advice}")))
}

impl Drop for Directory {
    fn drop(&mut self) {
        if self.remover.is_some_and(|lineage| !lineage.is_inherited()) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}
