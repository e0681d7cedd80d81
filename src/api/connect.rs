//! Connecting RC QPs.

use super::QueuePair;
use bnxt_re_backend::{Access, Error, Gid, Mtu, Path, QpAttributes, QpNum, QpState, Result};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// What a peer needs in order to reach a QP. Pass it by any means: as text, through `Display`
/// and `parse`, or with serde.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The port's address.
    pub gid: Gid,
    /// The QP's number.
    pub qp: QpNum,
    /// The first PSN that the QP will send.
    pub psn: u32,
}

/// `GID/QP/PSN`, with the numbers in hexadecimal.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}/{:x}", self.gid, self.qp.0, self.psn)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |hex| u32::from_str_radix(hex, 16).ok().filter(|&number| number < 1 << 24);
        let parse = || {
            let (gid, numbers) = text.trim().split_once('/')?;
            let (qp, psn) = numbers.split_once('/')?;
            Some(Self { gid: gid.parse().ok()?, qp: QpNum(number(qp)?), psn: number(psn)? })
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an endpoint, such as ::ffff:127.0.0.1/10000/2a"
            ))
        })
    }
}

/// The attributes of a connection. Each is described at [`QpAttributes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectOptions {
    /// What the peer may do; everything by default. Each region has its own rights too.
    pub access: Access,
    /// 4,096 by default. It is lowered to [the port's](super::Device::mtu).
    pub mtu: Mtu,
    /// 14 by default, which is 67 ms.
    pub timeout: u8,
    /// 7 by default, so a peer has half a second to connect its own end.
    pub retry_count: u8,
    /// 7 by default, so a SEND waits for a receive for ever.
    pub rnr_retry: u8,
    /// 12 by default, which is 0.64 ms.
    pub min_rnr_timer: u8,
    /// Outstanding reads and atomics, in each direction; the device's limit by default.
    pub read_depth: u8,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            access: Access::REMOTE,
            mtu: Mtu::default(),
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 12,
            read_depth: crate::Limits::of(crate::Profile::default()).max_rd_atomic as u8,
        }
    }
}

/// The part of the move to INIT that RC and UD share.
pub(super) fn to_init() -> QpAttributes {
    QpAttributes { pkey_index: Some(0), port: Some(1), ..QpAttributes::to(QpState::Init) }
}

impl QueuePair {
    /// What a peer needs in order to reach this QP.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { gid: self.pd.device().gid(), qp: self.number(), psn: self.first_psn }
    }

    /// Takes an RC QP from RESET or INIT to RTS, connected to `peer`, which must do the same.
    pub fn connect(&mut self, peer: Endpoint) -> Result<()> {
        self.connect_with(peer, ConnectOptions::default())
    }

    /// As [`Self::connect`], with other attributes.
    pub fn connect_with(&mut self, peer: Endpoint, options: ConnectOptions) -> Result<()> {
        self.modify(&QpAttributes { access: Some(options.access), ..to_init() })?;
        self.modify(&QpAttributes {
            path: Some(Path::to(peer.gid)),
            path_mtu: Some(options.mtu.min(self.pd.device().mtu())),
            dest_qp: Some(peer.qp),
            rq_psn: Some(peer.psn),
            max_dest_rd_atomic: Some(options.read_depth),
            min_rnr_timer: Some(options.min_rnr_timer),
            ..QpAttributes::to(QpState::Rtr)
        })?;
        self.modify(&QpAttributes {
            sq_psn: Some(self.first_psn),
            timeout: Some(options.timeout),
            retry_count: Some(options.retry_count),
            rnr_retry: Some(options.rnr_retry),
            max_rd_atomic: Some(options.read_depth),
            ..QpAttributes::to(QpState::Rts)
        })?;
        Ok(())
    }
}
