//! The device's attributes, which are the same through sysfs, uverbs and libibverbs.

pub use bnxt_re_backend::{GID_SLOTS, device_name as name};

/// The node GUID, in host order. librdmacm matches a route to a device by its GUID. It is
/// unique in a cluster.
pub fn guid(device: usize) -> u64 {
    let host = bnxt_re_backend::this_host().unwrap_or(0);
    0x0200_00ff_fe00_0001 + (host << 8 | device) as u64
}

/// A version that no real firmware has.
pub const FIRMWARE: &str = "0.0.0";

/// `device_cap_flags`: `CURR_QP_STATE_MOD`, `PORT_ACTIVE_EVENT`, `SYS_IMAGE_GUID`,
/// `RC_RNR_NAK_GEN`, `MEM_WINDOW`, `MEM_MGT_EXTENSIONS` and `MEM_WINDOW_TYPE_2B`.
pub const DEVICE_CAPS: u32 = 1 << 7 | 1 << 10 | 1 << 11 | 1 << 12 | 1 << 17 | 1 << 21 | 1 << 24;
/// `page_size_cap`: 4 KiB to 1 GiB.
pub const PAGE_SIZES: u64 = 0x7fff_f000;
/// `atomic_cap`: `IBV_ATOMIC_GLOB`, since atomics are also atomic with respect to the CPU's.
pub const ATOMIC_GLOBAL: u32 = 2;

/// `port_cap_flags`: `IBV_PORT_CM_SUP` and `IBV_PORT_IP_BASED_GIDS`.
pub const PORT_CAPS: u32 = 1 << 16 | 1 << 26;
/// `active_speed`: EDR, which is 25 Gb/s on each lane.
pub const SPEED_EDR: u8 = 32;
pub const DEFAULT_PKEY: u16 = 0xffff;

/// Fills the kernel's or libibverbs' struct of device attributes, whose fields have the same names.
macro_rules! device_attributes {
    ($type:ident { $($field:ident: $value:expr),* }, $profile:expr) => {{
        let profile = $profile;
        let limits = bnxt_re::Limits::of(profile);
        $type {
            $($field: $value,)*
            max_mr_size: bnxt_re_backend::MAX_REGION_BYTES,
            page_size_cap: $crate::device::identity::PAGE_SIZES,
            vendor_id: bnxt_re::Profile::VENDOR_ID.into(),
            vendor_part_id: profile.part_id().into(),
            max_qp: limits.max_qp,
            max_qp_wr: limits.max_qp_wr,
            device_cap_flags: $crate::device::identity::DEVICE_CAPS,
            max_sge: limits.max_sge,
            max_sge_rd: limits.max_sge,
            max_cq: limits.max_cq,
            max_cqe: limits.max_cqe,
            max_mr: limits.max_keys,
            max_pd: limits.max_pd,
            max_qp_rd_atom: limits.max_rd_atomic,
            max_qp_init_rd_atom: limits.max_rd_atomic,
            atomic_cap: $crate::device::identity::ATOMIC_GLOBAL,
            max_mw: limits.max_keys,
            max_ah: limits.max_ah,
            max_srq: limits.max_srq,
            max_srq_wr: limits.max_srq_wr,
            max_srq_sge: limits.max_srq_sge,
            max_pkeys: 1,
            local_ca_ack_delay: bnxt_re_cm::ACK_DELAY,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }};
}

/// As [`device_attributes`], for the attributes of a NIC's port.
macro_rules! port_attributes {
    ($type:ident { $($field:ident: $value:expr),* }, $nic:expr) => {{
        let (state, phys_state) = $crate::device::identity::port_states($nic.is_port_up());
        $type {
            $($field: $value,)*
            state: state.into(),
            phys_state,
            max_mtu: bnxt_re::Mtu::B4096 as _,
            active_mtu: $nic.mtu() as _,
            gid_tbl_len: $crate::device::identity::GID_SLOTS,
            port_cap_flags: $crate::device::identity::PORT_CAPS,
            max_msg_sz: bnxt_re::hw::MAX_MESSAGE,
            pkey_tbl_len: 1,
            max_vl_num: 4, // VL0 to VL7
            active_width: 2, // 4X
            active_speed: $crate::device::identity::SPEED_EDR,
            link_layer: 2, // Ethernet
            ..Default::default()
        }
    }};
}
pub(crate) use {device_attributes, port_attributes};

/// A port's state and its physical state: ACTIVE and LinkUp, or DOWN and Disabled.
pub fn port_states(is_up: bool) -> (u8, u8) {
    if is_up { (4, 5) } else { (1, 3) }
}
