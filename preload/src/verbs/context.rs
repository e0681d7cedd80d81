//! An open device. Each context has a NIC of its own.
//!
//! librdmacm never closes its contexts, so a `fork` child may have only inherited ones. An
//! inherited context keeps its address, and gets a new NIC when the child first uses it.

use super::abi::objects as raw;
use super::data_path::Object;
use super::device::Device;
use super::events::EventSources;
use super::reply::Result;
use crate::descriptors::internal::{inode, may_close, publish, redirect};
use crate::device::identity;
use crate::device::settings::open_nic;
use crate::runtime::per_process::{PerProcess, lock_takeover};
use bnxt_re_emulator::RunningNic;
use nix::libc;
use std::cell::UnsafeCell;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::sync::Arc;

/// What a program's `ibv_context *` points to.
#[repr(C)]
pub struct Context {
    pub raw: UnsafeCell<raw::Context>,
    pub device: &'static Device,
    /// In a `fork` child, this is the parent's NIC until [`Self::own`] is called.
    pub nic: PerProcess<RunningNic>,
    pub sources: PerProcess<Arc<EventSources>>,
}

impl Context {
    /// # Safety
    /// `raw` must be the `context` field of an object, which the result must not outlive.
    pub unsafe fn of<'a>(raw: *mut raw::Context) -> &'a Self {
        // SAFETY: that field always comes from `Self::raw`.
        unsafe { &*raw.cast() }
    }

    pub fn raw(&self) -> *mut raw::Context {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// The context of an object, or `None` for a null pointer.
    ///
    /// # Safety
    /// `object` must be null, or a live verbs object that starts with its context.
    pub unsafe fn of_object<'a, T>(object: *const T) -> Option<&'a Self> {
        // SAFETY: the caller's promise, and a context outlives its objects.
        unsafe { object.cast::<*mut raw::Context>().as_ref().map(|&raw| Self::of(raw)) }
    }

    /// Returns the context, after opening a new NIC for it if it is inherited.
    pub fn own(&self) -> Result<&Self> {
        if self.nic.own().is_none() {
            let _takeover = lock_takeover();
            if self.nic.own().is_none() {
                self.reopen()?;
            }
        }
        Ok(self)
    }

    /// Opens a new NIC for an inherited context. Only one thread may call this at a time.
    fn reopen(&self) -> Result<()> {
        let nic = start_nic(self.device)?;
        let (old, new) = (self.nic.events().as_fd(), nic.events().as_fd());
        // SAFETY: this library writes the field only here.
        let shown = unsafe { &mut (*self.raw.get()).async_fd };
        // A daemon may have closed that descriptor, and reused its number.
        match inode(*shown) == inode(old.as_raw_fd()) {
            true => redirect(*shown, new)?,
            false => *shown = publish(new.try_clone_to_owned()?).into_raw_fd(),
        }
        self.sources.set(Arc::default());
        self.nic.set(nic);
        Ok(())
    }
}

impl<Raw, Queues> Object<Raw, Queues> {
    pub fn context(&self) -> &Context {
        // SAFETY: the C struct of a CQ, an SRQ or a QP starts with its context, which outlives it.
        unsafe { Context::of(*self.raw.get().cast()) }
    }
}

/// As libibverbs does, this closes both descriptors whatever the program has done with them.
impl Drop for Context {
    fn drop(&mut self) {
        let raw::Context { cmd_fd, async_fd, .. } = *self.raw.get_mut();
        for shown in [cmd_fd, async_fd].into_iter().filter(|&shown| may_close(shown)) {
            // SAFETY: the descriptor is not an internal one.
            unsafe { libc::close(shown) };
        }
    }
}

pub fn start_nic(device: &Device) -> Result<RunningNic> {
    let nic = open_nic(device.index).inspect_err(|error| {
        // An errno cannot say what is wrong with a fabric.
        let message = format!("bnxt-re: cannot open {}: {error}\n", identity::name(device.index));
        let _ = nix::unistd::write(std::io::stderr(), message.as_bytes());
    })?;
    crate::runtime::signals::guard_copies();
    Ok(nic)
}
