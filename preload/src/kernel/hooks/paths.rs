//! Hooks on the functions that take a path.

use super::descriptors::{DEVICE_MODE, as_device, device_number};
use super::{contained, fail};
use crate::kernel::sysfs::{self, Redirected};
use crate::private::publish;
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, FILE, c_char, c_int, c_uint, c_void, dev_t};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

type Path = *const c_char;
type Status = *mut libc::stat;

/// A path that the program gave, and where it leads if it is one of ours.
struct Target {
    given: Path,
    ours: Option<Redirected>,
}

impl Target {
    /// # Safety
    /// `given` is null or a C string, for as long as the result lives.
    #[inline]
    unsafe fn of(given: Path) -> Self {
        // SAFETY: a byte is read only if those before it were not the end.
        let ours = unsafe {
            let starts = |with: &[u8]| (0..).zip(with).all(|(at, &b)| *given.add(at) as u8 == b);
            match !given.is_null() && (starts(b"/sys/") || starts(b"/dev/i")) {
                true => contained(|| sysfs::redirect(CStr::from_ptr(given))),
                false => None,
            }
        };
        Self { given, ours }
    }

    #[inline]
    fn path(&self) -> Path {
        self.ours.as_ref().map_or(self.given, |ours| ours.path.as_ptr())
    }

    #[inline]
    fn device_number(&self) -> Option<dev_t> {
        Some(self.ours.as_ref()?.device?.number())
    }

    /// For the `*at` functions, to which an empty path means `directory` itself.
    fn device_number_at(&self, directory: c_int) -> Option<dev_t> {
        // SAFETY: the promise made to `of`.
        match self.given.is_null() || unsafe { *self.given } == 0 {
            true => device_number(directory),
            false => self.device_number(),
        }
    }

    /// Opens it, unless an ordinary file will do.
    #[inline]
    fn open_special(&self, at: c_int, flags: c_int) -> Option<Result<c_int, Errno>> {
        // SAFETY: it has just been opened.
        let publish = |opened| publish(unsafe { OwnedFd::from_raw_fd(opened) }).into_raw_fd();
        self.open_ours(at, flags).map(|opened| opened.map(publish))
    }

    #[inline]
    fn open_ours(&self, at: c_int, flags: c_int) -> Option<Result<c_int, Errno>> {
        if let Some(ours) = &self.ours {
            return contained(|| ours.open(flags));
        }
        // SAFETY: the promise made to `of`.
        let path = (!self.given.is_null()).then(|| unsafe { CStr::from_ptr(self.given) })?;
        sysfs::may_lead_within(path, flags).then(|| contained(|| sysfs::open_within(at, path)))?
    }

    #[inline]
    fn open(&self, at: c_int, flags: c_int, real: impl FnOnce(Path) -> c_int) -> c_int {
        match self.open_special(at, flags) {
            Some(opened) => opened.unwrap_or_else(fail),
            None => real(self.path()),
        }
    }

    /// Takes the result of `realpath`, and takes our tree's folder off its front.
    ///
    /// # Safety
    /// `resolved` is null or a writable C string.
    unsafe fn resolved(&self, resolved: *mut c_char) -> *mut c_char {
        if self.ours.is_some() && !resolved.is_null() {
            // SAFETY: the end of the string is moved to its start.
            unsafe {
                let whole = CStr::from_ptr(resolved).to_bytes_with_nul();
                let (length, hidden) = (whole.len(), contained(|| sysfs::root_length_in(whole)));
                resolved.copy_from(resolved.add(hidden), length - hidden);
            }
        }
        resolved
    }
}

hooks! { real;
    [open open64](path: Path, flags: c_int, mode: c_uint) -> c_int {
        Target::of(path).open(AT_FDCWD, flags, |path| real(path, flags, mode))
    }
    [__open_2 __open64_2](path: Path, flags: c_int) -> c_int {
        Target::of(path).open(AT_FDCWD, flags, |path| real(path, flags))
    }
    [openat openat64](at: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int {
        Target::of(path).open(at, flags, |path| real(at, path, flags, mode))
    }
    [__openat_2 __openat64_2](at: c_int, path: Path, flags: c_int) -> c_int {
        Target::of(path).open(at, flags, |path| real(at, path, flags))
    }
    [fopen fopen64](path: Path, mode: Path) -> *mut FILE {
        let target = Target::of(path);
        let flags = match CStr::from_ptr(mode).to_bytes() {
            [b'r', rest @ ..] if !rest.contains(&b'+') => libc::O_RDONLY,
            _ => libc::O_RDWR | libc::O_CREAT,
        };
        match target.open_special(AT_FDCWD, flags) {
            None => real(target.path(), mode),
            Some(Err(error)) => fail(error),
            Some(Ok(descriptor)) => {
                let descriptor = OwnedFd::from_raw_fd(descriptor);
                let stream = libc::fdopen(descriptor.as_raw_fd(), mode);
                if !stream.is_null() {
                    let _ = descriptor.into_raw_fd();
                }
                stream
            }
        }
    }
    [opendir](path: Path) -> *mut c_void {
        real(Target::of(path).path())
    }
    [scandir scandir64](path: Path, list: *mut c_void, filter: usize, order: usize) -> c_int {
        real(Target::of(path).path(), list, filter, order)
    }
    [chdir](path: Path) -> c_int {
        real(Target::of(path).path())
    }
    [stat stat64 lstat lstat64](path: Path, status: Status) -> c_int {
        let target = Target::of(path);
        as_device(real(target.path(), status), status, target.device_number())
    }
    [__xstat __xstat64 __lxstat __lxstat64](version: c_int, path: Path, status: Status) -> c_int {
        let target = Target::of(path);
        as_device(real(version, target.path(), status), status, target.device_number())
    }
    [fstatat fstatat64](at: c_int, path: Path, status: Status, flags: c_int) -> c_int {
        let target = Target::of(path);
        as_device(real(at, target.path(), status, flags), status, target.device_number_at(at))
    }
    [__fxstatat __fxstatat64](version: c_int, at: c_int, path: Path, status: Status, flags: c_int) -> c_int {
        let target = Target::of(path);
        let result = real(version, at, target.path(), status, flags);
        as_device(result, status, target.device_number_at(at))
    }
    [statx](at: c_int, path: Path, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int {
        let target = Target::of(path);
        let result = real(at, target.path(), flags, mask, status);
        if let (0, Some(number)) = (result, target.device_number_at(at)) {
            let status = &mut *status;
            (status.stx_mode, status.stx_size) = (DEVICE_MODE as u16, 0);
            status.stx_rdev_major = libc::major(number);
            status.stx_rdev_minor = libc::minor(number);
        }
        result
    }
    [access eaccess euidaccess](path: Path, mode: c_int) -> c_int {
        real(Target::of(path).path(), mode)
    }
    [faccessat](at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int {
        real(at, Target::of(path).path(), mode, flags)
    }
    [getxattr lgetxattr](path: Path, name: Path, value: *mut c_void, size: usize) -> isize {
        real(Target::of(path).path(), name, value, size)
    }
    [readlink listxattr llistxattr](path: Path, into: *mut c_char, size: usize) -> isize {
        real(Target::of(path).path(), into, size)
    }
    [__readlink_chk](path: Path, into: *mut c_char, size: usize, room: usize) -> isize {
        real(Target::of(path).path(), into, size, room)
    }
    [readlinkat](at: c_int, path: Path, into: *mut c_char, size: usize) -> isize {
        real(at, Target::of(path).path(), into, size)
    }
    [__readlinkat_chk](at: c_int, path: Path, into: *mut c_char, size: usize, room: usize) -> isize {
        real(at, Target::of(path).path(), into, size, room)
    }
    [realpath](path: Path, into: *mut c_char) -> *mut c_char {
        let target = Target::of(path);
        target.resolved(real(target.path(), into))
    }
    [__realpath_chk](path: Path, into: *mut c_char, room: usize) -> *mut c_char {
        let target = Target::of(path);
        target.resolved(real(target.path(), into, room))
    }
    [canonicalize_file_name](path: Path) -> *mut c_char {
        let target = Target::of(path);
        target.resolved(real(target.path()))
    }
}
