//! Converts between Rust types and the codes that libibverbs and the kernel's ABI share.

use bnxt_re::{
    Access, AsyncEvent, AttributeMask, Error, Mtu, Path, QpAttributes, QpNum, QpState, Result,
    Transport, WindowType,
};
use bnxt_re_emulator::{GID_ADVICE, Nic};

fn invalid<T>(what: &str, value: u32) -> Result<T> {
    Err(Error::Invalid(format!("there is no {what} {value:#x}")))
}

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

pub fn qp_type(transport: Transport) -> u32 {
    if transport == Transport::Rc { 2 } else { 4 }
}

pub fn state(code: u32) -> Result<QpState> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    [Reset, Init, Rtr, Rts, Sqd, Sqe, Error]
        .get(code as usize)
        .map_or_else(|| invalid("QP state", code), |&state| Ok(state))
}

/// The `ibv_event_type` of an event.
pub fn event_type(event: AsyncEvent) -> u32 {
    match event {
        AsyncEvent::CqError(_) => 0,
        AsyncEvent::QpRequestError(_) => 2,
        AsyncEvent::QpAccessError(_) => 3,
        AsyncEvent::CommunicationEstablished(_) => 4,
        AsyncEvent::SendQueueDrained(_) => 5,
        AsyncEvent::DeviceFatal => 8,
        AsyncEvent::PortActive => 9,
        AsyncEvent::PortDown => 10,
        AsyncEvent::SrqLimitReached(_) => 15,
        AsyncEvent::LastWqeReached(_) => 16,
        AsyncEvent::GidChange => 18,
        _ => 1,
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
            source_index: self.sgid_index,
            hop_limit,
            traffic_class,
            flow_label,
            // Linux accepts any value, and rdma-core 44's provider leaves a completion's SL unset.
            service_level: self.sl & 0xf,
        })
    }

    pub fn encode(path: Path) -> Self {
        let (dgid, sgid_index, sl) = (path.gid.octets(), path.source_index, path.service_level);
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
        let mtu = || {
            Mtu::ALL
                .get((self.path_mtu as usize).wrapping_sub(1))
                .map_or_else(|| invalid("MTU", self.path_mtu), |&mtu| Ok(mtu))
        };
        let all = QpAttributes {
            state: mask.contains(AttributeMask::STATE).then(|| state(self.qp_state)).transpose()?,
            current_state: mask
                .contains(AttributeMask::CUR_STATE)
                .then(|| state(self.cur_qp_state))
                .transpose()?,
            path: mask.contains(AttributeMask::AV).then(|| self.path.decode()).transpose()?,
            path_mtu: mask.contains(AttributeMask::PATH_MTU).then(mtu).transpose()?,
            // `masked` would branch on this value, which may be uninitialised.
            notify_drained: mask
                .contains(AttributeMask::EN_SQD_ASYNC_NOTIFY)
                .then_some(self.en_sqd_async_notify != 0),
            access: Some(Access::from_bits_truncate(self.qp_access_flags as u8)),
            pkey_index: Some(self.pkey_index),
            port: Some(self.port_num),
            qkey: Some(self.qkey),
            timeout: Some(self.timeout),
            retry_count: Some(self.retry_cnt),
            rnr_retry: Some(self.rnr_retry),
            rq_psn: Some(self.rq_psn),
            max_rd_atomic: Some(self.max_rd_atomic),
            min_rnr_timer: Some(self.min_rnr_timer),
            sq_psn: Some(self.sq_psn),
            max_dest_rd_atomic: Some(self.max_dest_rd_atomic),
            dest_qp: Some(QpNum(self.dest_qp_num)),
        };
        Ok(all.masked(mask))
    }

    pub fn encode(attributes: &QpAttributes) -> Self {
        let state = attributes.state.unwrap_or_default() as u32;
        Self {
            mask: attributes.mask().bits(),
            qp_state: state,
            cur_qp_state: state,
            path_mtu: attributes.path_mtu.unwrap_or_default() as u32,
            qkey: attributes.qkey.unwrap_or(0),
            rq_psn: attributes.rq_psn.unwrap_or(0),
            sq_psn: attributes.sq_psn.unwrap_or(0),
            dest_qp_num: attributes.dest_qp.unwrap_or_default().0,
            qp_access_flags: attributes.access.unwrap_or_default().bits().into(),
            path: attributes.path.map(RawPath::encode).unwrap_or_default(),
            pkey_index: attributes.pkey_index.unwrap_or(0),
            max_rd_atomic: attributes.max_rd_atomic.unwrap_or(0),
            max_dest_rd_atomic: attributes.max_dest_rd_atomic.unwrap_or(0),
            min_rnr_timer: attributes.min_rnr_timer.unwrap_or(0),
            port_num: attributes.port.unwrap_or(1),
            timeout: attributes.timeout.unwrap_or(0),
            retry_cnt: attributes.retry_count.unwrap_or(0),
            rnr_retry: attributes.rnr_retry.unwrap_or(0),
            ..Self::default()
        }
    }
}
