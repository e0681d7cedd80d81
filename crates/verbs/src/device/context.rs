//! An open device.

use super::handle::{DeviceList, Handle};
use super::port::{GidChoice, Port, PortInfo, is_active};
use crate::abi::attributes::DeviceAttr;
use crate::abi::work::{MW_TYPE_1, MW_TYPE_2};
use crate::abi::{Function, objects as raw};
use crate::library::{Library, created, set_nonblocking, status};
use bnxt_re_backend::{Atomicity, Error, Features, Limits, Result};
use bnxt_re_driver::hw::MAX_MESSAGE;
use nix::errno::Errno;
use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A device, opened on one of its ports.
pub struct Context {
    handle: Handle,
    name: String,
    attributes: DeviceAttr,
    port: Port,
    has_windows: OnceLock<bool>,
}

impl Context {
    /// Opens the device of this name, on the port of this number or else the first that is active.
    pub fn open(name: &str, port: Option<u8>, gid: GidChoice) -> Result<Arc<Self>> {
        let list = DeviceList::get()?;
        let Some(device) = list.devices().find(|device| device.name() == name) else {
            let available = list.devices().map(|device| device.name()).collect();
            return Err(Error::NoSuchDevice { name: name.into(), available });
        };
        if !device.has_ib_transport() {
            return Err(Error::Unsupported(
                "RoCE or InfiniBand: it has another transport, such as iWARP or EFA",
            ));
        }
        let handle = device.open()?;
        let attributes = handle.query_device()?;
        let port = Port::choose(name, PortInfo::all(&handle, &attributes)?, port, gid)?;
        let context =
            Self { handle, name: name.into(), attributes, port, has_windows: OnceLock::new() };
        set_nonblocking(context.event_descriptor())?;
        Ok(Arc::new(context))
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The port that it was opened on.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether that port is active now.
    pub fn is_port_up(&self) -> bool {
        self.handle.query_port(self.port.info().number).is_ok_and(|port| is_active(&port))
    }

    /// Its limits. Verbs has no query for `max_inline`, so that is 0: see [`crate::max_inline`].
    pub fn limits(&self) -> Limits {
        let (device, mut limits) = (&self.attributes, Limits::default());
        limits.max_qp = device.max_qp;
        limits.max_qp_wr = device.max_qp_wr;
        limits.max_sge = device.max_sge;
        limits.max_rd_atomic = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        limits.max_message = self.port.info().max_message.min(MAX_MESSAGE);
        limits.max_cq = device.max_cq;
        limits.max_cqe = device.max_cqe;
        limits.max_srq = device.max_srq;
        limits.max_srq_wr = device.max_srq_wr;
        limits.max_srq_sge = device.max_srq_sge;
        limits.max_pd = device.max_pd;
        limits.max_keys = device.max_mr;
        limits.max_ah = device.max_ah;
        limits
    }

    /// What both the device and its provider can do.
    pub fn features(&self) -> Features {
        const MEM_WINDOW: u32 = 1 << 17;
        const MEM_WINDOW_TYPE_2: u32 = 1 << 23 | 1 << 24;
        let flags = self.attributes.device_cap_flags;
        let mut features = Features::default();
        features.atomics = match self.attributes.atomic_cap {
            0 => Atomicity::None,
            1 => Atomicity::Device,
            _ => Atomicity::Global,
        };
        let kind = if flags & MEM_WINDOW != 0 { MW_TYPE_1 } else { MW_TYPE_2 };
        let has_windows = self.attributes.max_mw != 0 && self.provider_has_windows(kind);
        features.windows_1 = has_windows && flags & MEM_WINDOW != 0;
        features.windows_2 = has_windows && flags & MEM_WINDOW_TYPE_2 != 0;
        features
    }

    /// libibverbs fills the slot of a function that a provider lacks with one that fails, so only a
    /// call can tell.
    fn provider_has_windows(&self, kind: u32) -> bool {
        type Alloc = unsafe extern "C" fn(*mut raw::Pd, u32) -> *mut raw::Mw;
        type Dealloc = unsafe extern "C" fn(*mut raw::Mw) -> c_int;
        let (library, ops) = (self.library(), self.operations());
        // SAFETY: the context is open, the slots have these types, and each object is freed once.
        let probe = || unsafe {
            let pd = created(|| (library.ibv_alloc_pd)(self.raw()))?.as_ptr();
            let window = created(|| transmute::<Function, Alloc>(ops.alloc_mw)(pd, kind))
                .map(|window| transmute::<Function, Dealloc>(ops.dealloc_mw)(window.as_ptr()));
            (library.ibv_dealloc_pd)(pd);
            window
        };
        let is_missing = || !self.is_inherited() && probe() == Err(Errno::EOPNOTSUPP);
        *self.has_windows.get_or_init(|| !ops.alloc_mw.is_null() && !is_missing())
    }

    /// The largest `retry_cnt` at which the device gives up. Soft-RoCE takes 7 to mean for ever, as only
    /// `rnr_retry` should, and would never report a dead peer.
    pub(crate) fn max_retry_count(&self) -> u8 {
        const SOFT_ROCE: u32 = 0xff_ffff;
        if self.attributes.vendor_id == SOFT_ROCE { 6 } else { 7 }
    }

    /// Fails in a `fork` child, whose calls would act on its parent's objects.
    pub fn check_owner(&self) -> Result<()> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// Whether a call that destroys an object has stopped its use of memory. Once the device has been
    /// removed, which stops everything, all calls give EIO. A firmware error can give that for one call.
    pub(crate) fn is_destroyed(&self, code: c_int) -> bool {
        let is_removed = || {
            self.handle
                .query_port(self.port.info().number)
                .is_err_and(|it| it.errno() == Errno::EIO as i32)
        };
        match status(code) {
            Err(Errno::EIO) => is_removed(),
            outcome => outcome.is_ok(),
        }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.fork_generation.is_inherited()
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.handle.library
    }

    pub(crate) fn raw(&self) -> *mut raw::Context {
        self.handle.raw.as_ptr()
    }

    /// The provider's functions, which the header's inline functions call.
    pub(crate) fn operations(&self) -> raw::Operations {
        // SAFETY: the context is open, and the table does not change.
        unsafe { (*self.raw()).ops }
    }

    /// A number for a new object. A provider's own handles need not differ between devices.
    pub(crate) fn next_id() -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        NEXT.fetch_add(1, Relaxed)
    }
}
