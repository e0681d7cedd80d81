//! What a device says of itself, the same through sysfs, uverbs and libibverbs.

pub use bnxt_re::internals::control::device_name as name;

/// The node GUID, in host order. rdma_cm picks a device by it.
pub fn guid(device: usize) -> u64 {
    0x0200_00ff_fe00_0001 + device as u64
}

/// It is not a real firmware, and says so.
pub const FIRMWARE: &str = "0.0.0";

/// The length of the GID table. As on a card, the slots after the addresses are empty.
pub const GID_SLOTS: u32 = 8;

/// `device_cap_flags`: a current state in `modify_qp`, a system image GUID, RNR NAKs, windows
/// and windows of type 2B.
pub const DEVICE_CAPS: u32 = 1 << 7 | 1 << 11 | 1 << 12 | 1 << 17 | 1 << 24;
/// `atomic_cap`: atomic with the processor's own.
pub const ATOMIC_GLOBAL: u32 = 2;

/// `port_cap_flags`: a connection manager, and GIDs that are IP addresses.
pub const PORT_CAPS: u32 = 1 << 16 | 1 << 26;
const PORT_ACTIVE: u8 = 4;
const PHYSICAL_LINK_UP: u8 = 5;
pub const LINK_LAYER_ETHERNET: u8 = 2;
/// `flags`: every address needs a GID.
pub const PORT_GRH_REQUIRED: u8 = 1;
/// Four lanes of 25 Gb/s.
pub const WIDTH_4X: u8 = 2;
pub const SPEED_EDR: u8 = 32;
pub const DEFAULT_PKEY: u16 = 0xffff;

/// Fills the kernel's or libibverbs' struct of device attributes, whose fields have the same names.
macro_rules! device_attributes {
    ($type:ident { $($field:ident: $value:expr),* }, $profile:expr) => {{
        let profile = $profile;
        let limits = bnxt_re::Limits::of(profile);
        $type {
            $($field: $value,)*
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: bnxt_re::Profile::VENDOR_ID.into(),
            vendor_part_id: profile.part_id().into(),
            max_qp: limits.max_qp,
            max_qp_wr: limits.max_qp_wr,
            device_cap_flags: $crate::identity::DEVICE_CAPS,
            max_sge: limits.max_sge,
            max_sge_rd: limits.max_sge,
            max_cq: limits.max_cq,
            max_cqe: limits.max_cqe,
            max_mr: limits.max_keys,
            max_pd: limits.max_pd,
            max_qp_rd_atom: limits.max_rd_atomic,
            max_res_rd_atom: limits.max_rd_atomic * limits.max_qp,
            max_qp_init_rd_atom: limits.max_rd_atomic,
            atomic_cap: $crate::identity::ATOMIC_GLOBAL,
            max_mw: limits.max_keys,
            max_ah: limits.max_ah,
            max_srq: limits.max_srq,
            max_srq_wr: limits.max_srq_wr,
            max_srq_sge: limits.max_srq_sge,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }};
}
pub(crate) use device_attributes;

/// A port's state and its physical state: if it is not up, DOWN and Disabled.
pub fn port_states(is_up: bool) -> (u8, u8) {
    if is_up { (PORT_ACTIVE, PHYSICAL_LINK_UP) } else { (1, 3) }
}
