//! The tree: the emulated part of `/sys` and `/dev`, in memory and as ordinary files.

use super::live::DynamicFile;
use super::names;
use crate::kernel::device_file::DeviceFile;
use bnxt_re::Fabric;
use bnxt_re_backend::CLUSTER_VARIABLE;
use bnxt_re_emulator::outputs::env_path;
use nix::unistd::{AccessFlags, Uid, eaccess, geteuid};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

/// What is at a path.
#[derive(Hash)]
pub enum Content {
    Directory,
    Fixed(Vec<u8>),
    /// A symlink to this absolute path.
    Link(PathBuf),
    /// An empty file, which the hooks show as a character device.
    Device(DeviceFile),
    /// A file of this device's port, whose text is computed when it is opened.
    Dynamic(usize, DynamicFile),
    /// A file about a GID of this device's address. While the interface lacks the address, it has
    /// the text of an empty slot, or else is unreadable.
    OfAddress {
        device: usize,
        text: String,
        empty: Option<String>,
    },
    /// A file that opens, but whose reads fail with EINVAL, as an empty GID slot's attributes do.
    Unreadable,
}

#[derive(Default)]
pub struct Tree {
    /// By their absolute paths, as a program sees them.
    contents: BTreeMap<PathBuf, Content>,
    /// Where the files are, and the user who can read them.
    root: OnceLock<(Uid, PathBuf)>,
}

pub const DEVICES: &str = "/dev/infiniband";
/// The mode of [`DEVICES`]. Few directories have this mode, so it is a cheap first test.
pub const DEVICES_MODE: u32 = 0o1755;

/// The relative target of a symlink in `dir`. As in sysfs, it climbs only to the nearest common
/// ancestor.
fn relative(dir: &Path, to: &Path) -> PathBuf {
    let (up, rest) = (dir.ancestors().enumerate())
        .find_map(|(up, common)| Some((up, to.strip_prefix(common).ok().filter(|_| common != to)?)))
        .unwrap_or((0, to));
    Path::new(&"../".repeat(up)).join(rest)
}

impl Tree {
    pub fn add(&mut self, path: impl AsRef<Path>, content: Content) {
        for dir in path.as_ref().ancestors().skip(1) {
            if self.contents.insert(dir.into(), Content::Directory).is_some() {
                break;
            }
        }
        self.contents.insert(path.as_ref().into(), content);
    }

    /// Adds files that each hold a line.
    pub fn files(&mut self, dir: &str, files: &[(&str, &dyn Display)]) {
        for (name, line) in files {
            self.add(format!("{dir}/{name}"), Content::Fixed(format!("{line}\n").into()));
        }
    }

    pub fn link(&mut self, from: String, to: &str) {
        self.add(from, Content::Link(to.into()));
    }

    pub fn at(&self, path: &Path) -> Option<&Content> {
        self.contents.get(path)
    }

    pub fn children<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = (&'a OsStr, &'a Content)> {
        let children = self.contents.iter().filter(move |(path, _)| path.parent() == Some(dir));
        children.filter_map(|(path, content)| Some((path.file_name()?, content)))
    }

    /// Whether the tree hides the host's file at this path, which must contain no symlink.
    pub fn hides(&self, path: &Path) -> bool {
        let outermost = path.ancestors().take_while(|it| !names::is_merged(it)).last();
        outermost.is_some_and(|outermost| {
            let name = outermost.file_name().unwrap_or_default().as_bytes();
            self.contents.contains_key(outermost)
                || name.starts_with(b"infiniband")
                    && outermost.parent() == Some("/sys/class".as_ref())
        })
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        for (path, content) in self.contents.iter().skip(1) {
            let place = below(root, path);
            let create =
                |mode| File::options().write(true).create_new(true).mode(mode).open(&place);
            match content {
                Content::Directory => fs::create_dir(&place)?,
                Content::Fixed(bytes) => create(0o444)?.write_all(bytes)?,
                Content::Dynamic(_, file) => {
                    create(0o444)?.write_all(file.initial_text().as_bytes())?
                }
                Content::OfAddress { text, .. } => create(0o444)?.write_all(text.as_bytes())?,
                Content::Unreadable => drop(create(0o444)?),
                Content::Device(_) => drop(create(0o666)?),
                Content::Link(to) => symlink(relative(path.parent().unwrap_or(path), to), &place)?,
            }
        }
        fs::set_permissions(below(root, DEVICES.as_ref()), Permissions::from_mode(DEVICES_MODE))
    }

    /// The directory is named by a hash of its contents, so that all of a user's runs can share it.
    fn find_or_write(&self) -> io::Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        self.contents.hash(&mut hasher);
        // Each host of a cluster has a tree of its own, which should not outlive the cluster.
        let cluster =
            env_path(CLUSTER_VARIABLE).filter(|it| eaccess(it, AccessFlags::W_OK).is_ok());
        let home = cluster.map_or_else(Fabric::home, Ok).map_err(io::Error::other)?;
        let root = home.join(format!("{}{:016x}", names::TREE_PREFIX, hasher.finish()));
        if !root.exists() {
            let draft = tempfile::tempdir_in(&home)?;
            self.write(draft.path())?;
            // Another process may have created the same tree meanwhile.
            fs::rename(&draft, &root)
                .or_else(|error| if root.exists() { Ok(()) } else { Err(error) })?;
        }
        root.canonicalize()
    }

    /// Where a path's file really is. The files are written when one is first needed, so a program
    /// with no RDMA pays nothing.
    pub fn locate(&self, path: &Path) -> PathBuf {
        static WARNED: Once = Once::new();
        let user = geteuid();
        if let Some((_, root)) = self.root.get().filter(|(owner, _)| *owner == user) {
            return below(root, path);
        }
        // A failure is not cached, since the disk may have space next time.
        let root = self.find_or_write().inspect(|root| _ = self.root.set((user, root.clone())));
        let root = root.unwrap_or_else(|error| {
            WARNED.call_once(|| {
                eprintln!("bnxt-re: no device, since its sysfs files cannot be written: {error}");
            });
            "/dev/null".into()
        });
        below(&root, path)
    }
}

fn below(root: &Path, path: &Path) -> PathBuf {
    OsStr::from_bytes(&[root, path].map(|part| part.as_os_str().as_bytes()).concat()).into()
}
