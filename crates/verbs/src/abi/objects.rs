//! The objects that a program holds, and their tables of functions.

use super::Function;
use nix::libc::{pthread_cond_t, pthread_mutex_t};
use std::ffi::c_void;

c_structs! {
    Device = "struct ibv_device" {
        _ops: [Function; 2], node_type: i32, transport_type: i32, name: [u8; 64],
        dev_name: [u8; 64], dev_path: [u8; 256], ibdev_path: [u8; 256],
    }

    Operations = "struct ibv_context_ops" {
        _compat_query_device: Function, _compat_query_port: Function, _memory: [Function; 5],
        alloc_mw: Function, bind_mw: Function, dealloc_mw: Function, _create_cq: Function,
        poll_cq: Function, req_notify_cq: Function, _queues: [Function; 7], post_srq_recv: Function,
        _qps: [Function; 4], post_send: Function, post_recv: Function, _rest: [Function; 5],
    }

    Context = "struct ibv_context" {
        device: *const Device, ops: Operations, cmd_fd: i32, async_fd: i32, num_comp_vectors: i32,
        mutex: pthread_mutex_t, abi_compat: usize,
    }

    /// The C struct grows at its front. This is its tail, from the first operation that is
    /// supported.
    ExtendedContext = "struct verbs_context" {
        query_port: Function, _offloads: [Function; 23], query_rt_values: Function,
        create_cq_ex: Function, _private: Function, query_device_ex: Function,
        _flows: [Function; 5], create_qp_ex: Function, _xrc: [Function; 5], sz: usize,
        context: Context,
    }

    Pd = "struct ibv_pd" {
        context: *mut Context, handle: u32,
    }

    Mr = "struct ibv_mr" {
        context: *mut Context, pd: *const Pd, addr: *mut u8, length: usize, handle: u32, lkey: u32,
        rkey: u32,
    }

    Mw = "struct ibv_mw" {
        context: *mut Context, pd: *const Pd, rkey: u32, handle: u32, r#type: u32,
    }

    Ah = "struct ibv_ah" {
        context: *mut Context, pd: *const Pd, handle: u32,
    }

    Channel = "struct ibv_comp_channel" {
        context: *mut Context, fd: i32, refcnt: i32,
    }

    Cq = "struct ibv_cq" {
        context: *mut Context, channel: *const Channel, cq_context: *mut c_void, handle: u32,
        cqe: i32, mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32,
        async_events_completed: u32,
    }

    ExtendedCq = "struct ibv_cq_ex" {
        base: Cq, comp_mask: u32, status: u32, wr_id: u64, start_poll: Function,
        next_poll: Function, end_poll: Function, read_opcode: Function, read_vendor_err: Function,
        read_byte_len: Function, read_imm_data: Function, read_qp_num: Function,
        read_src_qp: Function, read_wc_flags: Function, read_slid: Function, read_sl: Function,
        read_dlid_path_bits: Function, read_completion_ts: Function, _offloads: [Function; 3],
        read_completion_wallclock_ns: Function,
    }

    Srq = "struct ibv_srq" {
        context: *mut Context, srq_context: *mut c_void, pd: *const Pd, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    Qp = "struct ibv_qp" {
        context: *mut Context, qp_context: *mut c_void, pd: *const Pd, send_cq: *const Cq,
        recv_cq: *const Cq, srq: *const Srq, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    ExtendedQp = "struct ibv_qp_ex" {
        qp_base: Qp, comp_mask: u64, wr_id: u64, wr_flags: u32, wr_atomic_cmp_swp: Function,
        wr_atomic_fetch_add: Function, wr_bind_mw: Function, wr_local_inv: Function,
        wr_rdma_read: Function, wr_rdma_write: Function, wr_rdma_write_imm: Function,
        wr_send: Function, wr_send_imm: Function, wr_send_inv: Function, wr_send_tso: Function,
        wr_set_ud_addr: Function, wr_set_xrc_srqn: Function, wr_set_inline_data: Function,
        wr_set_inline_data_list: Function, wr_set_sge: Function, wr_set_sge_list: Function,
        wr_start: Function, wr_complete: Function, wr_abort: Function, wr_atomic_write: Function,
        wr_flush: Function,
    }
}
