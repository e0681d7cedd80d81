//! Hooks on `fts`. libc's `fts` reads directories by internal calls that bypass the hooks, so this
//! file reimplements a walk that involves the emulated tree. The walk never changes the working
//! directory, as with `FTS_NOCHDIR`.

use super::directories::{Order, closedir, entries, involves_tree, open_stream};
use super::paths::{self, Path};
use crate::runtime::errno::{fail, keeping_errno};
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_char, c_int, c_long, c_void};
use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::mem::offset_of;
use std::ptr::null_mut;

/// The options of `fts_open`.
pub(super) mod option {
    pub const COMFOLLOW: i32 = 0x1;
    pub const LOGICAL: i32 = 0x2;
    pub const NOSTAT: i32 = 0x8;
    pub const PHYSICAL: i32 = 0x10;
    pub const SEEDOT: i32 = 0x20;
    pub const XDEV: i32 = 0x40;
    pub const ALL: i32 = 0xff;
}

/// The values of `fts_info`.
pub(super) mod info {
    pub const D: u16 = 1;
    pub const DC: u16 = 2;
    pub const DEFAULT: u16 = 3;
    pub const DNR: u16 = 4;
    pub const DOT: u16 = 5;
    pub const DP: u16 = 6;
    pub const F: u16 = 8;
    pub const NS: u16 = 10;
    pub const NSOK: u16 = 11;
    pub const SL: u16 = 12;
    pub const SLNONE: u16 = 13;
}

/// The instructions of `fts_set`, which only stores one in the entry and so needs no hook.
pub(super) mod instruction {
    pub const AGAIN: u16 = 1;
    pub const FOLLOW: u16 = 2;
    pub const NONE: u16 = 3;
    pub const SKIP: u16 = 4;
}

/// The one option of `fts_children`.
const NAMEONLY: c_int = 0x100;

/// `FTSENT`. The name is a flexible array member.
#[repr(C)]
pub(super) struct FtsEntry {
    cycle: *mut FtsEntry,
    parent: *mut FtsEntry,
    link: *mut FtsEntry,
    number: c_long,
    pointer: *mut c_void,
    access_path: *const c_char,
    pub path: *const c_char,
    pub errno: c_int,
    link_descriptor: c_int,
    path_length: u16,
    name_length: u16,
    inode: libc::ino_t,
    device: libc::dev_t,
    links: libc::nlink_t,
    pub level: i16,
    pub info: u16,
    flags: u16,
    pub instruction: u16,
    pub status: *mut libc::stat,
    name: [c_char; 0],
}

/// Owns an entry, which the program may write to. Its name, status and path are in the same block.
#[repr(transparent)]
struct OwnedEntry(*mut FtsEntry);

impl OwnedEntry {
    fn new(parent: *mut FtsEntry, level: i16, path: &[u8], name: &[u8]) -> Result<Self, Errno> {
        let path_length = u16::try_from(path.len()).map_err(|_| Errno::ENAMETOOLONG)?;
        let status_at = (offset_of!(FtsEntry, name) + name.len() + 1).next_multiple_of(16);
        let path_at = status_at + size_of::<libc::stat>();
        // SAFETY: the block has room for each part, and its zeros end the strings.
        unsafe {
            let block = libc::calloc(1, path_at + path.len() + 1).cast::<u8>();
            let entry = block.cast::<FtsEntry>().as_mut().ok_or(Errno::ENOMEM)?;
            (entry.parent, entry.level, entry.instruction) = (parent, level, instruction::NONE);
            (entry.path, entry.path_length) = (block.add(path_at).cast(), path_length);
            (entry.access_path, entry.status) = (entry.path, block.add(status_at).cast());
            block.add(path_at).copy_from(path.as_ptr(), path.len());
            let node = Self(block.cast());
            node.name(name);
            Ok(node)
        }
    }

    /// # Safety
    /// The name is no longer than the one that the entry was allocated with.
    unsafe fn name(&self, name: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            let to = self.0.cast::<u8>().add(offset_of!(FtsEntry, name));
            to.copy_from(name.as_ptr(), name.len());
            (*to.add(name.len()), (*self.0).name_length) = (0, name.len() as u16);
        }
    }
}

impl Drop for OwnedEntry {
    fn drop(&mut self) {
        // SAFETY: the entry came from `calloc`.
        unsafe { libc::free(self.0.cast()) };
    }
}

/// What a program's `FTS *` points to, if this library does the walk.
#[repr(C)]
pub(super) struct Walk {
    current: *mut FtsEntry,
    child: *mut FtsEntry,
    /// The address of [`MARKER`], which identifies the struct. libc's has `fts_array` here.
    mark: *const u8,
    /// The rest of libc's struct.
    unused: [usize; 6],
    /// The directory that relative paths start in.
    start: c_int,
    options: c_int,
    order: Order,
    above_roots: OwnedEntry,
    /// For each depth, the entry that is being visited and those after it.
    levels: Vec<VecDeque<OwnedEntry>>,
    /// The current entry's children, if they have been read.
    children: Option<VecDeque<OwnedEntry>>,
}

static MARKER: u8 = 0;

impl Walk {
    pub fn new(start: c_int, roots: &[&CStr], options: c_int, order: Order) -> Result<Self, Errno> {
        let mut walk = Self {
            current: null_mut(),
            child: null_mut(),
            mark: &MARKER,
            unused: [0; _],
            start,
            options,
            order,
            above_roots: OwnedEntry::new(null_mut(), -1, b"", b"")?,
            levels: Vec::new(),
            children: None,
        };
        let root = |root: &&CStr| match root.to_bytes() {
            [] => Err(Errno::ENOENT),
            path => OwnedEntry::new(walk.above_roots.0, 0, path, path),
        };
        let roots = roots.iter().map(root).collect::<Result<_, _>>()?;
        walk.children = Some(walk.examined(roots, options & option::COMFOLLOW != 0));
        Ok(walk)
    }

    /// # Safety
    /// `walk` is null, or came from `fts_open` and is not in other use.
    unsafe fn of<'a>(walk: *mut Self) -> Option<&'a mut Self> {
        // SAFETY: the caller's promise. The mark is within libc's struct too.
        unsafe { (!walk.is_null() && (*walk).mark == &raw const MARKER).then(|| &mut *walk) }
    }

    /// Fills in an entry's `fts_statp` and `fts_info`.
    fn examine(&self, entry: *mut FtsEntry, follows: bool) {
        let follows = follows || self.options & option::LOGICAL != 0;
        // SAFETY: the entry and those above it are live nodes of this walk.
        unsafe {
            let (path, status) = ((*entry).path, (*entry).status);
            let stat = |flags| Errno::result(paths::fstatat(self.start, path, status, flags));
            if let Err(error) = stat(if follows { 0 } else { AT_SYMLINK_NOFOLLOW }) {
                let is_dangling = follows && stat(AT_SYMLINK_NOFOLLOW).is_ok();
                ((*entry).info, (*entry).errno) =
                    if is_dangling { (info::SLNONE, 0) } else { (info::NS, error as c_int) };
                return;
            }
            let identity = ((*status).st_dev, (*status).st_ino);
            ((*entry).device, (*entry).inode) = identity;
            (*entry).links = (*status).st_nlink;
            let mut above =
                std::iter::successors((*entry).parent.as_ref(), |it| it.parent.as_ref());
            let cycle = above.find(|it| it.level >= 0 && (it.device, it.inode) == identity);
            let name = CStr::from_ptr(entry.cast::<c_char>().add(offset_of!(FtsEntry, name)));
            let is_below = (*entry).level > 0;
            (*entry).info = match (*status).st_mode & libc::S_IFMT {
                libc::S_IFDIR if is_below && (name == c"." || name == c"..") => info::DOT,
                libc::S_IFDIR if cycle.is_some() => info::DC,
                libc::S_IFDIR => info::D,
                _ if is_below && !follows && self.options & option::NOSTAT != 0 => info::NSOK,
                libc::S_IFLNK => info::SL,
                libc::S_IFREG => info::F,
                _ => info::DEFAULT,
            };
            (*entry).cycle = cycle.map_or(null_mut(), |it| std::ptr::from_ref(it).cast_mut());
        }
    }

    /// Examines, sorts and links the entries of one directory.
    fn examined(&self, mut nodes: Vec<OwnedEntry>, follows: bool) -> VecDeque<OwnedEntry> {
        nodes.iter().for_each(|node| self.examine(node.0, follows));
        // SAFETY: an `OwnedEntry` is a pointer to a live entry, as the program's comparator
        // expects.
        unsafe {
            if self.order.is_some() {
                let size = size_of::<OwnedEntry>();
                libc::qsort(nodes.as_mut_ptr().cast(), nodes.len(), size, self.order);
            }
            nodes.windows(2).for_each(|pair| (*pair[0].0).link = pair[1].0);
        }
        nodes.into()
    }

    /// # Safety
    /// `dir` is a live entry of this walk.
    unsafe fn read_directory(&self, dir: *mut FtsEntry) -> Result<VecDeque<OwnedEntry>, Errno> {
        // SAFETY: the caller's promise, and the stream is open until its names have been copied.
        unsafe {
            let stream = open_stream(self.start, (*dir).path)?;
            let mut names = Vec::from_iter(entries(stream).map(|(_, name)| CString::from(name)));
            closedir(stream);
            if self.options & option::SEEDOT == 0 {
                names.retain(|name| !matches!(name.as_bytes(), b"." | b".."));
            }
            let path = CStr::from_ptr((*dir).path).to_bytes();
            let path = path.strip_suffix(b"/").unwrap_or(path);
            let child = |name: &CString| {
                let name = name.as_bytes();
                OwnedEntry::new(dir, (*dir).level + 1, &[path, b"/", name].concat(), name)
            };
            Ok(self.examined(names.iter().map(child).collect::<Result<_, _>>()?, false))
        }
    }

    /// The first child of the current directory, or the first root if nothing has been visited.
    pub fn first_child(&mut self) -> Result<*mut FtsEntry, Errno> {
        // SAFETY: the current entry is null or live.
        unsafe {
            if !self.current.is_null() && (*self.current).info == info::D {
                self.children = Some(self.read_directory(self.current)?);
            }
        }
        self.child = self.children.iter().flatten().next().map_or(null_mut(), |first| first.0);
        Ok(self.child)
    }

    /// The next entry, or null at the end. It is live until the call after this.
    pub fn next(&mut self) -> *mut FtsEntry {
        let (entry, children) = (self.current, self.children.take());
        // SAFETY: the current entry is null or live, and so are those in the levels.
        unsafe {
            if entry.is_null() {
                self.levels.extend(children);
                return self.visit_front();
            }
            let asked = std::mem::replace(&mut (*entry).instruction, instruction::NONE);
            match ((*entry).info, asked) {
                (_, instruction::AGAIN) => self.examine(entry, false),
                (info::SL | info::SLNONE, instruction::FOLLOW) => self.examine(entry, true),
                (info::D, _) if asked == instruction::SKIP || self.crosses_mount(entry) => {
                    (*entry).info = info::DP;
                }
                (info::D, _) => match children.map_or_else(|| self.read_directory(entry), Ok) {
                    Ok(children) => {
                        self.levels.push(children);
                        return self.visit_front();
                    }
                    Err(error) => ((*entry).info, (*entry).errno) = (info::DNR, error as c_int),
                },
                _ => {
                    self.levels.last_mut().map(VecDeque::pop_front);
                    return self.visit_front();
                }
            }
        }
        entry
    }

    /// # Safety
    /// `dir` is a live entry of this walk.
    unsafe fn crosses_mount(&self, dir: *mut FtsEntry) -> bool {
        // SAFETY: the caller's promise, and its root is live too.
        self.options & option::XDEV != 0
            && unsafe { (*dir).device != (*self.levels[0][0].0).device }
    }

    /// Moves to the first entry of the deepest level, or up to the parent directory if none is
    /// left.
    fn visit_front(&mut self) -> *mut FtsEntry {
        // SAFETY: each node's entry is live, and a root's last component is no longer than its
        // path.
        unsafe {
            let is_skipped = |node: &mut OwnedEntry| (*node.0).instruction == instruction::SKIP;
            while self.levels.last_mut().and_then(|level| level.pop_front_if(is_skipped)).is_some()
            {
            }
            let Some(node) = self.levels.last().and_then(VecDeque::front) else {
                self.levels.pop();
                let dir = self.levels.last().and_then(VecDeque::front);
                self.current = dir.map_or(null_mut(), |dir| dir.0);
                self.current.as_mut().into_iter().for_each(|dir| dir.info = info::DP);
                return self.current;
            };
            if (*node.0).level == 0 {
                let path = CStr::from_ptr((*node.0).path).to_bytes();
                node.name(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path));
            } else if (*node.0).instruction == instruction::FOLLOW {
                (*node.0).instruction = instruction::NONE;
                self.examine(node.0, true);
            }
            self.current = node.0;
        }
        self.current
    }

    /// Leaves out the entries after the current one in its directory.
    pub fn skip_siblings(&mut self) {
        self.levels.last_mut().into_iter().for_each(|level| level.truncate(1));
    }
}

hooks! { real;
    [fts_open fts64_open](paths: *const Path, options: c_int, order: Order) -> *mut Walk {
        let roots = || (0..).map(|index| *paths.add(index)).take_while(|root| !root.is_null());
        if options & !option::ALL != 0 || !roots().any(|root| involves_tree(AT_FDCWD, root)) {
            return real(paths, options, order);
        }
        let roots = Vec::from_iter(roots().map(|root| CStr::from_ptr(root)));
        let walk = keeping_errno(|| Walk::new(AT_FDCWD, &roots, options, order));
        walk.map(Box::new).map_or_else(fail, Box::into_raw)
    }
    [fts_read fts64_read](walk: *mut Walk) -> *mut FtsEntry {
        let Some(walk) = Walk::of(walk) else { return real(walk) };
        // A caller tells the end of the walk from a failure by `errno`.
        Errno::clear();
        keeping_errno(|| walk.next())
    }
    [fts_children fts64_children](walk: *mut Walk, options: c_int) -> *mut FtsEntry {
        let Some(walk) = Walk::of(walk) else { return real(walk, options) };
        Errno::clear();
        match options {
            0 | NAMEONLY => keeping_errno(|| walk.first_child()).unwrap_or_else(fail),
            _ => fail(Errno::EINVAL),
        }
    }
    [fts_close fts64_close](walk: *mut Walk) -> c_int {
        let Some(_) = Walk::of(walk) else { return real(walk) };
        drop(Box::from_raw(walk));
        0
    }
}
