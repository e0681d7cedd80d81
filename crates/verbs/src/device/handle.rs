//! The `ibv_device` list, and an `ibv_context` with its queries.

use crate::abi::attributes::{DeviceAttr, GidEntry, PortAttr};
use crate::abi::objects as raw;
use crate::library::{Library, created, status};
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_os::ForkGeneration;
use nix::errno::Errno;
use std::ffi::CStr;
use std::ptr::NonNull;

/// The machine's devices, as libibverbs lists them.
pub struct DeviceList {
    library: &'static Library,
    /// `None` if the kernel has no RDMA support loaded.
    list: Option<NonNull<*const raw::Device>>,
    count: usize,
}

impl DeviceList {
    pub fn get() -> Result<Self> {
        let (library, mut count) = (Library::get()?, 0);
        // SAFETY: the call only writes the count.
        let list = match created(|| unsafe { (library.ibv_get_device_list)(&mut count) }) {
            Err(Errno::ENOSYS) => None,
            list => Some(list.in_order_to("list the RDMA devices")?),
        };
        Ok(Self { library, list, count: count as usize })
    }

    pub fn devices(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list has `count` devices, which last as long as it does.
        let device = |list: NonNull<*const raw::Device>, index| unsafe { &*list.add(index).read() };
        (0..self.count)
            .filter_map(move |index| Some(Listed(device(self.list?, index), self.library)))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(list) = self.list {
            // SAFETY: it is freed once. A context keeps its own device.
            unsafe { (self.library.ibv_free_device_list)(list.as_ptr()) };
        }
    }
}

/// A device in a [`DeviceList`].
pub struct Listed<'a>(&'a raw::Device, &'static Library);

impl Listed<'_> {
    pub fn name(&self) -> String {
        CStr::from_bytes_until_nul(&self.0.name).unwrap_or_default().to_string_lossy().into()
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does too.
    pub fn has_ib_transport(&self) -> bool {
        self.0.transport_type == 0
    }

    pub fn open(&self) -> Result<Handle> {
        let Self(device, library) = *self;
        // SAFETY: the device is in a live list.
        let raw = created(|| unsafe { (library.ibv_open_device)(device) });
        let raw = raw.in_order_to(format_args!("open {} through /dev/infiniband", self.name()))?;
        Ok(Handle { library, raw, fork_generation: ForkGeneration::current() })
    }
}

/// An open `ibv_context`.
pub struct Handle {
    pub library: &'static Library,
    pub raw: NonNull<raw::Context>,
    pub fork_generation: ForkGeneration,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub fn query_device(&self) -> Result<DeviceAttr> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the context is open, and the call only fills in the struct.
        let code = unsafe { (self.library.ibv_query_device)(self.raw.as_ptr(), &mut attributes) };
        status(code).map(|()| attributes).in_order_to("query the device")
    }

    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        let mut attributes = PortAttr::default();
        // SAFETY: as in `query_device`.
        let code =
            unsafe { (self.library.ibv_query_port)(self.raw.as_ptr(), port, &mut attributes) };
        status(code).map(|()| attributes).in_order_to(format_args!("query port {port}"))
    }

    /// The GIDs of every port, whose tables have `slots` slots in all.
    pub fn query_gids(&self, slots: usize) -> Result<Vec<GidEntry>> {
        let (mut entries, size) = (vec![GidEntry::default(); slots.max(1)], size_of::<GidEntry>());
        let (query, room) = (self.library._ibv_query_gid_table, entries.len());
        // SAFETY: the context is open, and the call writes at most `room` entries of that size.
        let count = unsafe { query(self.raw.as_ptr(), entries.as_mut_ptr(), room, 0, size) };
        status(count.min(0) as i32).in_order_to("read the GID table")?;
        entries.truncate(count as usize);
        Ok(entries)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.fork_generation.is_inherited() {
            // SAFETY: it is closed once, and each object that was made from it has been dropped.
            unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) };
        }
    }
}
