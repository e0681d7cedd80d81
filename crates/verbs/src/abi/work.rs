//! Work requests and completions.

use super::objects::{Ah, Mr, Mw};
use std::ffi::c_void;

pub const SEND_INLINE: u32 = 8;
pub const MW_TYPE_1: u32 = 1;
pub const MW_TYPE_2: u32 = 2;

/// The `wr` union of `ibv_send_wr`. The opcode and the QP's type select the member.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Ud,
}

c_structs! {
    Sge = "struct ibv_sge" {
        addr: u64, length: u32, lkey: u32,
    }

    DataBuf = "struct ibv_data_buf" {
        addr: *const u8, length: usize,
    }

    Rdma = "typeof((struct ibv_send_wr){}.wr.rdma)" {
        remote_addr: u64, rkey: u32,
    }

    Atomic = "typeof((struct ibv_send_wr){}.wr.atomic)" {
        remote_addr: u64, compare_add: u64, swap: u64, rkey: u32,
    }

    Ud = "typeof((struct ibv_send_wr){}.wr.ud)" {
        ah: *const Ah, remote_qpn: u32, remote_qkey: u32,
    }

    BindInfo = "struct ibv_mw_bind_info" {
        mr: *const Mr, addr: u64, length: u64, mw_access_flags: u32,
    }

    BindMw = "typeof((struct ibv_send_wr){}.bind_mw)" {
        mw: *const Mw, rkey: u32, bind_info: BindInfo,
    }

    MwBind = "struct ibv_mw_bind" {
        wr_id: u64, send_flags: u32, bind_info: BindInfo,
    }

    SendWr = "struct ibv_send_wr" {
        wr_id: u64, next: *const SendWr, sg_list: *const Sge, num_sge: u32, opcode: u32,
        send_flags: u32, imm_data: u32, wr: Target, _xrc: u32, bind_mw: BindMw,
    }

    RecvWr = "struct ibv_recv_wr" {
        wr_id: u64, next: *const RecvWr, sg_list: *const Sge, num_sge: u32,
    }

    Wc = "struct ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }

    AsyncEvent = "struct ibv_async_event" {
        element: *const c_void, event_type: u32,
    }
}
