//! The attribute structs of the create, modify and query verbs.

use super::objects::{Channel, Cq, Pd, Srq};
use std::ffi::c_void;

c_structs! {
    DeviceAttr = "struct ibv_device_attr" {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, _raw_and_multicast: [u32; 5], max_ah: u32, max_fmr: u32,
        max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }

    ExtendedDeviceAttr = "struct ibv_device_attr_ex" {
        orig_attr: DeviceAttr, comp_mask: u32, _paging: [u64; 3], completion_timestamp_mask: u64,
        hca_core_clock: u64, device_cap_flags_ex: u64, _offloads: [u32; 27], phys_port_cnt_ex: u32,
    }

    PortAttr = "struct ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        port_cap_flags2: u16, active_speed_ex: u32,
    }

    GidEntry = "struct ibv_gid_entry" {
        gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }

    Values = "struct ibv_values_ex" {
        comp_mask: u32, raw_clock: nix::libc::timespec,
    }

    GlobalRoute = "struct ibv_global_route" {
        dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }

    AhAttr = "struct ibv_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }

    MrInit = "struct ibv_mr_init_attr" {
        length: usize, access: u32, comp_mask: u64, iova: u64, addr: *mut u8, fd: i32,
        fd_offset: u64, dmah: *const c_void, buf: *const c_void,
    }

    CqInit = "struct ibv_cq_init_attr_ex" {
        cqe: u32, cq_context: *mut c_void, channel: *const Channel, comp_vector: u32, wc_flags: u64,
        comp_mask: u32, flags: u32, parent_domain: *const Pd,
    }

    SrqAttr = "struct ibv_srq_attr" {
        max_wr: u32, max_sge: u32, srq_limit: u32,
    }

    SrqInit = "struct ibv_srq_init_attr" {
        srq_context: *mut c_void, attr: SrqAttr,
    }

    QpCap = "struct ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }

    QpInit = "struct ibv_qp_init_attr" {
        qp_context: *mut c_void, send_cq: *const Cq, recv_cq: *const Cq, srq: *const Srq,
        cap: QpCap, qp_type: u32, sq_sig_all: i32,
    }

    ExtendedQpInit = "struct ibv_qp_init_attr_ex" {
        qp_context: *mut c_void, send_cq: *const Cq, recv_cq: *const Cq, srq: *const Srq,
        cap: QpCap, qp_type: u32, sq_sig_all: i32, comp_mask: u32, pd: *const Pd,
        xrcd: *const c_void, create_flags: u32, _offloads: [u64; 5], send_ops_flags: u64,
    }

    QpAttr = "struct ibv_qp_attr" {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpCap,
        ah_attr: AhAttr, alt_ah_attr: AhAttr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
}
