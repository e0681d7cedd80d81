//! Connecting RC QPs.

use super::QueuePair;
use bnxt_re_backend::{
    Access, Atomicity, Error, Gid, Mtu, Path, QpAttributes, QpNum, QpState, Result,
};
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
    /// The port's LID, which is 0 on Ethernet.
    #[serde(default)]
    pub lid: u16,
    /// The port's MTU. A connection takes the smaller of the two ends'.
    #[serde(default)]
    pub mtu: Mtu,
    /// The most reads and atomics that the device serves at once on a QP.
    #[serde(default = "default_read_depth")]
    pub read_depth: u8,
}

fn default_read_depth() -> u8 {
    crate::Limits::of(crate::Profile::default()).max_rd_atomic as u8
}

impl Endpoint {
    /// A QP on a RoCE port that is taken to allow any MTU and read depth.
    pub fn new(gid: Gid, qp: QpNum, psn: u32) -> Self {
        Self { gid, qp, psn, lid: 0, mtu: Mtu::default(), read_depth: default_read_depth() }
    }

    /// The path to its port, for an [address handle](super::ProtectionDomain::address_handle).
    pub fn path(self) -> Path {
        Path { lid: self.lid, ..Path::to(self.gid) }
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |hex| u32::from_str_radix(hex, 16).ok().filter(|&number| number < 1 << 24);
        let mut parts = text.trim().split('/');
        let mut endpoint = Self::new(
            parts.next()?.parse().ok()?,
            QpNum(number(parts.next()?)?),
            number(parts.next()?)?,
        );
        for part in parts {
            match part.split_once('=')? {
                ("lid", lid) => endpoint.lid = lid.parse().ok()?,
                ("mtu", bytes) => {
                    endpoint.mtu =
                        Mtu::ALL.into_iter().find(|mtu| bytes.parse() == Ok(mtu.bytes()))?
                }
                ("reads", depth) => endpoint.read_depth = depth.parse().ok()?,
                _ => return None,
            }
        }
        Some(endpoint)
    }
}

/// `GID/QP/PSN`, with the numbers in hexadecimal. `/lid=N`, `/mtu=N` and `/reads=N` follow in decimal,
/// where they differ from those of [`Endpoint::new`].
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}/{:x}", self.gid, self.qp.0, self.psn)?;
        let fields = |it: Self| {
            [("lid", it.lid.into()), ("mtu", it.mtu.bytes()), ("reads", it.read_depth.into())]
        };
        let usual = fields(Self::new(self.gid, self.qp, self.psn));
        let mut unusual = fields(*self).into_iter().filter(|field| !usual.contains(field));
        unusual.try_for_each(|(name, value)| write!(f, "/{name}={value}"))
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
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
    /// 4,096 by default. It is lowered to the MTU of either end's port.
    pub mtu: Mtu,
    /// 14 by default, which is 67 ms.
    pub timeout: u8,
    /// 7 by default, so a peer has half a second to connect its own end.
    pub retry_count: u8,
    /// 7 by default, so a SEND waits for a receive for ever.
    pub rnr_retry: u8,
    /// 12 by default, which is 0.64 ms.
    pub min_rnr_timer: u8,
    /// Outstanding reads and atomics, in each direction. It is 126 by default, and is lowered to
    /// either device's limit.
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
            read_depth: default_read_depth(),
        }
    }
}

impl QueuePair {
    /// The part of the move to INIT that RC and UD share.
    pub(super) fn to_init(&self) -> QpAttributes {
        let port = Some(self.pd.device().port());
        QpAttributes { pkey_index: Some(0), port, ..QpAttributes::to(QpState::Init) }
    }

    /// Moves an RC QP to INIT, with those of these rights that the device has.
    pub(super) fn init(&mut self, mut access: Access) -> Result<()> {
        if self.pd.device().features().atomics == Atomicity::None {
            access -= Access::REMOTE_ATOMIC;
        }
        self.modify(&QpAttributes { access: Some(access), ..self.to_init() }).map(drop)
    }

    /// What a peer needs in order to reach this QP.
    pub fn endpoint(&self) -> Endpoint {
        let device = self.pd.device();
        Endpoint {
            lid: device.lid(),
            mtu: device.mtu(),
            read_depth: device.queried_limits().max_rd_atomic.try_into().unwrap_or(u8::MAX),
            ..Endpoint::new(device.gid(), self.number(), self.first_psn)
        }
    }

    /// Takes an RC QP from RESET or INIT to RTS, connected to `peer`, which must do the same.
    pub fn connect(&mut self, peer: Endpoint) -> Result<()> {
        self.connect_with(peer, ConnectOptions::default())
    }

    /// As [`Self::connect`], with other attributes.
    pub fn connect_with(&mut self, peer: Endpoint, options: ConnectOptions) -> Result<()> {
        let own = self.endpoint();
        let read_depth = options.read_depth.min(own.read_depth);
        self.init(options.access)?;
        self.modify(&QpAttributes {
            path: Some(peer.path()),
            path_mtu: Some(options.mtu.min(own.mtu).min(peer.mtu)),
            dest_qp: Some(peer.qp),
            rq_psn: Some(peer.psn),
            max_dest_rd_atomic: Some(read_depth),
            min_rnr_timer: Some(options.min_rnr_timer),
            ..QpAttributes::to(QpState::Rtr)
        })?;
        self.modify(&QpAttributes {
            sq_psn: Some(self.first_psn),
            timeout: Some(options.timeout),
            retry_count: Some(options.retry_count),
            rnr_retry: Some(options.rnr_retry),
            max_rd_atomic: Some(read_depth.min(peer.read_depth)),
            ..QpAttributes::to(QpState::Rts)
        })?;
        Ok(())
    }
}
