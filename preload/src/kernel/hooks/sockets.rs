//! Hooks on the socket functions, for RDMA netlink.

use super::fail;
use nix::errno::Errno;
use nix::libc::{self, c_int};

hooks! { real;
    // With any answer from RDMA netlink, libibverbs lists the host's devices and not sysfs.
    [socket](domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        match (domain, protocol) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA) => fail(Errno::EPROTONOSUPPORT),
            _ => real(domain, kind, protocol),
        }
    }
}
