//! Converts between Rust types and the codes that libibverbs and the kernel's ABI share.

use bnxt_re::{AttributeMask, Error, Path, QpAttributes, Result, Transport, WindowType};
use bnxt_re_emulator::{GID_ADVICE, Nic};
use bnxt_re_verbs::abi::attributes::QpAttr;
use bnxt_re_verbs::codes::invalid;
pub use bnxt_re_verbs::codes::{event_type, qp_type, state};

pub fn window_type(code: u32) -> Result<WindowType> {
    match code {
        1 => Ok(WindowType::One),
        2 => Ok(WindowType::Two),
        other => invalid("window type", other),
    }
}

pub fn transport(qp_type: u32) -> Result<Transport> {
    match qp_type {
        2 => Ok(Transport::Rc),
        4 => Ok(Transport::Ud),
        3 | 8..=10 | 0xff => Err(Error::Unsupported("QPs other than RC and UD")),
        other => invalid("QP type", other),
    }
}

layouts! {
    /// `ib_uverbs_ah_attr`. The other forms of an address are converted through this one.
    RawPath = 32 {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        _reserved_and_lid: [u8; 3], sl: u8, _path_bits_and_rate: [u8; 2], is_global: u8,
        port_num: u8, _reserved: u8,
    }
    /// `ib_uverbs_qp_attr`. The other forms of a QP's attributes are converted through this one.
    RawAttributes = 144 {
        mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, path: RawPath,
        _alternate: RawPath, _sizes: [u32; 5], pkey_index: u16, _alt_pkey_index: u16,
        en_sqd_async_notify: u8, _sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        _reserved: [u8; 7],
    }
}

impl RawPath {
    pub fn decode(&self) -> Result<Path> {
        if self.is_global == 0 {
            return Err(Error::Invalid(format!(
                "the address has no GID (is_global is 0){GID_ADVICE}"
            )));
        }
        if self.port_num != 1 {
            return invalid("port", self.port_num.into());
        }
        let &Self { flow_label, hop_limit, traffic_class, .. } = self;
        Ok(Path {
            gid: self.dgid.into(),
            lid: 0,
            source_index: Some(self.sgid_index),
            hop_limit,
            traffic_class,
            flow_label,
            // Linux accepts any value, and rdma-core 44's provider leaves a completion's SL unset.
            service_level: self.sl & 0xf,
        })
    }

    pub fn encode(path: Path) -> Self {
        let (dgid, sgid_index, sl) =
            (path.gid.octets(), path.emulated_source(), path.service_level);
        let rest = Self { dgid, sgid_index, sl, is_global: 1, port_num: 1, ..Self::default() };
        copy_fields!(path => Self { ..rest } flow_label hop_limit traffic_class)
    }
}

const PATH_MIG_STATE: u32 = 1 << 18;

impl RawAttributes {
    /// Decodes a `modify_qp`. `describe` returns the QP's transport and current attributes, and is
    /// called only if the mask has `PATH_MIG_STATE`.
    pub fn decode_change(
        &self,
        nic: &Nic,
        describe: impl FnOnce() -> Result<(Transport, QpAttributes)>,
    ) -> Result<QpAttributes> {
        let mut change = self.decode(self.mask & !PATH_MIG_STATE)?;
        change.path = change.path.map(|path| nic.resolve_path(path)).transpose()?;
        if self.mask & PATH_MIG_STATE != 0 {
            let (transport, now) = describe()?;
            change.check_migration_state(
                self.path_mig_state,
                transport,
                now.state.unwrap_or_default(),
            )?;
        }
        Ok(change)
    }

    /// Decodes the attributes in `mask`. The other fields may be uninitialised.
    fn decode(&self, mask: u32) -> Result<QpAttributes> {
        let mask = AttributeMask::decode(mask)?;
        let rest =
            copy_qp_fields!(self => QpAttr { rate_limit: 0 }).decode(mask - AttributeMask::AV)?;
        let path = mask.contains(AttributeMask::AV).then(|| self.path.decode()).transpose()?;
        Ok(QpAttributes { path, ..rest })
    }

    pub fn encode(attributes: &QpAttributes) -> Self {
        let (raw, mask) = (QpAttr::encode(attributes), attributes.mask().bits());
        let path = attributes.path.map(RawPath::encode).unwrap_or_default();
        copy_qp_fields!(raw => Self { mask, path })
    }
}
