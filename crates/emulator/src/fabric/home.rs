//! Creates and checks private directories, including the one that holds a user's named fabrics.

use super::Fabric;
use bnxt_re_backend::{Error, OsContext, Result};
use nix::unistd::{AccessFlags, eaccess, geteuid};
use std::fs::{self, DirBuilder, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Creates a directory unless the path exists, and returns the path's `lstat`.
fn create_and_stat(path: &Path) -> io::Result<Metadata> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::symlink_metadata(path),
    }
}

fn is_own_directory(found: &Metadata) -> bool {
    found.is_dir() && found.uid() == geteuid().as_raw()
}

/// Creates a directory, or checks that the existing one is private to this user.
pub fn claim(path: &Path) -> Result<()> {
    let shown = path.display();
    let found =
        create_and_stat(path).in_order_to(format_args!("make the fabric directory {shown}"))?;
    let problem = if !found.is_dir() {
        "it is a file or a link; remove it, or choose another".to_owned()
    } else if !is_own_directory(&found) {
        format!("it belongs to user {}; choose another", found.uid())
    } else if found.mode() & 0o077 != 0 {
        let mode = found.mode() & 0o777;
        format!("its mode is {mode:o}, and must be 700; change that, or choose another")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("{shown} cannot hold a fabric: {problem}")))
}

/// This user's directory `name` in `parent`. If another user has taken that name, the first free
/// one of `name.1`, `name.2` and so on is used.
fn find_in(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let is_own = |path: &PathBuf| fs::symlink_metadata(path).is_ok_and(|it| is_own_directory(&it));
    let place = |number: u64| match number {
        0 => parent.join(name),
        _ => parent.join(format!("{name}.{number}")),
    };
    // Keep using a numbered directory after `name` becomes free, or running programs would be cut
    // off.
    let numbered = || {
        let number = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(name)?.strip_prefix('.')?.parse().ok()
        };
        fs::read_dir(parent).ok()?.flatten().filter_map(number).map(place).filter(is_own).min()
    };
    if let Some(found) = Some(place(0)).filter(is_own).or_else(numbered) {
        return Ok(found);
    }
    let mut number = 0;
    while !is_own_directory(&create_and_stat(&place(number))?) {
        number += 1;
    }
    Ok(place(number))
}

impl Fabric {
    /// The directory that holds this user's named fabrics. It is created if it does not exist.
    ///
    /// `TMPDIR` is used only if `/run/user/UID` and `/tmp` cannot be written, so that all of a
    /// user's shells agree.
    pub fn home() -> Result<PathBuf> {
        use ErrorKind::{NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem};
        let uid = geteuid();
        let name = format!("bnxt-re-{uid}");
        let places = [
            (format!("/run/user/{uid}").into(), "bnxt-re"),
            (PathBuf::from("/tmp"), &name),
            (std::env::temp_dir(), &name),
        ];
        let mut outcome = Ok(PathBuf::new());
        for (parent, name) in places {
            let found = find_in(&parent, name)
                .and_then(|home| Ok(eaccess(&home, AccessFlags::W_OK).map(|()| home)?));
            // Do not fall back on a full disk: later processes would choose a different directory.
            let is_closed = found.as_ref().is_err_and(|error| {
                [NotFound, NotADirectory, PermissionDenied, ReadOnlyFilesystem]
                    .contains(&error.kind())
            });
            let advice =
                if is_closed { " (set TMPDIR to a folder that can be written)" } else { "" };
            outcome = found.in_order_to(format_args!(
                "make a folder for fabrics in {}{advice}",
                parent.display()
            ));
            if !is_closed {
                break;
            }
        }
        outcome.and_then(|home| claim(&home).map(|()| home))
    }
}
