//! The preloaded library, which is embedded in this program.
//!
//! The library is unpacked once for each user and build, not for each run: a daemon or a shell set
//! up by `bnxt-re env` starts programs long after the launcher has gone.

use super::scratch::stale_entries;
use anyhow::{Context, Result, bail};
use nix::sys::statvfs::{FsFlags, statvfs};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const PREFIX: &str = ".bnxt-re-preload-";
/// Another build's library is removed when no launcher has used it for this long.
const UNUSED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// The loader splits `LD_PRELOAD` at these, and has no quoting.
fn is_separator(byte: &u8) -> bool {
    b" :".contains(byte)
}

fn can_load_from(folder: &Path) -> bool {
    !folder.as_os_str().as_bytes().iter().any(is_separator)
        && fs::create_dir_all(folder).is_ok()
        && statvfs(folder).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
}

fn write(folder: &Path, path: &Path) -> io::Result<()> {
    stale_entries(folder, PREFIX, UNUSED_FOR)?.for_each(|unused| _ = fs::remove_file(unused));
    let mut draft = tempfile::NamedTempFile::with_prefix_in(PREFIX, folder)?;
    draft.write_all(LIBRARY)?;
    Ok(draft.persist(path).map(drop)?)
}

/// The library's path.
pub fn unpack() -> Result<PathBuf> {
    let home = bnxt_re::Fabric::home()?;
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let cache = cache.filter(|cache| cache.is_absolute()).map(|cache| cache.join("bnxt-re"));
    let Some(folder) = [&home].into_iter().chain(&cache).find(|folder| can_load_from(folder))
    else {
        bail!(
            "no library can be loaded from {}; set XDG_CACHE_HOME to a folder that is not mounted \
             noexec, with no space or colon in its path",
            home.display()
        );
    };
    let path = folder.join(format!("{PREFIX}{}.so", env!("PRELOAD_HASH")));
    match File::open(&path) {
        Ok(file) if file.metadata()?.len() == LIBRARY.len() as u64 => {
            let _ = file.set_modified(SystemTime::now());
        }
        _ => write(folder, &path).with_context(|| format!("cannot write {}", path.display()))?,
    }
    Ok(path)
}

/// The current `LD_PRELOAD`, with `library` in place of any earlier copy of it.
///
/// The library goes last: a sanitizer must be first, and a tracer should see the program's calls.
pub fn preload_list(library: &Path) -> OsString {
    let present = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let is_ours = |entry: &[u8]| entry.windows(PREFIX.len()).any(|part| part == PREFIX.as_bytes());
    let entries = present.as_bytes().split(is_separator);
    let others = entries.filter(|entry| !entry.is_empty() && !is_ours(entry));
    let list: Vec<_> = others.chain([library.as_os_str().as_bytes()]).collect();
    OsString::from_vec(list.join(&b':'))
}
