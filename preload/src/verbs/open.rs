//! `ibv_open_device` and `ibv_close_device`.

use super::abi::objects as raw;
use super::context::{Context, start_nic};
use super::device::Device;
use super::events::EventSource;
use super::ownership::{free, to_program};
use super::reply::{NULL, Result};
use super::{cq, forks, qp, srq, wrapped_ops};
use crate::descriptors::internal::publish;
use crate::runtime::{leak_check, per_process::PerProcess};
use bnxt_re_backend::{COMPLETION_VECTORS, Subject};
use bnxt_re_diag::Checker;
use bnxt_re_emulator::hooks::Hooks;
use std::ffi::c_int;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::{AsFd, IntoRawFd};
use std::sync::Arc;

/// A `verbs_context`. The inline functions of `verbs.h` find it just before the `ibv_context`.
#[repr(C)]
struct Allocation {
    front: [u8; FRONT],
    context: Context,
}

const FRONT: usize = offset_of!(raw::ExtendedContext, context);
static_assertions::const_assert_eq!(offset_of!(Allocation, context), FRONT);

/// `functions` has the context's tables filled in.
pub fn open(
    device: Option<&'static Device>,
    functions: raw::ExtendedContext,
) -> Result<*mut Context> {
    let device = device.ok_or(NULL)?;
    let nic = start_nic(device)?;
    // Programs pass `cmd_fd` around, so it must be an open descriptor.
    let commands = publish(File::open("/dev/null")?.into());
    // `async_fd` is a duplicate, since a program that uses only librdmacm may close it by accident.
    let events = publish(nic.events().as_fd().try_clone_to_owned()?);
    let context = raw::Context {
        device: std::ptr::from_ref(device).cast(),
        ops: wrapped_ops::context(functions.context.ops),
        cmd_fd: commands.into_raw_fd(),
        async_fd: events.into_raw_fd(),
        num_comp_vectors: COMPLETION_VECTORS as i32,
        // `__VERBS_ABI_IS_EXTENDED`: a `verbs_context` precedes this struct.
        abi_compat: usize::MAX,
        ..Default::default()
    };
    let whole = raw::ExtendedContext { sz: size_of_val(&functions), context, ..functions };
    let (nic, sources) = (PerProcess::new(nic), PerProcess::new(Arc::default()));
    let context = Context { raw: whole.context.into(), device, nic, sources };
    // valgrind would report a leak: librdmacm never closes a context, and keeps an interior
    // pointer.
    let allocation = leak_check::retain(to_program(Allocation { front: [0; _], context }));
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
    // SAFETY: the caller's promise. Each source came from `to_program`, as its subject's type.
    unsafe {
        // A context that a `fork` child has not used still belongs to the parent.
        if (*context).nic.check_owner().is_err() {
            return 0;
        }
        forks::forget(context.cast());
        Checker::of(&(*context).nic).inspect(|checker| checker.closed());
        for (subject, EventSource { object, .. }) in (*context).sources.take_all() {
            match subject {
                Subject::Qp(_) => free(object.cast::<qp::QueuePair>()),
                Subject::Srq(_) => free(object.cast::<srq::SharedReceiveQueue>()),
                Subject::Cq(_) => free(object.cast::<cq::CompletionQueue>()),
            }
        }
        free(context.byte_sub(FRONT).cast::<Allocation>());
    }
    0
}
