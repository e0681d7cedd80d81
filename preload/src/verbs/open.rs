//! `ibv_open_device` and `ibv_close_device`.

use super::abi::objects as raw;
use super::context::{Context, start_nic};
use super::device::Device;
use super::events::EventSource;
use super::ownership::{free, hand_over};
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

/// The header's inline functions find the extended operations just before a context.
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
    // Programs pass `cmd_fd` around, so it is a real descriptor, which leads nowhere.
    let commands = publish(File::open("/dev/null")?.into());
    // It is a copy, since a program that knows only librdmacm may close it unawares.
    let events = publish(nic.events().as_fd().try_clone_to_owned()?);
    let context = raw::Context {
        device: std::ptr::from_ref(device).cast(),
        ops: wrapped_ops::context(functions.context.ops),
        cmd_fd: commands.into_raw_fd(),
        async_fd: events.into_raw_fd(),
        num_comp_vectors: COMPLETION_VECTORS as i32,
        // This says that the extended operations are there.
        abi_compat: usize::MAX,
        ..Default::default()
    };
    let whole = raw::ExtendedContext { sz: size_of_val(&functions), context, ..functions };
    let (nic, sources) = (PerProcess::new(nic), PerProcess::new(Arc::default()));
    let context = Context { raw: whole.context.into(), device, nic, sources };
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
        Checker::of(&(*context).nic).inspect(|checker| checker.closed());
        for (subject, EventSource { object, .. }) in (*context).sources.take_all() {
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
