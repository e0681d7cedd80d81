//! Address resolution, which Linux's RDMA core does before it calls a driver: finding the source
//! GID and the route.

use super::Nic;
use crate::common::Destination;
use crate::port::{GidType, check_ip_versions};
use bnxt_re_backend::{Error, GID_SLOTS, Path, Result, within};

/// The hop limit of Linux's routes, which replaces the program's.
const ROUTE_HOP_LIMIT: u8 = 64;

impl Nic {
    /// Completes a path as Linux would, or refuses it if the destination is unreachable.
    pub fn resolve_path(&self, path: Path) -> Result<Path> {
        let (gid, source_index) = (path.gid, path.emulated_source());
        within("the source GID's index", source_index, GID_SLOTS - 1)?;
        if usize::from(source_index) >= self.gids().len() {
            return Err(Error::EmptyGidSlot(source_index));
        }
        let Destination { source, is_local, is_remote, .. } =
            Destination::resolve(path, &self.common)?;
        // The MAC address is derived from such a GID, so no route is needed.
        if gid.to_canonical().is_multicast()
            || source.kind == GidType::RoceV1 && gid.is_unicast_link_local()
        {
            return Ok(path);
        }
        check_ip_versions(path, source)?;
        let has_route = || self.common.host.as_ref().is_some_and(|host| host.has_route(gid));
        if !(is_local || is_remote && has_route()) {
            return Err(Error::Unreachable(gid));
        }
        Ok(Path { hop_limit: ROUTE_HOP_LIMIT, ..path })
    }
}
