//! Hooks on the functions that take or return a path.

use super::descriptors::{DEVICE_MODE, as_device, device_number};
use crate::kernel::sysfs::{self, Redirected};
use crate::runtime::errno::{fail, keeping_errno};
use crate::runtime::system_call::as_system_call;
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, AT_SYMLINK_NOFOLLOW, FILE, c_char, c_int, c_uint, c_void, dev_t};
use std::ffi::CStr;

pub(super) type Path = *const c_char;
type Status = *mut libc::stat;

/// A path argument, and its replacement if the path goes through the emulated tree.
pub(super) struct PathArgument {
    at: c_int,
    given: Path,
    pub redirected: Option<Redirected>,
}

impl PathArgument {
    /// `flags` are those of `fstatat`.
    ///
    /// # Safety
    /// `given` is null or a C string, for as long as the result lives.
    #[inline]
    pub unsafe fn at(at: c_int, given: Path, flags: c_int) -> Self {
        // SAFETY: the caller's promise.
        let path = (!given.is_null()).then(|| unsafe { CStr::from_ptr(given) }.to_bytes());
        let redirected = path.filter(|path| sysfs::may_be_emulated(path)).and_then(|path| {
            keeping_errno(|| sysfs::redirect(at, path, flags & AT_SYMLINK_NOFOLLOW == 0))
        });
        Self { at, given, redirected }
    }

    /// # Safety
    /// As [`Self::at`].
    #[inline]
    pub unsafe fn of(given: Path) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::at(AT_FDCWD, given, 0) }
    }

    /// For a call that does not follow a final symlink.
    ///
    /// # Safety
    /// As [`Self::at`].
    #[inline]
    unsafe fn link(at: c_int, given: Path) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::at(at, given, AT_SYMLINK_NOFOLLOW) }
    }

    #[inline]
    pub fn path(&self) -> Path {
        self.redirected.as_ref().map_or(self.given, |redirected| redirected.path.as_ptr())
    }

    /// A path for `statfs`: an emulated file must seem to be on the host's `/sys` or `/dev`.
    fn file_system(&self) -> Path {
        let Some(Redirected { path, is_emulated: true, .. }) = &self.redirected else {
            return self.path();
        };
        let shown = &path.to_bytes()[sysfs::root_length_in(path.to_bytes())..];
        if shown.starts_with(b"/dev/") { c"/dev".as_ptr() } else { c"/sys".as_ptr() }
    }

    /// To the `*at` functions, an empty path means the descriptor itself.
    #[inline]
    fn device_number(&self) -> Option<dev_t> {
        // SAFETY: the promise made to `at`.
        match self.given.is_null() || unsafe { *self.given } == 0 {
            true => (self.at >= 0).then(|| device_number(self.at))?,
            false => self.redirected.as_ref()?.device_number(),
        }
    }

    /// Runs a `stat` call on the real path, and reports an emulated device as a character device.
    ///
    /// # Safety
    /// `real` must fill in `status` if it returns 0.
    #[inline]
    unsafe fn stat(&self, status: Status, real: impl FnOnce(Path) -> c_int) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { as_device(real(self.path()), status, self.device_number()) }
    }

    /// Opens an emulated special file. `None` if libc should open [`Self::path`].
    #[inline]
    fn open_special(&self, flags: c_int) -> Option<Result<c_int, Errno>> {
        let redirected = self.redirected.as_ref()?;
        keeping_errno(|| as_system_call(|| redirected.open(flags)))
    }
}

/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_with(
    at: c_int,
    path: Path,
    flags: c_int,
    real: impl FnOnce(Path) -> c_int,
) -> c_int {
    let how = if flags & libc::O_NOFOLLOW == 0 { 0 } else { AT_SYMLINK_NOFOLLOW };
    // SAFETY: the caller's promise.
    let target = unsafe { PathArgument::at(at, path, how) };
    match target.open_special(flags) {
        Some(opened) => opened.unwrap_or_else(fail),
        None => real(target.path()),
    }
}

/// Converts a mode of `fopen` to the flags of `open` that an emulated file depends on.
fn flags_of(mode: &CStr) -> c_int {
    let access = match mode.to_bytes() {
        [b'r', rest @ ..] if !rest.contains(&b'+') => libc::O_RDONLY,
        _ => libc::O_RDWR | libc::O_CREAT,
    };
    access | if mode.to_bytes().contains(&b'e') { libc::O_CLOEXEC } else { 0 }
}

/// Removes the emulated tree's real directory from the front of a path that libc has returned.
///
/// # Safety
/// `path` is null or a writable C string.
unsafe fn strip_tree_root(path: *mut c_char) -> *mut c_char {
    if !path.is_null() {
        // SAFETY: the caller's promise. The end of the string is moved to its start.
        unsafe {
            let whole = CStr::from_ptr(path).to_bytes();
            let (length, hidden) = (whole.len(), sysfs::root_length_in(whole));
            path.copy_from(path.add(hidden), length + 1 - hidden);
        }
    }
    path
}

/// As [`strip_tree_root`], for a `readlink` such as that of `/proc/self/cwd`.
///
/// # Safety
/// The first four are the arguments of `readlinkat`, and `read` makes such a call with them.
#[inline]
unsafe fn read_link(
    at: c_int,
    path: Path,
    into: *mut c_char,
    size: usize,
    read: impl FnOnce(Path) -> isize,
) -> isize {
    // SAFETY: the caller's promise, and each call fills in as many bytes as it says.
    unsafe {
        let target = PathArgument::link(at, path);
        let length = read(target.path());
        if length <= 0 || *into as u8 != b'/' {
            return length;
        }
        let mut room: sysfs::PathBuffer = [0; _];
        // A truncated result is read again whole, since it may fit once the prefix is removed.
        let text = match length as usize {
            whole if whole < size => std::slice::from_raw_parts(into.cast(), whole),
            _ => match libc::readlinkat(at, target.path(), room.as_mut_ptr().cast(), room.len()) {
                ..0 => return length,
                whole => &room[..whole as usize],
            },
        };
        let hidden @ 1.. = sysfs::root_length_in(text) else { return length };
        let length = size.min(text.len() - hidden);
        let from = if text.as_ptr() == into.cast() { into } else { room.as_mut_ptr().cast() };
        into.copy_from(from.add(hidden), length);
        length as isize
    }
}

hooks! { real;
    [open open64](path: Path, flags: c_int, mode: c_uint) -> c_int {
        open_with(AT_FDCWD, path, flags, |path| real(path, flags, mode))
    }
    [__open_2 __open64_2](path: Path, flags: c_int) -> c_int {
        open_with(AT_FDCWD, path, flags, |path| real(path, flags))
    }
    [openat openat64](at: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int {
        open_with(at, path, flags, |path| real(at, path, flags, mode))
    }
    [__openat_2 __openat64_2](at: c_int, path: Path, flags: c_int) -> c_int {
        open_with(at, path, flags, |path| real(at, path, flags))
    }
    [creat creat64](path: Path, mode: c_uint) -> c_int {
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC;
        open_with(AT_FDCWD, path, flags, |path| real(path, mode))
    }
    [fopen fopen64](path: Path, mode: Path) -> *mut FILE {
        let target = PathArgument::of(path);
        match target.open_special(flags_of(CStr::from_ptr(mode))) {
            None => real(target.path(), mode),
            Some(Err(error)) => fail(error),
            Some(Ok(descriptor)) => {
                let stream = libc::fdopen(descriptor, mode);
                if stream.is_null() {
                    libc::close(descriptor);
                }
                stream
            }
        }
    }
    [freopen freopen64](path: Path, mode: Path, stream: *mut FILE) -> *mut FILE {
        let (target, flags) = (PathArgument::of(path), flags_of(CStr::from_ptr(mode)));
        match target.open_special(flags) {
            None => real(target.path(), mode, stream),
            Some(Err(error)) => fail(error),
            // libc opens the placeholder file, and then the stream's descriptor is replaced.
            Some(Ok(special)) => {
                let stream = real(target.path(), mode, stream);
                if !stream.is_null() {
                    let number = libc::dup3(special, libc::fileno(stream), flags & libc::O_CLOEXEC);
                    super::descriptors::copied(special, number);
                }
                keeping_errno(|| super::closing::close(special));
                stream
            }
        }
    }
    [chdir](path: Path) -> c_int {
        real(PathArgument::of(path).path())
    }
    [getcwd](into: *mut c_char, size: usize) -> *mut c_char {
        strip_tree_root(real(into, size))
    }
    [__getcwd_chk](into: *mut c_char, size: usize, room: usize) -> *mut c_char {
        strip_tree_root(real(into, size, room))
    }
    [get_current_dir_name]() -> *mut c_char {
        strip_tree_root(real())
    }
    [stat stat64](path: Path, status: Status) -> c_int {
        PathArgument::of(path).stat(status, |path| real(path, status))
    }
    [lstat lstat64](path: Path, status: Status) -> c_int {
        PathArgument::link(AT_FDCWD, path).stat(status, |path| real(path, status))
    }
    [__xstat __xstat64](version: c_int, path: Path, status: Status) -> c_int {
        PathArgument::of(path).stat(status, |path| real(version, path, status))
    }
    [__lxstat __lxstat64](version: c_int, path: Path, status: Status) -> c_int {
        PathArgument::link(AT_FDCWD, path).stat(status, |path| real(version, path, status))
    }
    [fstatat fstatat64](at: c_int, path: Path, status: Status, flags: c_int) -> c_int {
        PathArgument::at(at, path, flags).stat(status, |path| real(at, path, status, flags))
    }
    [__fxstatat __fxstatat64](version: c_int, at: c_int, path: Path, status: Status, flags: c_int) -> c_int {
        PathArgument::at(at, path, flags).stat(status, |path| real(version, at, path, status, flags))
    }
    [statx](at: c_int, path: Path, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int {
        let target = PathArgument::at(at, path, flags);
        let result = real(at, target.path(), flags, mask, status);
        if let (0, Some(number)) = (result, target.device_number()) {
            let status = &mut *status;
            (status.stx_mode, status.stx_size) = (DEVICE_MODE as u16, 0);
            status.stx_rdev_major = libc::major(number);
            status.stx_rdev_minor = libc::minor(number);
        }
        result
    }
    [statfs statfs64 statvfs statvfs64](path: Path, status: *mut c_void) -> c_int {
        let target = PathArgument::of(path);
        match target.redirected.is_some() && real(target.path(), status) != 0 {
            true => -1,
            false => real(target.file_system(), status),
        }
    }
    // libudev ignores a device whose directory is not on sysfs.
    [fstatfs fstatfs64](fd: c_int, status: *mut libc::statfs) -> c_int {
        let result = real(fd, status);
        if result == 0 && keeping_errno(|| sysfs::is_emulated_sysfs(fd)) {
            (*status).f_type = libc::SYSFS_MAGIC;
        }
        result
    }
    [pathconf](path: Path, name: c_int) -> i64 {
        real(PathArgument::of(path).path(), name)
    }
    [inotify_add_watch](fd: c_int, path: Path, mask: u32) -> c_int {
        real(fd, PathArgument::of(path).path(), mask)
    }
    [access eaccess euidaccess](path: Path, mode: c_int) -> c_int {
        real(PathArgument::of(path).path(), mode)
    }
    [faccessat](at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int {
        real(at, PathArgument::at(at, path, flags).path(), mode, flags)
    }
    [getxattr](path: Path, name: Path, value: *mut c_void, size: usize) -> isize {
        real(PathArgument::of(path).path(), name, value, size)
    }
    [lgetxattr](path: Path, name: Path, value: *mut c_void, size: usize) -> isize {
        real(PathArgument::link(AT_FDCWD, path).path(), name, value, size)
    }
    [listxattr](path: Path, into: *mut c_char, size: usize) -> isize {
        real(PathArgument::of(path).path(), into, size)
    }
    [llistxattr](path: Path, into: *mut c_char, size: usize) -> isize {
        real(PathArgument::link(AT_FDCWD, path).path(), into, size)
    }
    [readlink](path: Path, into: *mut c_char, size: usize) -> isize {
        read_link(AT_FDCWD, path, into, size, |path| real(path, into, size))
    }
    [__readlink_chk](path: Path, into: *mut c_char, size: usize, room: usize) -> isize {
        read_link(AT_FDCWD, path, into, size, |path| real(path, into, size, room))
    }
    [readlinkat](at: c_int, path: Path, into: *mut c_char, size: usize) -> isize {
        read_link(at, path, into, size, |path| real(at, path, into, size))
    }
    [__readlinkat_chk](at: c_int, path: Path, into: *mut c_char, size: usize, room: usize) -> isize {
        read_link(at, path, into, size, |path| real(at, path, into, size, room))
    }
    [realpath](path: Path, into: *mut c_char) -> *mut c_char {
        strip_tree_root(real(PathArgument::of(path).path(), into))
    }
    [__realpath_chk](path: Path, into: *mut c_char, room: usize) -> *mut c_char {
        strip_tree_root(real(PathArgument::of(path).path(), into, room))
    }
    [canonicalize_file_name](path: Path) -> *mut c_char {
        strip_tree_root(real(PathArgument::of(path).path()))
    }
}
