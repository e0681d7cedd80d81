//! The port's addresses, and the limits that both chips share.

use bnxt_re_backend::{Error, Gid, Limits, Path, Result};
pub use bnxt_re_backend::{GidEntry, GidType};
use bnxt_re_hw::Profile;

const LIMITS: Limits = Limits::of(Profile::Thor);
pub const MAX_QP: usize = LIMITS.max_qp as usize;
pub const MAX_CQ: usize = LIMITS.max_cq as usize;
pub const MAX_SRQ: usize = LIMITS.max_srq as usize;
pub const MAX_PD: usize = LIMITS.max_pd as usize;
pub const MAX_AH: usize = LIMITS.max_ah as usize;
pub const MAX_KEYS: usize = LIMITS.max_keys as usize;
pub const MAX_RD_ATOMIC: u8 = LIMITS.max_rd_atomic as u8;

/// The advice that ends the error for an address with no GID.
pub const GID_ADVICE: &str = ", and RoCE needs one. Set is_global, and put the peer's GID in \
    grh.dgid: for the pingpongs, pass -g 3 at both ends";

/// Refuses a path whose ends are of different IP versions.
pub fn check_ip_versions(path: Path, source: GidEntry) -> Result<()> {
    if source.gid.to_ipv4_mapped().is_some() == path.gid.to_ipv4_mapped().is_some() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the destination {} and GID {} ({}) are of different IP versions. \
         Use the same GID index at both ends",
        path.gid,
        path.emulated_source(),
        source.gid
    )))
}

/// Whether an address belongs to this host.
pub fn is_this_host(gid: Gid) -> bool {
    gid == GidEntry::LINK_LOCAL
        || gid.to_canonical().is_loopback()
        || nix::ifaddrs::getifaddrs()
            .into_iter()
            .flatten()
            .filter_map(|interface| interface.address)
            .any(|address| {
                address.as_sockaddr_in().is_some_and(|v4| v4.ip().to_ipv6_mapped() == gid)
                    || address.as_sockaddr_in6().is_some_and(|v6| v6.ip() == gid)
            })
}
