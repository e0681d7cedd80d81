//! The layouts of `rdma/ib_user_verbs.h` and `rdma/bnxt_re-abi.h`. Each request omits its leading
//! `response` address. A request of only a few integers has no type here.

use crate::device::codes::{RawAttributes, RawPath};

layouts! {
    /// The start of every command.
    Header = 8 {
        command: u32, in_words: u16, out_words: u16,
    }
    /// What follows the header of an extended command.
    ExtendedHeader = 16 {
        response: u64, provider_in_words: u16, provider_out_words: u16, _reserved: u32,
    }
    GetContextReply = 8 {
        async_fd: i32, num_comp_vectors: u32,
    }
    QueryDeviceReply = 176 {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, _hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, _max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, _max_ee_init_rd_atom: u32, atomic_cap: u32,
        _reliable_datagrams: [u32; 2], max_mw: u32, _raw_and_multicast: [u32; 5], max_ah: u32,
        _fast_regions: [u32; 2], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8, _reserved: u32,
    }
    QueryDeviceExtendedReply = 232 {
        base: QueryDeviceReply, _comp_mask: u32, response_length: u32, _paging_and_clock: [u64; 5],
        device_cap_flags_ex: u64,
    }
    QueryPortReply = 40 {
        port_cap_flags: u32, max_msg_sz: u32, _violations: [u32; 2], gid_tbl_len: u32,
        pkey_tbl_len: u16, _lids: [u16; 2], state: u8, max_mtu: u8, active_mtu: u8, _lmc: u8,
        max_vl_num: u8, _subnet: [u8; 3], active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, _reserved: u8,
    }
    RegisterRegion = 32 {
        start: u64, length: u64, hca_va: u64, pd: u32, access: u32,
    }
    AllocWindow = 8 {
        pd: u32, kind: u8, _reserved: [u8; 3],
    }
    CreateAh = 48 {
        _user_handle: u64, pd: u32, _reserved: u32, path: RawPath,
    }
    CreateCq = 24 {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, _reserved: u32,
    }
    CreateSrq = 24 {
        user_handle: u64, pd: u32, max_wr: u32, max_sge: u32, srq_limit: u32,
    }
    ModifySrq = 16 {
        srq: u32, attr_mask: u32, _max_wr: u32, srq_limit: u32,
    }
    QpSizes = 20 {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline: u32,
    }
    CreateQp = 48 {
        user_handle: u64, pd: u32, send_cq: u32, recv_cq: u32, srq: u32, sizes: QpSizes,
        sq_sig_all: u8, qp_type: u8, is_srq: u8, _reserved: u8,
    }
    CreateQpReply = 32 {
        handle: u32, number: u32, sizes: QpSizes, _reserved: u32,
    }
    QpPath = 32 {
        dgid: [u8; 16], flow_label: u32, _lid_and_reserved: [u16; 2], sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, _path_bits_and_rate: [u8; 2], is_global: u8, port_num: u8,
    }
    /// The fields that `MODIFY_QP` and the reply to `QUERY_QP` share. In the reply,
    /// `en_sqd_async_notify` is `sq_draining`.
    QpFields = 40 {
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, _alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, en_sqd_async_notify: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        _alternate: [u8; 2], sq_sig_all: u8, _reserved: u8,
    }
    ModifyQp = 112 {
        path: QpPath, _alternate: QpPath, qp: u32, attr_mask: u32, fields: QpFields,
    }
    QueryQpReply = 128 {
        path: QpPath, _alternate: QpPath, sizes: QpSizes, fields: QpFields, _reserved: u32,
    }
    AsyncEventRecord = 16 {
        element: u64, event_type: u32, _reserved: u32,
    }
    /// `bnxt_re_uctx_resp`: the driver-specific reply to `GET_CONTEXT`.
    ProviderContext = 48 {
        device: u32, max_qp: u32, page_size: u32, cqe_size: u32, max_cqe: u32, _reserved: u32,
        features: u64, chip: u32, _chip_high: u32, variable_wqes: u32, _padding: u32,
    }
    /// `bnxt_re_pd_resp`: the driver-specific reply to `ALLOC_PD`.
    ProviderPd = 16 {
        id: u32, doorbell_index: u32, doorbell_offset: u64,
    }
    /// `bnxt_re_qp_req`: the driver-specific part of `CREATE_QP`. Older providers stop after
    /// `handle`.
    ProviderQp = 40 {
        send_ring: u64, receive_ring: u64, handle: u64, _flags: u64, send_slots: u32,
        _table_entries: u32,
    }
}

/// Converts between an address in a QP command and one in any other.
macro_rules! copy_path {
    ($from:expr => $to:ident) => {
        copy_fields!($from => $to { ..Default::default() }
            dgid flow_label sgid_index hop_limit traffic_class sl is_global port_num)
    };
}

impl ModifyQp {
    pub fn attributes(&self) -> RawAttributes {
        let path = copy_path!(self.path => RawPath);
        copy_qp_fields!(self.fields => RawAttributes { path, mask: self.attr_mask })
    }
}

impl QueryQpReply {
    pub fn new(attributes: &RawAttributes, sizes: QpSizes, sq_sig_all: u8) -> Self {
        let fields = copy_qp_fields!(attributes => QpFields { sq_sig_all });
        Self { path: copy_path!(attributes.path => QpPath), sizes, fields, ..Self::default() }
    }
}
