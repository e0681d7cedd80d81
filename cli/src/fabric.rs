//! Where this user's fabrics are, and which one `--fabric` names.

use anyhow::{Result, ensure};
use bnxt_re::Fabric;
use std::path::{Path, PathBuf};

/// The folder that holds the named fabrics. Our own files there start with a dot, as none can.
pub fn home() -> Result<PathBuf> {
    Ok(Fabric::home()?)
}

fn is_path(given: &str) -> bool {
    given.contains('/')
}

/// The fabric of that name or path, or else the environment's. It is made if it is new.
pub fn find(given: Option<&str>) -> Result<Fabric> {
    Ok(match given {
        None => Fabric::from_env()?,
        Some(path) if is_path(path) => Fabric::at(path)?,
        Some(name) => Fabric::named(name)?,
    })
}

/// The same for a command that only looks in, so that a mistyped path makes no folder.
pub fn find_existing(given: Option<&str>) -> Result<Fabric> {
    if let Some(path) = given.filter(|given| is_path(given)) {
        ensure!(Path::new(path).exists(), "there is no fabric at {path}; try `bnxt-re top --list`");
    }
    find(given)
}
