//! The C entry points. A function that is not here needs no device, and stays with libibverbs.

use super::abi::attributes::{
    AhAttr, CqInit, DeviceAttr, ExtendedDeviceAttr, ExtendedQpInit, GidEntry, MrInit, PortAttr,
    QpAttr, QpInit, SrqAttr, SrqInit, Values,
};
use super::abi::objects::{self as raw, Ah, Mw};
use super::abi::work::{AsyncEvent, MwBind, Wc};
use super::ah::{self, HeaderArea};
use super::call::{CurrentCall, Origin, admit, destroy, origin};
use super::comp_channel::{self, Channel};
use super::context::Context;
use super::cq::{self, CompletionQueue};
use super::device::{self, Device};
use super::mr::{self, Buffer, Region, Registration};
use super::ownership::{free, to_program};
use super::pd::{self, Domain};
use super::qp::{self, QueuePair};
use super::reply::{Failure, Reply, missing_function, unsupported};
use super::srq::{self, SharedReceiveQueue};
use super::{async_events, data_path, mw, open, queries};
use crate::device::identity;
use crate::device::settings::settings;
use crate::elf::real_function::RealFunction;
use crate::loader::dlsym::libibverbs;
use crate::runtime::system_call::as_system_call;
use bnxt_re::Call;
use nix::errno::Errno;
use std::ffi::{c_char, c_int, c_void};

/// An opaque pointer.
type Any = *mut c_void;

/// Runs a verb's body, records any failure in the journal, and converts the result for C.
macro_rules! run_verb {
    ($name:ident($($argument:ident)*) -> $result:ty = $body:expr) => {{
        let current = CurrentCall::new(stringify!($name), origin!($($argument $argument)*));
        Reply::<$result>::reply($body, |failure| current.explain(failure))
    }};
}

/// Defines the functions of a context's operation tables. Each result goes through [`Reply`].
macro_rules! context_ops {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the program keeps the call's contract, which is all that the body needs.
            unsafe { as_system_call(|| run_verb!($name($($argument)*) -> $result = $body)) }
        }
    )*};
}

/// Exports a function. With the stock provider, the function forwards to the real libibverbs.
macro_rules! export {
    ($abi:literal $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $native:expr) => {
        #[allow(unused_unsafe)]
        #[unsafe(no_mangle)]
        pub unsafe extern $abi fn $name($($argument: $type),*) -> $result {
            static REAL: RealFunction = RealFunction::named(concat!(stringify!($name), "\0"));
            type Real = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: the real function has this signature. The program keeps the call's
            // contract, which is all that it or the body needs.
            unsafe {
                if !settings().stock {
                    return $native;
                }
                match REAL.get::<Real>(libibverbs) {
                    Some(real) => real($($argument),*),
                    None => missing_function(stringify!($name)),
                }
            }
        }
    };
}

/// As [`context_ops`], but exported.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        export!("C" $name($($argument: $type),*) -> $result =
            as_system_call(|| run_verb!($name($($argument)*) -> $result = $body)));
    )*};
}

// The only calls in which a thread can be cancelled, which unwinds it.
export!("C-unwind" ibv_get_async_event(context: *const Context, event: &mut AsyncEvent) -> c_int =
    async_events::get(context, event));
export!("C-unwind" ibv_get_cq_event(channel: *const Channel, cq: &mut Any, cq_context: &mut Any) -> c_int =
    comp_channel::get_event(channel, cq, cq_context));

fn refuse<T>() -> Result<T, Failure> {
    Err(unsupported("this call"))
}

context_ops! {
    fn query_port(context: &Context, port: u8, to: *mut PortAttr, size: usize) -> c_int = queries::port(context, port, to, size);
    fn query_device_ex(context: &Context, input: Option<&u32>, to: *mut ExtendedDeviceAttr, size: usize) -> c_int =
        queries::extended_device(context, input, to, size);
    fn query_rt_values(context: Any, values: &mut Values) -> c_int = queries::clock(values);
    fn create_cq_ex(context: &Context, init: &CqInit) -> *mut CompletionQueue = cq::create(context, init);
    fn req_notify_cq(cq: &CompletionQueue, solicited_only: c_int) -> c_int = cq.arm(solicited_only);
    fn create_qp_ex(context: Any, init: &mut ExtendedQpInit) -> *mut QueuePair = qp::create_extended(init);
    fn alloc_mw(pd: *mut Domain, kind: u32) -> *mut Mw = Domain::own(pd).and_then(|pd| mw::alloc(pd, kind));
    fn bind_mw(qp: &QueuePair, window: *mut Mw, how: &MwBind) -> c_int = mw::bind(qp, window, how);
    fn dealloc_mw(window: *mut Mw) -> c_int = destroy(window, Call::DeallocMw, mw::release);
}

/// The tables of a context, through which the header's inline functions call.
fn functions() -> raw::ExtendedContext {
    let ops = raw::Operations {
        _compat_query_device: ibv_query_device as _,
        _compat_query_port: ibv_query_port as _,
        alloc_mw: alloc_mw as _,
        bind_mw: bind_mw as _,
        dealloc_mw: dealloc_mw as _,
        poll_cq: data_path::poll_cq as _,
        req_notify_cq: req_notify_cq as _,
        post_srq_recv: data_path::post_srq_recv as _,
        post_send: data_path::post_send as _,
        post_recv: data_path::post_recv as _,
        ..Default::default()
    };
    raw::ExtendedContext {
        query_port: query_port as _,
        query_rt_values: query_rt_values as _,
        create_cq_ex: create_cq_ex as _,
        query_device_ex: query_device_ex as _,
        create_qp_ex: create_qp_ex as _,
        context: raw::Context { ops, ..Default::default() },
        ..Default::default()
    }
}

// Devices.
exports! {
    fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *const Device = device::device_list(count);
    fn ibv_free_device_list(list: Any) -> () = nix::libc::free(list);
    fn ibv_get_device_name(device: &Device) -> *const c_char = device.name();
    fn ibv_get_device_guid(device: &Device) -> u64 = identity::guid(device.index).to_be();
    fn ibv_get_device_index(device: &Device) -> c_int = device.kernel_index as c_int;
    fn ibv_open_device(device: Option<&'static Device>) -> *mut Context = open::open(device, functions());
    fn ibv_close_device(context: *mut Context) -> c_int = open::close(context);
    fn ibv_ack_async_event(event: &AsyncEvent) -> () = async_events::acknowledge(event);
    // No page is pinned, so a fork needs no preparation: the status is IBV_FORK_UNNEEDED.
    fn ibv_fork_init() -> c_int = 0;
    fn ibv_is_fork_initialized() -> c_int = 2;
}

// Queries.
exports! {
    fn ibv_query_device(context: &Context, to: *mut DeviceAttr) -> c_int = queries::device(context).map(|attr| to.write(attr));
    fn ibv_query_port(context: &Context, port: u8, to: *mut PortAttr) -> c_int = queries::port(context, port, to, queries::OLDEST_PORT_ATTR);
    fn ibv_query_port_speed(context: Any, port: u32, speed: &mut u64) -> c_int = queries::port_speed(port, speed);
    fn ibv_query_pkey(context: Any, port: u8, index: c_int, pkey: &mut u16) -> c_int = queries::pkey(port, index, pkey);
    fn ibv_get_pkey_index(context: Any, port: u8, pkey: u16) -> c_int = queries::pkey_index(port, pkey);
    fn ibv_query_gid(context: &Context, port: u8, index: u32, gid: &mut [u8; 16]) -> c_int = queries::gid(context, port, index, gid);
    fn ibv_query_gid_type(context: &Context, port: u8, index: u32, kind: &mut u32) -> c_int = queries::gid_type(context, port, index, kind);
    fn _ibv_query_gid_ex(context: &Context, port: u32, index: u32, to: *mut GidEntry, flags: u32, size: usize) -> c_int =
        queries::gid_entry(context, port, index, to, flags, size);
    fn _ibv_query_gid_table(context: &Context, to: *mut GidEntry, room: usize, flags: u32, size: usize) -> isize =
        queries::gid_table(context, to, room, flags, size);
}

// Memory.
exports! {
    fn ibv_alloc_pd(context: &Context) -> *mut Domain = context.own().and_then(Domain::new).map(to_program);
    fn ibv_dealloc_pd(pd: *mut Domain) -> c_int =
        admit(pd, Call::DeallocPd).and_then(|()| pd::dealloc(pd));
    fn ibv_reg_mr(pd: *mut Domain, addr: *mut u8, length: usize, access: u32) -> *mut Region =
        Registration { addr, length, iova: addr as u64, access }.of_memory(pd);
    fn ibv_reg_mr_iova(pd: *mut Domain, addr: *mut u8, length: usize, iova: u64, access: u32) -> *mut Region =
        Registration { addr, length, iova, access }.of_memory(pd);
    fn ibv_reg_mr_iova2(pd: *mut Domain, addr: *mut u8, length: usize, iova: u64, access: u32) -> *mut Region =
        Registration { addr, length, iova, access }.of_memory(pd);
    fn ibv_reg_mr_ex(pd: *mut Domain, init: &MrInit) -> *mut Region = Domain::own(pd).and_then(|_| mr::reg_mr_ex(pd, init));
    fn ibv_rereg_mr(region: *mut Region, changes: u32, pd: *mut Domain, at: *mut u8, length: usize, access: u32) -> c_int =
        mr::rereg_mr(region, changes, pd, at, length, access);
    fn ibv_dereg_mr(region: *mut Region) -> c_int = destroy(region, Call::DeregMr, mr::release);
    fn ibv_alloc_buf(pd: *mut Domain, length: usize, buffer: &mut *mut Buffer) -> *mut u8 = Domain::own(pd).and_then(|pd| mr::alloc_buf(pd, length, buffer));
    fn ibv_reg_buf_mr(pd: *mut Domain, buffer: *const Buffer, addr: *mut u8, length: usize, access: u32) -> *mut Region =
        Registration { addr, length, iova: addr as u64, access }.of_buffer(pd, buffer);
    fn ibv_free_buf(buffer: *mut Buffer) -> () = free(buffer);
    fn ibv_export_buf_dmabuf_fd(_buffer: Any) -> c_int = Err::<c_int, _>(Failure::from(Errno::ENODATA));
}

// Queues.
exports! {
    fn ibv_create_comp_channel(context: &Context) -> *mut Channel = comp_channel::create(context);
    fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int = comp_channel::destroy(channel);
    fn ibv_ack_cq_events(cq: &CompletionQueue, count: u32) -> () = cq.acknowledge(count);
    fn ibv_create_cq(context: &Context, cqe: u32, cq_context: Any, channel: *const raw::Channel, comp_vector: u32) -> *mut CompletionQueue =
        cq::create(context, &CqInit { cqe, cq_context, channel, comp_vector, ..CqInit::default() });
    fn ibv_resize_cq(cq: &CompletionQueue, capacity: c_int) -> c_int = cq.resize(capacity);
    fn ibv_destroy_cq(cq: *mut CompletionQueue) -> c_int = destroy(cq, Call::DestroyCq, CompletionQueue::release);
    fn ibv_create_srq(pd: *mut Domain, init: &mut SrqInit) -> *mut SharedReceiveQueue = Domain::own(pd).and_then(|pd| srq::create(pd, init));
    fn ibv_modify_srq(srq: &SharedReceiveQueue, attr: &SrqAttr, mask: u32) -> c_int = srq.modify(attr, mask);
    fn ibv_query_srq(srq: &SharedReceiveQueue, attr: &mut SrqAttr) -> c_int =
        admit(srq, Call::QuerySrq).and_then(|()| srq.query(attr));
    fn ibv_destroy_srq(srq: *mut SharedReceiveQueue) -> c_int = destroy(srq, Call::DestroySrq, SharedReceiveQueue::release);
    fn ibv_create_qp(pd: *mut Domain, init: &mut QpInit) -> *mut QueuePair = Domain::own(pd).and_then(|pd| qp::create(pd, init, None));
    fn ibv_modify_qp(qp: &QueuePair, attr: &QpAttr, mask: u32) -> c_int = qp.modify(attr, mask);
    fn ibv_query_qp(qp: &QueuePair, attr: &mut QpAttr, mask: u32, init: Option<&mut QpInit>) -> c_int =
        admit(qp, Call::QueryQp).and_then(|()| qp.query(attr, mask, init));
    fn ibv_qp_to_qp_ex(qp: &QueuePair) -> *const QueuePair = qp.extended();
    // A WRITE's last word lands last, but the rest is in no promised order.
    fn ibv_query_qp_data_in_order(qp: Any, _opcode: u32, _flags: u32) -> c_int = 0;
    fn ibv_destroy_qp(qp: *mut QueuePair) -> c_int = destroy(qp, Call::DestroyQp, QueuePair::release);
}

// Addresses.
exports! {
    fn ibv_create_ah(pd: *mut Domain, attr: &AhAttr) -> *mut Ah = Domain::own(pd).and_then(|pd| ah::create(pd, attr));
    fn ibv_init_ah_from_wc(context: &Context, port: u8, wc: &Wc, area: Option<&HeaderArea>, to: *mut AhAttr) -> c_int =
        ah::to_sender(context, port, wc, area).map(|attr| { to.write(attr); 0 });
    fn ibv_create_ah_from_wc(pd: *mut Domain, wc: &Wc, area: Option<&HeaderArea>, port: u8) -> *mut Ah =
        Domain::own(pd).and_then(|pd| ah::to_sender(pd.context(), port, wc, area).and_then(|attr| ah::create(pd, &attr)));
    fn ibv_destroy_ah(ah: *mut Ah) -> c_int = destroy(ah, Call::DestroyAh, ah::release);
    fn ibv_resolve_eth_l2_from_gid(context: &Context, attr: &AhAttr, mac: &mut [u8; 6], vlan: Option<&mut u16>) -> c_int =
        ah::resolve_mac(context, attr, mac, vlan);
}

// What the device lacks.
exports! {
    fn ibv_attach_mcast(qp: Any, _gid: Any, _lid: u16) -> c_int = refuse::<()>();
    fn ibv_detach_mcast(qp: Any, _gid: Any, _lid: u16) -> c_int = refuse::<()>();
    fn ibv_query_ece(qp: Any, _ece: Any) -> c_int = refuse::<()>();
    fn ibv_set_ece(qp: Any, _ece: Any) -> c_int = refuse::<()>();
    fn ibv_import_device(_descriptor: c_int) -> Any = refuse::<Any>();
    fn ibv_import_pd(context: Any, _handle: u32) -> Any = refuse::<Any>();
    fn ibv_import_mr(pd: Any, _handle: u32) -> Any = refuse::<Any>();
    fn ibv_import_dm(context: Any, _handle: u32) -> Any = refuse::<Any>();
    fn ibv_unimport_pd(pd: Any) -> () = ();
    fn ibv_unimport_mr(_region: Any) -> () = ();
    fn ibv_unimport_dm(_memory: Any) -> () = ();
    fn ibv_reg_dmabuf_mr(pd: Any, _offset: u64, _length: usize, _iova: u64, _descriptor: c_int, _access: u32) -> Any =
        refuse::<Any>();
    fn ibv_dm_export_dmabuf_fd(_memory: Any) -> c_int = refuse::<c_int>();
    fn ibv_alloc_dmah(context: Any, _attr: Any) -> Any = refuse::<Any>();
    fn ibv_dealloc_dmah(_handle: Any) -> c_int = refuse::<()>();
    fn _ibv_query_comp_cntr_caps(context: Any, caps: *mut u8, size: usize) -> c_int = { caps.write_bytes(0, size); refuse::<()>() };
    fn ibv_create_comp_cntr(context: Any, _attr: Any) -> Any = refuse::<Any>();
    fn ibv_destroy_comp_cntr(_counter: Any) -> c_int = refuse::<()>();
    fn ibv_qp_attach_comp_cntr(qp: Any, _counter: Any, _attr: Any) -> c_int = refuse::<()>();
    fn ibv_set_comp_cntr(_counter: Any, _value: u64) -> c_int = refuse::<()>();
    fn ibv_set_err_comp_cntr(_counter: Any, _value: u64) -> c_int = refuse::<()>();
    fn ibv_inc_comp_cntr(_counter: Any, _amount: u64) -> c_int = refuse::<()>();
    fn ibv_inc_err_comp_cntr(_counter: Any, _amount: u64) -> c_int = refuse::<()>();
    fn ibv_read_comp_cntr(_counter: Any, _value: Any) -> c_int = refuse::<()>();
    fn ibv_read_err_comp_cntr(_counter: Any, _value: Any) -> c_int = refuse::<()>();
}
