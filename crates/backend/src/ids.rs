//! The identifiers of a device's objects.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

id! {
    /// A queue pair's number. No two live QPs on a fabric share one.
    QpNum
}
id! {
    /// A local or remote key: a 24-bit index, then a byte that changes when the index is reused.
    Key
}
id! {
    /// A protection domain's number within its device.
    PdId
}
id! {
    /// A completion queue's number within its device.
    CqId
}
id! {
    /// A shared receive queue's number within its device.
    SrqId
}
id! {
    /// An address handle's number within its device.
    AhId
}

impl Key {
    /// The key that a window takes at its next bind.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 & !0xff | self.0.wrapping_add(1) & 0xff)
    }

    /// The upper 24 bits, which index the device's key table.
    pub const fn index(self) -> usize {
        (self.0 >> 8) as usize
    }
}

/// A port's address. An IPv4 address appears in its mapped form, `::ffff:a.b.c.d`.
pub type Gid = Ipv6Addr;

/// An address as a GID.
pub fn gid_of(address: IpAddr) -> Gid {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Type 1: usable by any QP of the PD. It can be rebound, and cannot be invalidated.
    One,
    /// Type 2: usable only through the QP that bound it, and invalidated before each new bind.
    Two,
}
