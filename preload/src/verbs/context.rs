//! Devices, and the contexts that open them. Each context has a NIC of its own.

use super::abi::objects as raw;
use super::events::{Member, Members};
use super::reply::{NULL, Result, free, hand_over};
use super::{cq, data_path, exports, forks, qp, shielded, srq};
use crate::descriptors::internal::{inode, may_close, publish, redirect};
use crate::device::identity;
use crate::device::settings::{open_nic, settings};
use crate::runtime::leak_check;
use crate::runtime::per_process::PerProcess;
use bnxt_re_backend::Subject;
use bnxt_re_emulator::RunningNic;
use bnxt_re_emulator::hooks::Hooks;
use nix::libc;
use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::sync::{Arc, OnceLock};

#[repr(C)]
pub struct Device {
    raw: raw::Device,
    /// Other vendors' libraries look here to recognise their own devices.
    not_theirs: [usize; 32],
    pub index: usize,
}

// SAFETY: nothing changes a device, and its pointers are null.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// Text in a C array.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| if at + 1 < N { *text.as_bytes().get(at).unwrap_or(&0) } else { 0 })
}

impl Device {
    fn new(index: usize) -> Self {
        const NODE_CA: i32 = 1;
        let name = identity::name(index);
        let raw = raw::Device {
            node_type: NODE_CA,
            name: c_text(&name),
            dev_name: c_text(&format!("uverbs{index}")),
            dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
            ..Default::default()
        };
        Self { raw, not_theirs: [0; _], index }
    }

    pub fn name(&self) -> *const c_char {
        self.raw.name.as_ptr().cast()
    }
}

pub fn device_list(count: Option<&mut c_int>) -> Result<*mut *const Device> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    let devices = DEVICES.get_or_init(|| (0..settings().devices).map(Device::new).collect());
    // SAFETY: the call takes no pointers. Its zeros end the list.
    let list: *mut *const Device =
        unsafe { libc::calloc(devices.len() + 1, size_of::<&Device>()) }.cast();
    if list.is_null() {
        return Err(std::io::Error::last_os_error().into());
    }
    for (at, device) in devices.iter().enumerate() {
        // SAFETY: the list has room for it.
        unsafe { list.add(at).write(device) };
    }
    if let Some(count) = count {
        *count = devices.len() as c_int;
    }
    Ok(list)
}

/// What a program's `ibv_context *` points to.
#[repr(C)]
pub struct Context {
    raw: UnsafeCell<raw::Context>,
    pub device: &'static Device,
    /// A `fork` child has the parent's until it [needs its own](super::inherited).
    pub nic: PerProcess<RunningNic>,
    pub members: PerProcess<Arc<Members>>,
}

/// The header's inline functions find the extended operations just before a context.
#[repr(C)]
struct Allocation {
    front: [u8; FRONT],
    context: Context,
}

const FRONT: usize = offset_of!(raw::ExtendedContext, context);
static_assertions::const_assert_eq!(offset_of!(Allocation, context), FRONT);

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

    /// Gives an inherited context a NIC of this process's. Only one thread may call it at a time.
    pub fn reopen(&self) -> Result<()> {
        let nic = start_nic(self.device)?;
        let (old, new) = (self.nic.events().as_fd(), nic.events().as_fd());
        // SAFETY: we write the field only here.
        let shown = unsafe { &mut (*self.raw.get()).async_fd };
        // A daemon may have closed that descriptor, and reused its number.
        match inode(*shown) == inode(old.as_raw_fd()) {
            true => redirect(*shown, new)?,
            false => *shown = publish(new.try_clone_to_owned()?).into_raw_fd(),
        }
        self.members.set(Arc::default());
        self.nic.set(nic);
        Ok(())
    }
}

/// As libibverbs does, it closes the two numbers whatever the program has done with them.
impl Drop for Context {
    fn drop(&mut self) {
        let raw::Context { cmd_fd, async_fd, .. } = *self.raw.get_mut();
        for shown in [cmd_fd, async_fd].into_iter().filter(|&shown| may_close(shown)) {
            // SAFETY: it is none of our private descriptors.
            unsafe { libc::close(shown) };
        }
    }
}

fn operations() -> raw::Operations {
    raw::Operations {
        _compat_query_device: exports::ibv_query_device as _,
        _compat_query_port: exports::ibv_query_port as _,
        alloc_mw: exports::alloc_mw as _,
        bind_mw: exports::bind_mw as _,
        dealloc_mw: exports::dealloc_mw as _,
        poll_cq: data_path::poll_cq as _,
        req_notify_cq: exports::req_notify_cq as _,
        post_srq_recv: data_path::post_srq_recv as _,
        post_send: data_path::post_send as _,
        post_recv: data_path::post_recv as _,
        ..Default::default()
    }
}

fn start_nic(device: &Device) -> Result<RunningNic> {
    let nic = open_nic(device.index).inspect_err(|error| {
        // An errno cannot say what is wrong with a fabric.
        let message = format!("bnxt-re: cannot open {}: {error}\n", identity::name(device.index));
        let _ = nix::unistd::write(std::io::stderr(), message.as_bytes());
    })?;
    crate::runtime::signals::guard_copies();
    Ok(nic)
}

pub fn open(device: Option<&'static Device>) -> Result<*mut Context> {
    let device = device.ok_or(NULL)?;
    let nic = start_nic(device)?;
    // Programs pass `cmd_fd` around, so it is a real descriptor, which leads nowhere.
    let commands = publish(File::open("/dev/null")?.into());
    // It is a copy, since a program that knows only librdmacm may close it unawares.
    let events = publish(nic.events().as_fd().try_clone_to_owned()?);
    let whole = raw::ExtendedContext {
        query_port: exports::query_port as _,
        query_rt_values: exports::query_rt_values as _,
        create_cq_ex: exports::create_cq_ex as _,
        query_device_ex: exports::query_device_ex as _,
        create_qp_ex: exports::create_qp_ex as _,
        sz: size_of::<raw::ExtendedContext>(),
        context: raw::Context {
            device: std::ptr::from_ref(device).cast(),
            ops: shielded::context(operations()),
            cmd_fd: commands.into_raw_fd(),
            async_fd: events.into_raw_fd(),
            num_comp_vectors: cq::VECTORS as i32,
            // This says that the extended operations are there.
            abi_compat: usize::MAX,
            ..Default::default()
        },
        ..Default::default()
    };
    let (nic, members) = (PerProcess::new(nic), PerProcess::new(Arc::default()));
    let context = Context { raw: whole.context.into(), device, nic, members };
    // The program's pointer is into the middle, and librdmacm never closes its contexts.
    let allocation = leak_check::retain(hand_over(Allocation { front: [0; _], context }));
    // SAFETY: an allocation starts with room for the extended struct, ending in its context.
    unsafe {
        allocation.cast::<raw::ExtendedContext>().write(whole);
        let context = &raw mut (*allocation).context;
        forks::watch(context.cast());
        Ok(context)
    }
}

/// Also destroys the queues that the program has left, so that their peers see them go.
///
/// # Safety
/// Nobody may use the context or its objects again.
pub unsafe fn close(context: *mut Context) -> c_int {
    // SAFETY: the caller's promise. Each member came from `hand_over`, as its subject's type.
    unsafe {
        // In a `fork` child that has not used it, it is all the parent's.
        if (*context).nic.check_owner().is_err() {
            return 0;
        }
        forks::forget(context.cast());
        bnxt_re_diag::Checker::of(&(*context).nic).inspect(|checker| checker.closed());
        for (subject, Member { object, .. }) in (*context).members.take_all() {
            match subject {
                Subject::Qp(_) => free(object.cast::<qp::QueuePair>()),
                Subject::Srq(_) => free(object.cast::<srq::SharedQueue>()),
                Subject::Cq(_) => free(object.cast::<cq::CompletionQueue>()),
            }
        }
        free(context.byte_sub(FRONT).cast::<Allocation>());
    }
    0
}
