//! libibverbs' functions, and the errors that they report.

use crate::abi::attributes::{
    AhAttr, DeviceAttr, GidEntry, PortAttr, QpAttr, QpInit, SrqAttr, SrqInit,
};
use crate::abi::objects::{Ah, Channel, Context, Cq, Device, Mr, Pd, Qp, Srq};
use crate::abi::work::AsyncEvent;
use bnxt_re_backend::{Error, OsContext, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::ffi::{c_int, c_uint, c_void};
use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

/// Declares `Library`, with the functions of a shared library and how to install that.
macro_rules! library {
    ($file:literal, $advice:literal; $(fn $name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's constructors only set up its own state, and each function
                // has the type that its header declares.
                unsafe {
                    let loaded = libloading::Library::new(concat!($file, ".so.1"))?;
                    Ok(Self { $($name: *loaded.get(stringify!($name).as_bytes())?,)* _loaded: loaded })
                }
            }

            /// Loads the library, which then stays loaded.
            pub fn get() -> bnxt_re_backend::Result<&'static Self> {
                static LOADED: std::sync::OnceLock<Result<Library, String>> = std::sync::OnceLock::new();
                let loaded = LOADED.get_or_init(|| Self::load().map_err(|error| error.to_string()));
                loaded.as_ref().map_err(|reason| $crate::library::missing($file, reason, $advice))
            }
        }
    };
}

library! {
    "libibverbs",
    "Install rdma-core 32 or later: libibverbs1 and ibverbs-providers on Debian, or libibverbs on Fedora";

    fn ibv_get_device_list(*mut c_int) -> *mut *const Device;
    fn ibv_free_device_list(*mut *const Device);
    fn ibv_open_device(*const Device) -> *mut Context;
    fn ibv_close_device(*mut Context) -> c_int;
    fn ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    fn ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    fn _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
    fn ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    fn ibv_ack_async_event(*mut AsyncEvent);
    fn ibv_alloc_pd(*mut Context) -> *mut Pd;
    fn ibv_dealloc_pd(*mut Pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut Pd, *mut u8, usize, u64, c_uint) -> *mut Mr;
    fn ibv_dereg_mr(*mut Mr) -> c_int;
    fn ibv_create_ah(*mut Pd, *mut AhAttr) -> *mut Ah;
    fn ibv_destroy_ah(*mut Ah) -> c_int;
    fn ibv_create_comp_channel(*mut Context) -> *mut Channel;
    fn ibv_destroy_comp_channel(*mut Channel) -> c_int;
    fn ibv_create_cq(*mut Context, c_int, *mut c_void, *mut Channel, c_int) -> *mut Cq;
    fn ibv_resize_cq(*mut Cq, c_int) -> c_int;
    fn ibv_destroy_cq(*mut Cq) -> c_int;
    fn ibv_get_cq_event(*mut Channel, *mut *mut Cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut Cq, c_uint);
    fn ibv_create_srq(*mut Pd, *mut SrqInit) -> *mut Srq;
    fn ibv_modify_srq(*mut Srq, *mut SrqAttr, c_int) -> c_int;
    fn ibv_query_srq(*mut Srq, *mut SrqAttr) -> c_int;
    fn ibv_destroy_srq(*mut Srq) -> c_int;
    fn ibv_create_qp(*mut Pd, *mut QpInit) -> *mut Qp;
    fn ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    fn ibv_query_qp(*mut Qp, *mut QpAttr, c_int, *mut QpInit) -> c_int;
    fn ibv_destroy_qp(*mut Qp) -> c_int;
}

/// The error for a library that cannot be loaded.
pub fn missing(file: &str, reason: &str, advice: &str) -> Error {
    let error = io::Error::new(io::ErrorKind::NotFound, format!("{reason}. {advice}"));
    Error::Os { action: format!("load {file}"), error }
}

/// The result of a call that returns 0 or an `errno`. Some providers negate it, and others return
/// -1 and set `errno`.
pub fn status(code: c_int) -> nix::Result<()> {
    match code {
        0 => Ok(()),
        -1 if Errno::last_raw() != 0 => Err(Errno::last()),
        _ => Err(Errno::from_raw(code.saturating_abs())),
    }
}

/// Runs a call that returns an object, or null with `errno` set. Some providers leave `errno` alone
/// when they refuse an argument.
pub fn created<T>(call: impl FnOnce() -> *mut T) -> nix::Result<NonNull<T>> {
    Errno::EINVAL.set();
    NonNull::new(call()).ok_or_else(Errno::last)
}

/// The error of a call that pins memory. ENOMEM there usually comes from the limit on locked memory.
pub fn pinning<T>(result: nix::Result<T>, action: impl Display) -> Result<T> {
    let is_short = matches!(result, Err(Errno::ENOMEM | Errno::EPERM));
    match is_short.then(|| getrlimit(Resource::RLIMIT_MEMLOCK)) {
        Some(Ok((limit, _))) if limit != RLIM_INFINITY => {
            let limit = limit / 1024;
            result.in_order_to(format_args!(
                "{action} within the {limit} KiB of locked memory that `ulimit -l` allows"
            ))
        }
        _ => result.in_order_to(action),
    }
}

/// Makes the calls that read events from this descriptor fail with EAGAIN when there are none.
pub fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    let outcome = fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
    outcome.map(drop).in_order_to("set up a queue of events")
}
