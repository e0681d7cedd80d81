//! Binding, listening and resolving.

use super::agent::{Agent, End, Id, MOST_BACKLOG, State};
use super::events::EventKind;
use super::message::Request;
use super::network::{Network, Reach};
use crate::control::{Gid, Mtu, Path, Transport, gid_of};
use crate::device::is_this_host;
use crate::link::Claim;
use crate::memory::secret;
use nix::errno::Errno;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

/// Linux's default range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

/// An option of an id.
#[derive(Clone, Copy, Debug)]
pub enum Setting {
    /// The traffic class of the connections that it makes.
    TypeOfService(u8),
    /// Lets ids that all set this share a port, until one of them wants to listen.
    ReuseAddress(bool),
    /// Keeps an IPv6 wildcard from covering IPv4.
    OneFamily(bool),
    /// The QP's `timeout`.
    AckTimeout(u8),
    /// While a listener has this many requests unread, other hosts must repeat theirs. Zero asks
    /// for the most.
    Backlog(u32),
}

/// Where an id stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its own address, once it is bound.
    pub source: Option<SocketAddr>,
    /// The other end's.
    pub destination: Option<SocketAddr>,
    /// The port's GID for it. A wildcard has none, and belongs to no device.
    pub gid: Option<Gid>,
    /// The way to the other end, once the route is resolved.
    pub path: Option<Path>,
    /// The `timeout` for that path.
    pub ack_timeout: u8,
    /// That path's MTU.
    pub mtu: Mtu,
    /// The other end's GID, once it is known.
    pub destination_gid: Option<Gid>,
}

fn in_family_of(address: SocketAddr, v4: Ipv4Addr, v6: Ipv6Addr) -> IpAddr {
    if address.is_ipv4() { v4.into() } else { v6.into() }
}

fn loopback_like(address: SocketAddr) -> IpAddr {
    in_family_of(address, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)
}

impl<Peer> End<Peer> {
    fn answers_for(&self, request: &Request) -> bool {
        let Some(Claim { address, .. }) = self.claim else { return false };
        let to = request.destination;
        let covers = match address.ip().is_unspecified() {
            true => address.is_ipv4() == to.is_ipv4() || address.is_ipv6() && !self.one_family,
            false => address.ip() == to.ip(),
        };
        covers && (self.space, self.transport) == (request.space, request.transport)
    }
}

impl<N: Network> Agent<N> {
    pub fn set(&mut self, id: Id, setting: Setting) -> nix::Result<()> {
        let end = self.ends.get_mut(&id).ok_or(Errno::ENOENT)?;
        match setting {
            Setting::TypeOfService(class) => end.traffic_class = class,
            Setting::Backlog(0) => end.backlog = MOST_BACKLOG,
            Setting::Backlog(most) => end.backlog = MOST_BACKLOG.min(most as usize),
            Setting::AckTimeout(timeout) if end.transport == Transport::Rc => {
                end.ack_timeout = Some(timeout);
            }
            Setting::OneFamily(only) if end.state <= State::Bound => end.one_family = only,
            Setting::ReuseAddress(reuse)
                if end.state == State::Idle || reuse && end.state != State::Listening =>
            {
                end.reuse_address = reuse;
                if let Some(claim) = &mut end.claim {
                    self.network.ports().share(claim, true)?;
                }
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    /// Takes a port that nothing else holds at this address.
    fn take_any_port(&mut self, wanted: Claim) -> nix::Result<Claim> {
        let offset = secret() as usize % EPHEMERAL_PORTS.len();
        let first = EPHEMERAL_PORTS.start() + offset as u16;
        let mut claim = Claim { shared: false, ..wanted };
        for port in (first..=*EPHEMERAL_PORTS.end()).chain(*EPHEMERAL_PORTS.start()..first) {
            claim.address.set_port(port);
            match self.network.ports().take(claim) {
                Err(Errno::EADDRINUSE) => continue,
                taken => taken?,
            }
            if wanted.shared {
                // If this fails the port is only less shared than was asked.
                let _ = self.network.ports().share(&mut claim, true);
            }
            return Ok(claim);
        }
        Err(Errno::EADDRNOTAVAIL)
    }

    pub fn bind(&mut self, id: Id, address: SocketAddr) -> nix::Result<()> {
        let end = self.end_in(id, State::Idle)?;
        let gid = gid_of(address.ip());
        if !address.ip().is_unspecified() && end.host != Some(gid) && !is_this_host(gid) {
            return Err(Errno::EADDRNOTAVAIL);
        }
        let both_families = address.is_ipv6() && !end.one_family;
        let mut claim =
            Claim { space: end.space as u8, address, both_families, shared: end.reuse_address };
        match address.port() {
            0 => claim = self.take_any_port(claim)?,
            _ => self.network.ports().take(claim)?,
        }
        self.bound.insert((claim.address.port(), id));
        let end = self.end(id);
        (end.state, end.claim, end.source) = (State::Bound, Some(claim), Some(claim.address));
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
        self.network.ports().share(claim, false)?;
        *state = State::Listening;
        self.review_held();
        Ok(())
    }

    /// The id in this state whose port a request names.
    pub fn bound_for(&self, request: &Request, state: State) -> Option<Id> {
        let port = request.destination.port();
        let mut on_port = self.bound.range((port, Id(0))..=(port, Id(u32::MAX))).map(|&(_, id)| id);
        on_port.find(|id| self.ends[id].state == state && self.ends[id].answers_for(request))
    }

    pub fn resolve_address(
        &mut self,
        id: Id,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> nix::Result<()> {
        let any = in_family_of(destination, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED);
        let source = self.end(id).source.or(source).unwrap_or((any, 0).into());
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::EINVAL);
        }
        if self.end(id).state == State::Idle {
            self.bind(id, source)?;
        }
        let end = self.end_in(id, State::Bound)?;
        let mut source = end.source.ok_or(Errno::EINVAL)?;
        let own =
            end.host.map(|own| if source.is_ipv4() { own.to_canonical() } else { own.into() });
        if destination.ip().is_unspecified() {
            let own = own.filter(|own| own.is_loopback() && own.is_ipv4() == source.is_ipv4());
            destination.set_ip(own.unwrap_or(loopback_like(destination)));
        }
        let reach = self.network.reach(destination.ip());
        let is_remote = reach == Reach::Network;
        if source.ip().is_unspecified() {
            source.set_ip(match own {
                Some(own) if is_remote => own,
                _ if destination.ip().is_loopback() => loopback_like(destination),
                _ => destination.ip(),
            });
        }
        if reach == Reach::Nowhere || is_remote && Some(source.ip()) != own {
            self.report(id, EventKind::AddressError(Errno::EHOSTUNREACH));
            return Ok(());
        }
        let end = self.end(id);
        (end.source, end.destination, end.is_remote) = (Some(source), Some(destination), is_remote);
        end.state = State::AddressResolved;
        self.report(id, EventKind::AddressResolved);
        Ok(())
    }

    pub fn resolve_route(&mut self, id: Id) -> nix::Result<()> {
        self.end_in(id, State::AddressResolved)?.state = State::RouteResolved;
        self.report(id, EventKind::RouteResolved);
        Ok(())
    }
}
