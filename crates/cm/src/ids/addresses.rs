//! Options, binding, listening, and address and route resolution.

use super::{EventKind, Id, IdEntry, IdTable, MAX_BACKLOG, PathParams};
use crate::protocol::{ConnectRequest, PortSpace, State};
use crate::transport::{Claim, LocalNic, Reach};
use bnxt_re_backend::{Gid, Path, Transport, gid_of};
use bnxt_re_emulator::is_this_host;
use nix::errno::Errno;
use nix::net::if_::if_indextoname;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

/// An option of an id, as `rdma_set_option` and `rdma_listen` set them.
#[derive(Clone, Copy, Debug)]
pub enum IdOption {
    /// The traffic class, for a route that is not resolved yet.
    TypeOfService(u8),
    /// Lets ids that all set this share a port, until one of them listens.
    ReuseAddress(bool),
    /// Restricts the id to its own address family. By default only IPv4 ids are restricted.
    AfOnly(bool),
    /// The QP's `timeout`.
    AckTimeout(u8),
    /// Sets the path, in place of resolving the route.
    Path(PathParams),
    /// While a listener has this many requests unread, other hosts must retransmit theirs. Zero
    /// selects the maximum.
    Backlog(u32),
}

/// An id's addresses and path: `struct rdma_route`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The local address, once the id is bound.
    pub source: Option<SocketAddr>,
    /// The remote address, or a wildcard until that is known.
    pub destination: Option<SocketAddr>,
    /// The number of the NIC that has `gid`.
    pub device: u8,
    /// The local GID. An id on a wildcard address has none, and belongs to no device.
    pub gid: Option<Gid>,
    /// The address vector of the remote end, once the route is resolved.
    pub path: Option<Path>,
    /// The path's other parameters.
    pub path_params: PathParams,
    /// The remote GID, once it is known.
    pub destination_gid: Option<Gid>,
}

fn in_family_of(address: SocketAddr, v4: Ipv4Addr, v6: Ipv6Addr) -> IpAddr {
    if address.is_ipv4() { v4.into() } else { v6.into() }
}

fn loopback_like(address: SocketAddr) -> IpAddr {
    in_family_of(address, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)
}

pub(super) fn wildcard_like(address: SocketAddr) -> SocketAddr {
    (in_family_of(address, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED), 0).into()
}

/// No interface has an IPv4-mapped address, and no route leads to one.
fn is_ipv4_mapped(address: SocketAddr) -> bool {
    address.ip() != address.ip().to_canonical()
}

/// Checks that an address can be bound. `is_of_nic` says that a NIC has it.
pub fn check_source(address: SocketAddr, is_of_nic: bool) -> nix::Result<()> {
    let is_ours = || is_of_nic || is_this_host(gid_of(address.ip()));
    match address {
        _ if address.ip().is_unspecified() => Ok(()),
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => match v6.scope_id() {
            0 => Err(Errno::EINVAL),
            scope if is_ours() && if_indextoname(scope).is_ok() => Ok(()),
            _ => Err(Errno::ENODEV),
        },
        _ if is_ipv4_mapped(address) || !is_ours() => Err(Errno::EADDRNOTAVAIL),
        _ => Ok(()),
    }
}

impl IdEntry {
    /// Whether the id's bound address and its QP type match a request.
    fn matches(&self, request: &ConnectRequest) -> bool {
        let Some(Claim { address, .. }) = self.claim else { return false };
        let to = request.destination;
        let covers = match address.ip().is_unspecified() {
            true => address.is_ipv4() == to.is_ipv4() || self.af_only == Some(false),
            false => address.ip() == to.ip(),
        };
        covers && self.transport == request.transport
    }
}

impl IdTable {
    pub fn set(&mut self, id: Id, option: IdOption) -> nix::Result<()> {
        let entry = self.entries.get_mut(&id).ok_or(Errno::ENOENT)?;
        match option {
            IdOption::TypeOfService(class) => entry.type_of_service = class,
            IdOption::Backlog(0) => entry.backlog = MAX_BACKLOG,
            IdOption::Backlog(limit) => entry.backlog = MAX_BACKLOG.min(limit as usize),
            IdOption::AckTimeout(timeout) if entry.transport == Transport::Rc => {
                entry.ack_timeout = Some(timeout);
            }
            IdOption::AfOnly(only) if entry.state <= State::Bound => {
                entry.af_only = Some(only);
                if let Some(claim) = &mut entry.claim {
                    // Linux does not check for conflicts here, so a conflict is not an error.
                    let wanted = Claim { both_families: !only, ..*claim };
                    let _ = self.network.ports().change(claim, wanted);
                }
            }
            IdOption::Path(params) => {
                let mtu = params.mtu.min(entry.path_params.mtu);
                return self.set_path(id, PathParams { mtu, ..params });
            }
            IdOption::ReuseAddress(reuse)
                if entry.state == State::Idle || reuse && entry.state != State::Listening =>
            {
                entry.reuse_address = reuse;
                if let Some(claim) = &mut entry.claim {
                    self.network.ports().change(claim, Claim { shared: true, ..*claim })?;
                }
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    pub fn bind(&mut self, id: Id, address: SocketAddr) -> nix::Result<()> {
        let by_default = address.is_ipv4() || self.sysctls.ipv6_only;
        let is_of_nic = self.network.uplinks.has_address(address.ip());
        let (nic, is_removed) = (self.network.uplinks.nic_of(address.ip()), self.is_removed);
        let entry = self.entry_in(id, State::Idle)?;
        check_source(address, is_of_nic)?;
        if !address.ip().is_unspecified() && is_removed(nic.device) {
            return Err(Errno::ENODEV);
        }
        if entry.space == PortSpace::Ipoib && !address.ip().is_unspecified() {
            return Err(Errno::EINVAL);
        }
        let both_families = !entry.af_only.unwrap_or(by_default);
        let mut claim =
            Claim { space: entry.space, address, both_families, shared: entry.reuse_address };
        match address.port() {
            0 => {
                claim =
                    self.network.ports().take_any(claim, self.sysctls.ephemeral_ports.clone())?
            }
            _ => self.network.ports().take(claim)?,
        }
        let entry = self.entry(id);
        (entry.claim, entry.source) = (Some(claim), Some(claim.address));
        entry.af_only = Some(!both_families);
        self.attach(id, nic);
        self.enter(id, State::Bound);
        Ok(())
    }

    pub fn listen(&mut self, id: Id) -> nix::Result<()> {
        if self.entry(id).state == State::Idle {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let Some(IdEntry { state: State::Bound, claim: Some(claim), .. }) =
            self.entries.get_mut(&id)
        else {
            return Err(Errno::EINVAL);
        };
        self.network.ports().change(claim, Claim { shared: false, ..*claim })?;
        let port = claim.address.port();
        self.enter(id, State::Listening);
        self.retry_pending(port);
        Ok(())
    }

    /// The id in `state` whose address and port match a request.
    pub(super) fn bound_for(&self, request: &ConnectRequest, state: State) -> Option<Id> {
        let (space, to) = (request.space, request.destination);
        let key = |ip, id| (space, to.port(), state, ip, Id(id));
        [to.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .flat_map(|ip| self.bound.range(key(ip, 0)..=key(ip, u32::MAX)))
            .map(|&(.., id)| id)
            .find(|id| self.entries[id].matches(request))
    }

    /// Whether an id listens on a request's port, at any address.
    pub(super) fn has_listener_on_port(&self, request: &ConnectRequest) -> bool {
        let wanted = (request.space, request.destination.port(), State::Listening);
        let lowest = (wanted.0, wanted.1, wanted.2, Ipv4Addr::UNSPECIFIED.into(), Id(0));
        let next = self.bound.range(lowest..).next();
        next.is_some_and(|&(space, port, state, ..)| (space, port, state) == wanted)
    }

    pub fn resolve_address(
        &mut self,
        id: Id,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
        timeout: Duration,
    ) -> nix::Result<()> {
        if self.entry(id).state == State::Idle {
            self.bind(id, source.unwrap_or(wildcard_like(destination)))?;
        }
        let entry = self.entry_in(id, State::Bound)?;
        let source = entry.source.filter(|source| source.is_ipv4() == destination.is_ipv4());
        let (mut source, space) = (source.ok_or(Errno::EINVAL)?, entry.space);
        let in_family = |nic: LocalNic| {
            nic.address
                .map(|own| if destination.is_ipv4() { own.to_canonical() } else { own.into() })
        };
        let (mut nic, uplinks, mut to) = (entry.nic, &self.network.uplinks, destination.ip());
        if to.is_unspecified() {
            let own = in_family(nic).filter(|it| it.is_loopback() && it.is_ipv4() == to.is_ipv4());
            to = own.unwrap_or(loopback_like(destination));
        }
        let reach = uplinks.reach(to);
        let is_remote = reach == Reach::Network;
        if source.ip().is_unspecified() {
            nic = if is_remote { uplinks.nic_towards(to) } else { uplinks.nic_of(to) };
            source.set_ip(match in_family(nic) {
                Some(own) if is_remote || own == to => own,
                _ if to.is_loopback() => loopback_like(destination),
                _ => to,
            });
        }
        if is_ipv4_mapped(destination) || is_remote && !uplinks.has_route(nic, to) {
            return Err(Errno::ENETUNREACH);
        }
        let is_unreachable =
            reach == Reach::Nowhere || is_remote && Some(source.ip()) != in_family(nic);
        if is_unreachable || space == PortSpace::Ipoib {
            let errno = if is_unreachable { Errno::EHOSTUNREACH } else { Errno::EINVAL };
            self.report(id, EventKind::AddressError(errno));
            return Ok(());
        }
        if (self.is_removed)(nic.device) {
            self.report(id, EventKind::AddressError(Errno::ENODEV));
            return Ok(());
        }
        destination.set_ip(to);
        self.attach(id, nic);
        let until = self.network.now + timeout;
        let entry = self.entry(id);
        (entry.query, entry.is_remote) = (Some((source, destination, until)), is_remote);
        self.continue_query(id);
        Ok(())
    }

    /// Ends address resolution, unless the port is down and there is time left. On Linux, no
    /// neighbour answers through such a port.
    pub(super) fn continue_query(&mut self, id: Id) {
        let IdEntry { query, nic, is_remote, .. } = *self.entry(id);
        let (source, destination, until) = query.expect("resolution has begun");
        if !is_remote || self.network.uplinks.is_up(nic) {
            self.set_addresses(id, source, destination, is_remote);
            self.enter(id, State::AddressResolved);
            self.report(id, EventKind::AddressResolved);
        } else if self.network.now < until {
            self.enter(id, State::AddressQuery);
        } else {
            self.enter(id, State::Bound);
            self.report(id, EventKind::AddressError(Errno::ETIMEDOUT));
        }
    }

    pub(super) fn attach(&mut self, id: Id, nic: LocalNic) {
        let entry = self.entry(id);
        (entry.nic, entry.path_params.mtu) = (nic, nic.mtu);
    }

    pub(super) fn set_addresses(
        &mut self,
        id: Id,
        own: SocketAddr,
        peer: SocketAddr,
        is_remote: bool,
    ) {
        let gid = gid_of(peer.ip());
        let has_gid = is_remote || self.network.uplinks.at(gid).is_some();
        let entry = self.entry(id);
        (entry.source, entry.destination) = (Some(own), Some(peer));
        (entry.is_remote, entry.peer_gid) = (is_remote, has_gid.then_some(gid));
    }

    /// Tells the ids on a bond that has failed over, if its MAC address is not the one they know.
    pub(super) fn report_failover(&mut self, now: LocalNic) {
        let is_affected = |entry: &IdEntry| {
            entry.gid().is_some() && entry.nic.device == now.device && entry.nic.mac != now.mac
        };
        let affected = self.entries.iter().filter(|(_, entry)| is_affected(entry));
        for id in affected.map(|(&id, _)| id).collect::<BTreeSet<_>>() {
            self.report(id, EventKind::AddressChanged);
        }
    }

    pub fn resolve_route(&mut self, id: Id, timeout: Duration) -> nix::Result<()> {
        if timeout.is_zero() {
            return Err(Errno::EINVAL);
        }
        let IdEntry { path_params, type_of_service, ack_timeout, .. } = *self.entry(id);
        self.set_path(id, PathParams::resolved(path_params.mtu, type_of_service, ack_timeout))
    }

    fn set_path(&mut self, id: Id, params: PathParams) -> nix::Result<()> {
        let entry = self.entry_in(id, State::AddressResolved)?;
        (entry.state, entry.path_params) = (State::RouteResolved, params);
        self.report(id, EventKind::RouteResolved);
        Ok(())
    }

    /// Always fails, since the device has no multicast groups. Linux's checks come first.
    pub fn join_multicast(&mut self, id: Id) -> nix::Result<()> {
        let entry = self.entry(id);
        let could_join = matches!(entry.state, State::Bound | State::AddressResolved)
            && entry.transport == Transport::Ud
            && entry.gid().is_some();
        Err(if could_join { Errno::EOPNOTSUPP } else { Errno::EINVAL })
    }
}
