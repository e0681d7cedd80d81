//! librdmacm's functions.

use super::abi::{Channel, ConnParam, Event, Id};
use crate::abi::attributes::QpAttr;
use nix::libc::sockaddr;
use std::ffi::c_int;

library! {
    "librdmacm", "Install librdmacm1 on Debian, or librdmacm on Fedora";

    fn rdma_create_event_channel() -> *mut Channel;
    fn rdma_destroy_event_channel(*mut Channel);
    fn rdma_create_id(*mut Channel, *mut *mut Id, usize, u32) -> c_int;
    fn rdma_destroy_id(*mut Id) -> c_int;
    fn rdma_bind_addr(*mut Id, *const sockaddr) -> c_int;
    fn rdma_listen(*mut Id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut Id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut Id, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut Id, *mut QpAttr, *mut c_int) -> c_int;
    fn rdma_connect(*mut Id, *mut ConnParam) -> c_int;
    fn rdma_accept(*mut Id, *mut ConnParam) -> c_int;
    fn rdma_establish(*mut Id) -> c_int;
    fn rdma_reject(*mut Id, *const u8, u8) -> c_int;
    fn rdma_disconnect(*mut Id) -> c_int;
    fn rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
    fn rdma_ack_cm_event(*mut Event) -> c_int;
}
