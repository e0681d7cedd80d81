//! The numbers by which the device's objects are known.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

macro_rules! name {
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

name! {
    /// A queue pair's number. No two live QPs on a fabric share one.
    QpNum
}
name! {
    /// A local or remote key: a 24-bit index, then a byte that changes when the index is reused.
    Key
}
name! {
    /// A protection domain's number within its device.
    PdId
}
name! {
    /// A completion queue's number within its device.
    CqId
}
name! {
    /// A shared receive queue's number within its device.
    SrqId
}
name! {
    /// An address handle's number within its device.
    AhId
}

impl Key {
    /// The key that a window takes at its next bind.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 & !0xff | self.0.wrapping_add(1) & 0xff)
    }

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
    /// Any QP of the domain may use it. It is rebound at will, and never invalidated.
    One,
    /// Only the QP that bound it may use it. It must be invalidated before it is bound again.
    Two,
}
