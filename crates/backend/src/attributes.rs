//! A QP's states and attributes.

use super::{Error, Gid, QpNum, Result};
use serde::{Deserialize, Serialize};
use std::fmt;

bitflags::bitflags! {
    /// Access rights, numbered as in `ibv_access_flags`. Local reads are always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Access: u8 {
        /// Receives, READs and atomics may write to the memory.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE.
        const REMOTE_WRITE = 2;
        /// Peers may READ.
        const REMOTE_READ = 4;
        /// Peers may use atomics.
        const REMOTE_ATOMIC = 8;
        /// Windows may be bound to the region.
        const WINDOW_BIND = 16;
    }
}

impl Access {
    /// Peers may WRITE, READ and use atomics.
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);

    /// Whether these rights let a peer change the memory, which needs `LOCAL_WRITE` too.
    pub const fn lets_peers_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC))
    }

    /// Refuses rights that no region can have.
    pub fn check_for_region(self) -> Result<()> {
        match self.lets_peers_write() && !self.contains(Self::LOCAL_WRITE) {
            true => Err(Error::Invalid(format!("{self} also needs LOCAL_WRITE"))),
            false => Ok(()),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            f.write_str("no rights")
        } else {
            bitflags::parser::to_writer(self, f)
        }
    }
}

/// A QP's transport service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// Reliable connection.
    #[default]
    Rc,
    /// Unreliable datagram.
    Ud,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Rc { "RC" } else { "UD" })
    }
}

/// A QP's state, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QpState {
    /// Empty, and accepts no requests.
    #[default]
    Reset,
    /// Accepts receives.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Send queue drain: started sends finish, and no new send starts.
    Sqd,
    /// Send queue error: a UD send has failed, and receives continue.
    Sqe,
    /// Failed: every request is flushed.
    Error,
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// The largest payload of a packet, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1,024 bytes.
    B1024,
    /// 2,048 bytes.
    B2048,
    /// 4,096 bytes.
    #[default]
    B4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        1 << self.shift()
    }

    /// The base-2 logarithm of the size.
    pub const fn shift(self) -> u8 {
        7 + self as u8
    }
}

/// The length of the GID table. As on a card, the slots after the addresses are empty.
pub const GID_SLOTS: u32 = 8;

/// An address vector, as in `ibv_ah_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The destination GID.
    pub gid: Gid,
    /// The destination LID, which only InfiniBand uses.
    pub lid: u16,
    /// Which of this port's GIDs is the source. With `None`, the device takes its own GID. For a
    /// datagram to another IP version, it takes a RoCE v2 GID of that version.
    pub source_index: Option<u8>,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// The IP traffic class.
    pub traffic_class: u8,
    /// The IPv6 flow label, in 20 bits.
    pub flow_label: u32,
    /// The service level.
    pub service_level: u8,
}

impl Path {
    /// The path to a RoCE port. InfiniBand needs a [`lid`](Self::lid) too.
    pub fn to(gid: Gid) -> Self {
        Self {
            gid,
            lid: 0,
            source_index: None,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            service_level: 0,
        }
    }

    /// The index of the source GID on an emulated NIC.
    pub fn emulated_source(self) -> u8 {
        self.source_index.unwrap_or(if self.gid.to_ipv4_mapped().is_some() { 3 } else { 1 })
    }
}

macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $flag:ident << $bit:literal,)*) => {
        /// A change to a QP, or the result of a query. `None` leaves an attribute as it is.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        bitflags::bitflags! {
            /// A set of attributes, named and numbered as in verbs.
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct AttributeMask: u32 {
                $(#[doc = concat!("[`QpAttributes::", stringify!($field), "`].")]
                const $flag = 1 << $bit;)*
            }
        }

        impl QpAttributes {
            /// The attributes that are `Some`.
            pub fn mask(&self) -> AttributeMask {
                let mut mask = AttributeMask::empty();
                $(mask.set(AttributeMask::$flag, self.$field.is_some());)*
                mask
            }

            /// Only the attributes in `mask`.
            #[must_use]
            pub fn masked(&self, mask: AttributeMask) -> Self {
                Self { $($field: self.$field.filter(|_| mask.contains(AttributeMask::$flag)),)* }
            }

            /// These attributes, with each `None` filled from `older`.
            #[must_use]
            pub fn or(&self, older: &Self) -> Self {
                Self { $($field: self.$field.or(older.$field),)* }
            }
        }
    };
}

attributes! {
    /// The state to move to.
    state: QpState = STATE << 0,
    /// The state that the caller believes the QP to be in.
    current_state: QpState = CUR_STATE << 1,
    /// On the move to SQD: raise an event once the send queue has drained.
    notify_drained: bool = EN_SQD_ASYNC_NOTIFY << 2,
    /// What the peer may do through this QP.
    access: Access = ACCESS_FLAGS << 3,
    /// The partition. An emulated NIC has only index 0.
    pkey_index: u16 = PKEY_INDEX << 4,
    /// The port. An emulated NIC has only port 1.
    port: u8 = PORT << 5,
    /// The key that datagrams to this QP must carry.
    qkey: u32 = QKEY << 6,
    /// The peer's address vector.
    path: Path = AV << 7,
    /// The packet size. Both ends must agree.
    path_mtu: Mtu = PATH_MTU << 8,
    /// The ACK timeout: 4.096 µs times two to this power, or for ever if 0.
    timeout: u8 = TIMEOUT << 9,
    /// Retransmissions after a timeout, up to 7.
    retry_count: u8 = RETRY_CNT << 10,
    /// Retransmissions after an RNR NAK, up to 6; 7 means no limit.
    rnr_retry: u8 = RNR_RETRY << 11,
    /// The next PSN expected.
    rq_psn: u32 = RQ_PSN << 12,
    /// Reads and atomics that this QP may have outstanding.
    max_rd_atomic: u8 = MAX_QP_RD_ATOMIC << 13,
    /// How long the peer is told to wait when no receive is posted, as InfiniBand encodes it.
    min_rnr_timer: u8 = MIN_RNR_TIMER << 15,
    /// The next PSN to send.
    sq_psn: u32 = SQ_PSN << 16,
    /// Reads and atomics that the peer may have outstanding.
    max_dest_rd_atomic: u8 = MAX_DEST_RD_ATOMIC << 17,
    /// The peer's QP number.
    dest_qp: QpNum = DEST_QPN << 20,
}

impl QpAttributes {
    /// A change of state alone.
    pub fn to(state: QpState) -> Self {
        Self { state: Some(state), ..Self::default() }
    }

    /// Validates the `ibv_mig_state` that comes with this change to a QP in state `from`. With no
    /// alternate path a QP is always migrated, so that is the only value accepted.
    pub fn check_migration_state(
        &self,
        code: u32,
        transport: Transport,
        from: QpState,
    ) -> Result<()> {
        use QpState::{Rtr, Rts, Sqd};
        let to = self.state.unwrap_or(from);
        let is_legal = matches!((from, to), (Rtr | Rts | Sqd, Rts) | (Sqd, Sqd));
        match code {
            _ if transport != Transport::Rc || !is_legal => Err(Error::Invalid(format!(
                "{transport} takes no PATH_MIG_STATE from {from} to {to}"
            ))),
            0 => Ok(()),
            1 | 2 => Err(Error::Unsupported("alternate paths")),
            _ => Err(Error::Invalid(format!("there is no migration state {code:#x}"))),
        }
    }
}

impl AttributeMask {
    /// Converts an `ibv_qp_attr_mask`, and refuses the attributes that the device lacks.
    pub fn decode(mask: u32) -> Result<Self> {
        const ALT_PATH: u32 = 1 << 14;
        const CAP: u32 = 1 << 19;
        let known = Self::from_bits(mask & !(ALT_PATH | CAP))
            .ok_or(Error::Unsupported("rate limits, or other such bits of the mask"))?;
        match mask & (ALT_PATH | CAP) {
            0 => Ok(known),
            CAP => Err(Error::Invalid("no move takes CAP: a QP cannot be resized".into())),
            _ => Err(Error::Invalid("RoCE has no alternate paths, so it takes no ALT_PATH".into())),
        }
    }
}

impl fmt::Display for AttributeMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}
