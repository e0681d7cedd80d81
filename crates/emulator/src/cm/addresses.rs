//! Binding, listening and resolving.

use super::agent::{Agent, End, Id, MOST_BACKLOG, State};
use super::attributes::PathTerms;
use super::events::EventKind;
use super::message::{PortSpace, Request};
use super::network::{Network, Reach};
use crate::fabric::Claim;
use crate::is_this_host;
use bnxt_re_backend::{Gid, Path, Transport, gid_of};
use bnxt_re_os::secret;
use nix::errno::Errno;
use nix::net::if_::if_indextoname;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

/// An option of an id.
#[derive(Clone, Copy, Debug)]
pub enum Setting {
    /// The traffic class of the route that it has yet to resolve.
    TypeOfService(u8),
    /// Lets ids that all set this share a port, until one of them wants to listen.
    ReuseAddress(bool),
    /// Keeps it to its own IP version. By default only IPv4 ids are.
    OneFamily(bool),
    /// The QP's `timeout`.
    AckTimeout(u8),
    /// Stands in for resolving the route.
    Path(PathTerms),
    /// While a listener has this many requests unread, other hosts must repeat theirs. Zero asks
    /// for the most.
    Backlog(u32),
}

/// Where an id stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its own address, once it is bound.
    pub source: Option<SocketAddr>,
    /// The other end's, or a wildcard until that is known.
    pub destination: Option<SocketAddr>,
    /// The port's GID for it. A wildcard has none, and belongs to no device.
    pub gid: Option<Gid>,
    /// The way to the other end, once the route is resolved.
    pub path: Option<Path>,
    /// The rest of that path.
    pub path_terms: PathTerms,
    /// The other end's GID, once it is known.
    pub destination_gid: Option<Gid>,
}

fn in_family_of(address: SocketAddr, v4: Ipv4Addr, v6: Ipv6Addr) -> IpAddr {
    if address.is_ipv4() { v4.into() } else { v6.into() }
}

fn loopback_like(address: SocketAddr) -> IpAddr {
    in_family_of(address, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)
}

pub fn wildcard_like(address: SocketAddr) -> SocketAddr {
    (in_family_of(address, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED), 0).into()
}

/// No interface has such an address, and no route leads to one.
fn is_ipv4_mapped(address: SocketAddr) -> bool {
    address.ip() != address.ip().to_canonical()
}

/// Whether an address can be bound, on a host whose device has the address `own`.
pub fn check_source(address: SocketAddr, own: Option<Gid>) -> nix::Result<()> {
    let gid = gid_of(address.ip());
    let is_ours = || own == Some(gid) || is_this_host(gid);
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

impl<Peer> End<Peer> {
    fn answers_for(&self, request: &Request) -> bool {
        let Some(Claim { address, .. }) = self.claim else { return false };
        let to = request.destination;
        let covers = match address.ip().is_unspecified() {
            true => address.is_ipv4() == to.is_ipv4() || self.one_family == Some(false),
            false => address.ip() == to.ip(),
        };
        covers && self.transport == request.transport
    }
}

impl<N: Network> Agent<N> {
    pub fn set(&mut self, id: Id, setting: Setting) -> nix::Result<()> {
        let end = self.ends.get_mut(&id).ok_or(Errno::ENOENT)?;
        match setting {
            Setting::TypeOfService(class) => end.type_of_service = class,
            Setting::Backlog(0) => end.backlog = MOST_BACKLOG,
            Setting::Backlog(most) => end.backlog = MOST_BACKLOG.min(most as usize),
            Setting::AckTimeout(timeout) if end.transport == Transport::Rc => {
                end.ack_timeout = Some(timeout);
            }
            Setting::OneFamily(only) if end.state <= State::Bound => {
                end.one_family = Some(only);
                if let Some(claim) = &mut end.claim {
                    // Linux looks for no conflict here, so one only keeps the claim as it was.
                    let _ = self
                        .network
                        .ports()
                        .change(claim, Claim { both_families: !only, ..*claim });
                }
            }
            Setting::Path(terms) => {
                let mtu = terms.mtu.min(end.path_terms.mtu);
                return self.set_path(id, PathTerms { mtu, ..terms });
            }
            Setting::ReuseAddress(reuse)
                if end.state == State::Idle || reuse && end.state != State::Listening =>
            {
                end.reuse_address = reuse;
                if let Some(claim) = &mut end.claim {
                    self.network.ports().change(claim, Claim { shared: true, ..*claim })?;
                }
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    /// Takes a port that nothing else holds at this address.
    fn take_any_port(&mut self, wanted: Claim) -> nix::Result<Claim> {
        let ports = self.sysctls.ephemeral_ports.clone();
        let first = ports.start() + (secret() as usize % ports.len()) as u16;
        let mut claim = Claim { shared: false, ..wanted };
        for port in (first..=*ports.end()).chain(*ports.start()..first) {
            claim.address.set_port(port);
            match self.network.ports().take(claim) {
                Err(Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => continue,
                taken => taken?,
            }
            if wanted.shared {
                // If this fails the port is only less shared than was asked.
                let shared = Claim { shared: true, ..claim };
                let _ = self.network.ports().change(&mut claim, shared);
            }
            return Ok(claim);
        }
        Err(Errno::EADDRNOTAVAIL)
    }

    pub fn bind(&mut self, id: Id, address: SocketAddr) -> nix::Result<()> {
        let by_default = address.is_ipv4() || self.sysctls.ipv6_only;
        let end = self.end_in(id, State::Idle)?;
        check_source(address, end.host)?;
        if end.space == PortSpace::Ipoib && !address.ip().is_unspecified() {
            return Err(Errno::EINVAL);
        }
        let both_families = !end.one_family.unwrap_or(by_default);
        let mut claim =
            Claim { space: end.space as u8, address, both_families, shared: end.reuse_address };
        match address.port() {
            0 => claim = self.take_any_port(claim)?,
            _ => self.network.ports().take(claim)?,
        }
        self.bound.insert((claim.address.port(), id));
        let end = self.end(id);
        (end.state, end.claim, end.source) = (State::Bound, Some(claim), Some(claim.address));
        end.one_family = Some(!both_families);
        Ok(())
    }

    pub fn listen(&mut self, id: Id) -> nix::Result<()> {
        if self.end(id).state == State::Idle {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let Some(End { state: state @ State::Bound, claim: Some(claim), .. }) =
            self.ends.get_mut(&id)
        else {
            return Err(Errno::EINVAL);
        };
        self.network.ports().change(claim, Claim { shared: false, ..*claim })?;
        *state = State::Listening;
        self.review_held();
        Ok(())
    }

    /// The id in this state whose port a request names.
    pub fn bound_for(&self, request: &Request, state: State) -> Option<Id> {
        self.on_port(request, state).find(|id| self.ends[id].answers_for(request))
    }

    /// The ids in this state that have a request's port, at any address.
    pub fn on_port(&self, request: &Request, state: State) -> impl Iterator<Item = Id> {
        let (port, space) = (request.destination.port(), request.space);
        let ids = self.bound.range((port, Id(0))..=(port, Id(u32::MAX))).map(|&(_, id)| id);
        ids.filter(move |id| (self.ends[id].state, self.ends[id].space) == (state, space))
    }

    pub fn resolve_address(
        &mut self,
        id: Id,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> nix::Result<()> {
        if self.end(id).state == State::Idle {
            self.bind(id, source.unwrap_or(wildcard_like(destination)))?;
        }
        let end = self.end_in(id, State::Bound)?;
        let source = end.source.filter(|source| source.is_ipv4() == destination.is_ipv4());
        let (mut source, space) = (source.ok_or(Errno::EINVAL)?, end.space);
        let own =
            end.host.map(|own| if source.is_ipv4() { own.to_canonical() } else { own.into() });
        if destination.ip().is_unspecified() {
            let own = own.filter(|own| own.is_loopback() && own.is_ipv4() == source.is_ipv4());
            destination.set_ip(own.unwrap_or(loopback_like(destination)));
        }
        let reach = self.network.reach(destination.ip());
        let is_remote = reach == Reach::Network;
        if is_ipv4_mapped(destination) || is_remote && !self.network.has_route(destination.ip()) {
            return Err(Errno::ENETUNREACH);
        }
        if source.ip().is_unspecified() {
            source.set_ip(match own {
                Some(own) if is_remote => own,
                _ if destination.ip().is_loopback() => loopback_like(destination),
                _ => destination.ip(),
            });
        }
        let is_unreachable = reach == Reach::Nowhere || is_remote && Some(source.ip()) != own;
        if is_unreachable || space == PortSpace::Ipoib {
            let errno = if is_unreachable { Errno::EHOSTUNREACH } else { Errno::EINVAL };
            self.report(id, EventKind::AddressError(errno));
            return Ok(());
        }
        let end = self.end(id);
        (end.source, end.destination, end.is_remote) = (Some(source), Some(destination), is_remote);
        end.state = State::AddressResolved;
        self.report(id, EventKind::AddressResolved);
        Ok(())
    }

    pub fn resolve_route(&mut self, id: Id, timeout: Duration) -> nix::Result<()> {
        if timeout.is_zero() {
            return Err(Errno::EINVAL);
        }
        let End { path_terms, type_of_service, ack_timeout, .. } = *self.end(id);
        self.set_path(id, PathTerms::resolved(path_terms.mtu, type_of_service, ack_timeout))
    }

    fn set_path(&mut self, id: Id, terms: PathTerms) -> nix::Result<()> {
        let end = self.end_in(id, State::AddressResolved)?;
        (end.state, end.path_terms) = (State::RouteResolved, terms);
        self.report(id, EventKind::RouteResolved);
        Ok(())
    }

    /// Always fails, since the device has no multicast groups, but only after Linux's checks.
    pub fn join_multicast(&mut self, id: Id) -> nix::Result<()> {
        let end = self.end(id);
        let could_join = matches!(end.state, State::Bound | State::AddressResolved)
            && end.transport == Transport::Ud
            && end.gid().is_some();
        Err(if could_join { Errno::EOPNOTSUPP } else { Errno::EINVAL })
    }
}
