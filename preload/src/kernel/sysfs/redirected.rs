//! Opens the files of the tree that are not ordinary ones: devices, counters and empty GID slots.
#![allow(unsafe_code)]

use super::tree::Content;
use crate::descriptors::internal::publish;
use crate::device::settings::interface_state;
use crate::kernel::nodes;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::libc::{c_int, dev_t};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::ffi::CString;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};

/// The real location of a path that ends in the tree, or passes through it.
pub struct Redirected {
    /// The absolute path to pass to the kernel.
    pub path: CString,
    /// Whether the path ends in the tree.
    pub is_emulated: bool,
    pub(super) content: Option<&'static Content>,
}

fn file_with(line: &str) -> Result<OwnedFd, Errno> {
    let file = memfd_create(c"bnxt-re sysfs", MFdFlags::MFD_CLOEXEC)?;
    nix::sys::uio::pwrite(&file, line.as_bytes(), 0)?;
    Ok(file)
}

impl Redirected {
    pub fn device_number(&self) -> Option<dev_t> {
        if let Content::Device(file) = self.content? { Some(file.number()) } else { None }
    }

    /// Opens a special file. `None` means that the caller should open [`Self::path`] as usual.
    pub fn open(&self, flags: c_int) -> Option<Result<RawFd, Errno>> {
        let flags = OFlag::from_bits_retain(flags);
        if !self.is_emulated || flags.intersects(OFlag::O_PATH | OFlag::O_DIRECTORY) {
            return None;
        }
        let to_program = |file| publish(file).into_raw_fd();
        // Any `read` of an epoll descriptor fails with EINVAL, even one from inside libc.
        let unreadable = || Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(|epoll| epoll.0);
        let opened = match self.content {
            Some(Content::Device(file)) => {
                file.open().inspect(|&fd| nodes::set_device_number(fd, file.number()))
            }
            // Without this check root could write to the tree, which other runs share.
            None if flags.contains(OFlag::O_CREAT) => Err(Errno::EACCES),
            Some(_) if flags.intersects(OFlag::O_ACCMODE | OFlag::O_TRUNC) => Err(Errno::EACCES),
            Some(Content::Dynamic(device, file)) => {
                file.now(*device).and_then(|line| file_with(&line)).map(to_program)
            }
            Some(Content::OfAddress { device, empty, .. })
                if !interface_state(*device).has_address =>
            {
                empty.as_deref().map_or_else(unreadable, file_with).map(to_program)
            }
            Some(Content::Unreadable) => unreadable().map(to_program),
            _ => return None,
        };
        // A node cannot survive `exec`, so its descriptor is always close-on-exec.
        let survives_exec = !flags.contains(OFlag::O_CLOEXEC) && self.device_number().is_none();
        Some(opened.and_then(|opened| {
            // SAFETY: the descriptor has just been opened.
            let descriptor = unsafe { BorrowedFd::borrow_raw(opened) };
            fcntl(descriptor, FcntlArg::F_SETFL(flags & OFlag::O_NONBLOCK))?;
            let on_exec = if survives_exec { FdFlag::empty() } else { FdFlag::FD_CLOEXEC };
            fcntl(descriptor, FcntlArg::F_SETFD(on_exec))?;
            Ok(opened)
        }))
    }
}
