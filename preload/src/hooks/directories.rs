//! Hooks on the functions that list a directory, so that emulated entries appear among the host's.
//!
//! The program always gets libc's own `DIR`. If the directory has emulated entries, the hooks read
//! it whole when it is opened or rewound, and serve the merged entries from a [`Listing`].

use super::closing::lists_internal;
use super::paths::{self, Path, PathArgument};
use crate::kernel::sysfs::listing::{self, DirEntry};
use crate::runtime::errno::{fail, keeping_errno};
use crate::runtime::slots::Slots;
use crate::runtime::system_call::as_system_call;
use bnxt_re_os::lock;
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, DIR, c_int, c_long, c_void, dirent64};
use nix::sys::stat::fstat;
use std::ffi::{CStr, OsStr};
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::Mutex;

type Filter = Option<unsafe extern "C-unwind" fn(*const dirent64) -> c_int>;
pub(super) type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

#[derive(Default)]
struct Listing {
    entries: Vec<dirent64>,
    position: usize,
}

/// The streams that have a listing. Looking up any other stream takes no lock.
static LISTINGS: Slots<DIR, Mutex<Listing>> = Slots::new();

/// The entry stays valid until the stream is rewound or closed.
fn next_entry(listing: &Mutex<Listing>) -> *mut dirent64 {
    let Listing { entries, position } = &mut *lock(listing);
    entries.get_mut(*position).inspect(|_| *position += 1).map_or(null_mut(), std::ptr::from_mut)
}

/// The rest of a stream's entries, each with its name. Each is valid until the next is read.
///
/// # Safety
/// The stream stays open while the result is in use.
pub(super) unsafe fn entries<'a>(
    stream: *mut DIR,
) -> impl Iterator<Item = (*mut dirent64, &'a CStr)> {
    // SAFETY: the caller's promise. An entry may end just after its name, so it is not borrowed.
    std::iter::from_fn(move || unsafe {
        let entry = readdir64(stream);
        (!entry.is_null()).then(|| (entry, CStr::from_ptr((&raw const (*entry).d_name).cast())))
    })
}

fn encode((position, entry): (i64, DirEntry)) -> dirent64 {
    let name = entry.name.as_bytes();
    dirent64 {
        d_ino: entry.inode,
        d_off: position,
        d_reclen: (offset_of!(dirent64, d_name) + name.len() + 1).next_multiple_of(8) as u16,
        d_type: entry.kind,
        d_name: std::array::from_fn(|at| name.get(at).map_or(0, |&byte| byte as _)),
    }
}

/// Takes a newly opened or rewound stream, and gives it a listing if its directory needs one.
///
/// # Safety
/// `stream` is null or open, and has no listing.
unsafe fn attach_listing(stream: *mut DIR) -> *mut DIR {
    // SAFETY: the caller's promise. libc's entries may end just after their names.
    let merge = || unsafe {
        let descriptor = libc::dirfd(stream);
        let status = fstat(BorrowedFd::borrow_raw(descriptor)).ok()?;
        let dir = listing::needs_merging(descriptor, &status)?;
        let mut entries = Vec::from_iter(entries(stream).map(|(entry, name)| {
            let name = OsStr::from_bytes(name.to_bytes()).into();
            DirEntry { name, inode: (*entry).d_ino, kind: (*entry).d_type }
        }));
        // A duplicate of the descriptor shares its offset, and may be listed next.
        libc::rewinddir(stream);
        as_system_call(|| listing::merge(dir, &mut entries));
        let entries = (1..).zip(entries).map(encode).collect();
        *lock(LISTINGS.insert(stream)) = Listing { entries, position: 0 };
        Some(())
    };
    if !stream.is_null() {
        keeping_errno(merge);
    }
    stream
}

/// Opens a stream on the directory `path`, relative to the directory `at`.
///
/// # Safety
/// `path` is a C string.
pub(super) unsafe fn open_stream(at: c_int, path: Path) -> Result<*mut DIR, Errno> {
    let flags = libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC;
    // SAFETY: the caller's promise. The stream takes the descriptor only if it is made.
    unsafe {
        let descriptor = Errno::result(paths::openat(at, path, flags, 0))?;
        let stream = Some(fdopendir(descriptor)).filter(|stream| !stream.is_null());
        stream.ok_or_else(Errno::last).inspect_err(|_| _ = libc::close(descriptor))
    }
}

/// Whether libc would miss emulated entries if it listed this path, or walked down from it.
///
/// # Safety
/// `path` is null or a C string.
pub(super) unsafe fn involves_tree(at: c_int, path: Path) -> bool {
    // SAFETY: the caller's promise. All zeros are a valid `stat`.
    keeping_errno(|| unsafe {
        let mut status = std::mem::zeroed();
        PathArgument::at(at, path, 0).redirected.is_some()
            || at == AT_FDCWD && crate::kernel::sysfs::is_emulated_sysfs(at)
            || !path.is_null()
                && libc::fstatat(at, path, &mut status, 0) == 0
                && listing::merged_directory(&status).is_some()
    })
}

/// `scandirat`, over the merged listing.
///
/// # Safety
/// The arguments are that function's.
unsafe fn scan(
    at: c_int,
    path: Path,
    list: *mut *mut *mut dirent64,
    filter: Filter,
    order: Order,
) -> c_int {
    // SAFETY: the caller's promise. Each copy has `d_reclen` bytes.
    unsafe {
        let stream = match open_stream(at, path) {
            Ok(stream) => stream,
            Err(error) => return fail(error),
        };
        let entries = entries(stream).map(|(entry, _)| entry);
        let wanted = entries.filter(|&entry| filter.is_none_or(|filter| filter(entry) != 0));
        let copies = Vec::from_iter(wanted.map(|entry| {
            let copy = libc::malloc((*entry).d_reclen.into());
            if !copy.is_null() {
                copy.copy_from(entry.cast(), (*entry).d_reclen.into());
            }
            copy
        }));
        closedir(stream);
        let array = libc::malloc(size_of_val(&*copies).max(1));
        if array.is_null() || copies.contains(&null_mut()) {
            copies.into_iter().chain([array]).for_each(|block| libc::free(block));
            return fail(Errno::ENOMEM);
        }
        array.cast::<*mut c_void>().copy_from(copies.as_ptr(), copies.len());
        if order.is_some() {
            libc::qsort(array, copies.len(), size_of::<*mut c_void>(), order);
        }
        *list = array.cast();
        copies.len() as c_int
    }
}

hooks! { real;
    [opendir](path: Path) -> *mut DIR {
        attach_listing(real(PathArgument::of(path).path()))
    }
    [fdopendir](fd: c_int) -> *mut DIR {
        attach_listing(real(fd))
    }
    [readdir readdir64](stream: *mut DIR) -> *mut dirent64 {
        LISTINGS.get(stream).map(next_entry).unwrap_or_else(|| loop {
            let entry = real(stream);
            if entry.is_null() || !lists_internal(stream, entry) {
                break entry;
            }
        })
    }
    [readdir_r readdir64_r](stream: *mut DIR, into: *mut dirent64, result: *mut *mut dirent64) -> c_int {
        let Some(listing) = LISTINGS.get(stream) else { return real(stream, into, result) };
        *result = next_entry(listing).as_ref().map_or(null_mut(), |entry| {
            let length = usize::from(entry.d_reclen).min(offset_of!(dirent64, d_name) + 256);
            into.cast::<u8>().copy_from(std::ptr::from_ref(entry).cast(), length);
            into
        });
        0
    }
    [telldir](stream: *mut DIR) -> c_long {
        LISTINGS.get(stream).map_or_else(|| real(stream), |listing| lock(listing).position as c_long)
    }
    [seekdir](stream: *mut DIR, position: c_long) -> () {
        match LISTINGS.get(stream) {
            Some(listing) => lock(listing).position = position as usize,
            None => real(stream, position),
        }
    }
    [rewinddir](stream: *mut DIR) -> () {
        real(stream);
        if LISTINGS.get(stream).is_some() {
            LISTINGS.remove(stream);
            attach_listing(stream);
        }
    }
    [closedir](stream: *mut DIR) -> c_int {
        LISTINGS.remove(stream);
        real(stream)
    }
    [scandir scandir64](path: Path, list: *mut *mut *mut dirent64, filter: Filter, order: Order) -> c_int {
        match involves_tree(AT_FDCWD, path) {
            true => scan(AT_FDCWD, path, list, filter, order),
            false => real(path, list, filter, order),
        }
    }
    [scandirat scandirat64](at: c_int, path: Path, list: *mut *mut *mut dirent64, filter: Filter, order: Order) -> c_int {
        match involves_tree(at, path) {
            true => scan(at, path, list, filter, order),
            false => real(at, path, list, filter, order),
        }
    }
}
