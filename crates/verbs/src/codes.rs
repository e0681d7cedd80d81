//! Converts between Rust types and the codes and attribute structs of libibverbs.

use crate::abi::attributes::{AhAttr, GlobalRoute, QpAttr, QpCap};
use bnxt_re_backend::{
    Access, AsyncEvent, AttributeMask, Capabilities, CqId, Error, Gid, Mtu, Path, QpAttributes,
    QpNum, QpState, Result, SrqId, Status, Transport,
};

/// The error for a code that means nothing.
pub fn invalid<T>(what: &str, value: u32) -> Result<T> {
    Err(Error::Invalid(format!("there is no {what} {value:#x}")))
}

/// The `ibv_qp_type` of a transport.
pub fn qp_type(transport: Transport) -> u32 {
    if transport == Transport::Rc { 2 } else { 4 }
}

/// Decodes an `ibv_qp_state`.
pub fn state(code: u32) -> Result<QpState> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    [Reset, Init, Rtr, Rts, Sqd, Sqe, Error]
        .get(code as usize)
        .map_or_else(|| invalid("QP state", code), |&state| Ok(state))
}

pub(crate) fn mtu(code: u32) -> Result<Mtu> {
    Mtu::ALL.into_iter().find(|&mtu| mtu as u32 == code).map_or_else(|| invalid("MTU", code), Ok)
}

pub(crate) fn status(code: u32) -> Status {
    use Status::*;
    let local = [Success, LocalLength, LocalQpOperation, LocalProtection, Flushed, WindowBind];
    let remote = [BadResponse, LocalAccess, RemoteInvalidRequest, RemoteAccess, RemoteOperation];
    let mut all = local.into_iter().chain(remote).chain([RetriesExceeded, RnrRetriesExceeded]);
    all.find(|&status| status as u32 == code).unwrap_or(General)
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
        AsyncEvent::SrqError(_) => 14,
        AsyncEvent::SrqLimitReached(_) => 15,
        AsyncEvent::LastWqeReached(_) => 16,
        AsyncEvent::GidChange => 18,
        AsyncEvent::Other(code) => code,
        _ => 1,
    }
}

/// What the `element` of an `ibv_async_event` is, with the event for that object.
pub(crate) enum EventKind {
    Cq(fn(CqId) -> AsyncEvent),
    Qp(fn(QpNum) -> AsyncEvent),
    Srq(fn(SrqId) -> AsyncEvent),
    Port(AsyncEvent),
    Unattached(AsyncEvent),
}

/// The reverse of [`event_type`].
pub(crate) fn event_kind(code: u32) -> EventKind {
    use AsyncEvent::*;
    match code {
        0 => EventKind::Cq(CqError),
        1 => EventKind::Qp(QpFatal),
        2 => EventKind::Qp(QpRequestError),
        3 => EventKind::Qp(QpAccessError),
        4 => EventKind::Qp(CommunicationEstablished),
        5 => EventKind::Qp(SendQueueDrained),
        8 => EventKind::Unattached(DeviceFatal),
        9 => EventKind::Port(PortActive),
        10 => EventKind::Port(PortDown),
        11..=13 | 17 => EventKind::Port(Other(code)),
        14 => EventKind::Srq(SrqError),
        15 => EventKind::Srq(SrqLimitReached),
        16 => EventKind::Qp(LastWqeReached),
        18 => EventKind::Port(GidChange),
        _ => EventKind::Unattached(Other(code)),
    }
}

/// An `ibv_gid`, which holds its bytes in network order.
pub(crate) fn gid(words: [u64; 2]) -> Gid {
    let [prefix, interface] = words.map(|word| u128::from(u64::from_be(word)));
    Gid::from_bits(prefix << 64 | interface)
}

impl From<Capabilities> for QpCap {
    fn from(sizes: Capabilities) -> Self {
        let Capabilities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, .. } = sizes;
        let max_inline_data = sizes.max_inline;
        Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }
}

impl AhAttr {
    /// An address with a GRH, from the GID at `source_index` of a port.
    pub fn global(path: Path, port_num: u8, source_index: u8) -> Self {
        let Path { flow_label, hop_limit, traffic_class, .. } = path;
        let bits = path.gid.to_bits();
        let dgid = [(bits >> 64) as u64, bits as u64].map(u64::to_be);
        let grh =
            GlobalRoute { dgid, flow_label, sgid_index: source_index, hop_limit, traffic_class };
        let (dlid, sl) = (path.lid, path.service_level);
        Self { grh, dlid, sl, is_global: 1, port_num, ..Self::default() }
    }

    /// The path. An address with no GRH has a GID of zero.
    pub fn decode(&self) -> Path {
        let local = Path { lid: self.dlid, service_level: self.sl, ..Path::to(Gid::UNSPECIFIED) };
        let GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } = self.grh;
        let (gid, source_index) = (gid(dgid), Some(sgid_index));
        match self.is_global {
            0 => local,
            _ => Path { gid, source_index, hop_limit, traffic_class, flow_label, ..local },
        }
    }
}

impl QpAttr {
    /// Every attribute but the path, whose encoding depends on the port.
    pub fn encode(attributes: &QpAttributes) -> Self {
        let state = attributes.state.unwrap_or_default();
        Self {
            qp_state: state as u32,
            cur_qp_state: attributes.current_state.unwrap_or(state) as u32,
            path_mtu: attributes.path_mtu.unwrap_or_default() as u32,
            qkey: attributes.qkey.unwrap_or(0),
            rq_psn: attributes.rq_psn.unwrap_or(0),
            sq_psn: attributes.sq_psn.unwrap_or(0),
            dest_qp_num: attributes.dest_qp.unwrap_or_default().0,
            qp_access_flags: attributes.access.unwrap_or_default().bits().into(),
            pkey_index: attributes.pkey_index.unwrap_or(0),
            en_sqd_async_notify: attributes.notify_drained.unwrap_or(false).into(),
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

    /// Decodes the attributes in `mask`. The other fields may hold anything.
    pub fn decode(&self, mask: AttributeMask) -> Result<QpAttributes> {
        let has = |attribute| mask.contains(attribute);
        let all = QpAttributes {
            state: has(AttributeMask::STATE).then(|| state(self.qp_state)).transpose()?,
            current_state: has(AttributeMask::CUR_STATE)
                .then(|| state(self.cur_qp_state))
                .transpose()?,
            path: has(AttributeMask::AV).then(|| self.ah_attr.decode()),
            path_mtu: has(AttributeMask::PATH_MTU).then(|| mtu(self.path_mtu)).transpose()?,
            // `masked` would branch on this value, which memcheck may see as uninitialised.
            notify_drained: has(AttributeMask::EN_SQD_ASYNC_NOTIFY)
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_event_type_converts_both_ways() {
        for code in 0..25 {
            let event = match event_kind(code) {
                EventKind::Cq(make) => make(CqId(1)),
                EventKind::Qp(make) => make(QpNum(1)),
                EventKind::Srq(make) => make(SrqId(1)),
                EventKind::Port(event) | EventKind::Unattached(event) => event,
            };
            assert_eq!(event_type(event), code);
        }
    }
}
