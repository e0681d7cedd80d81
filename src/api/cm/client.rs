//! Connecting to an address.

use super::builder::{candidates, check_qp};
use super::failure::{Action, Failure};
use super::manager::Handle;
use super::signal::Signal;
use super::table::Phase;
use super::{Connection, ConnectionBuilder};
use crate::QueuePair;
use bnxt_re_backend::cm::Param;
use bnxt_re_backend::{Error, Gid, LinkLayer, QpAttributes, QpState, Result};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

impl QueuePair {
    /// Connects an RC QP to a listener at `"host:port"`, trying each of its addresses in turn.
    ///
    /// Receives may be posted beforehand. If no server accepts, the QP is left as it was, and may
    /// be used again. [`Connection::builder`] has other settings.
    pub fn connect_to(&mut self, address: impl ToSocketAddrs) -> Result<Connection> {
        Connection::builder().connect(self, address)
    }

    /// As [`Self::connect_to`], for a task. Dropping the future withdraws the request, and leaves
    /// the QP as it was.
    #[cfg(feature = "tokio")]
    pub async fn connect_to_async(
        &mut self,
        address: impl tokio::net::ToSocketAddrs,
    ) -> Result<Connection> {
        Connection::builder().connect_async(self, address).await
    }
}

impl ConnectionBuilder {
    /// As [`QueuePair::connect_to`], with these settings.
    pub fn connect(&self, qp: &mut QueuePair, address: impl ToSocketAddrs) -> Result<Connection> {
        let mut client = Client::new(self, qp, candidates(address.to_socket_addrs())?)?;
        client.signal.clone().wait(Duration::MAX, || client.step())
    }

    /// As [`QueuePair::connect_to_async`], with these settings.
    #[cfg(feature = "tokio")]
    pub async fn connect_async(
        &self,
        qp: &mut QueuePair,
        address: impl tokio::net::ToSocketAddrs,
    ) -> Result<Connection> {
        let addresses = candidates(tokio::net::lookup_host(address).await)?;
        let mut client = Client::new(self, qp, addresses)?;
        client.signal.clone().until(|| client.step()).await
    }
}

/// One address to try.
#[derive(Clone, Copy, PartialEq)]
struct Target {
    /// As the program gave it.
    address: SocketAddr,
    /// With `None`, the route chooses.
    source: Option<IpAddr>,
    destination: SocketAddr,
}

impl Target {
    /// The same from the device's own address, which also stands in for loopback.
    fn through(self, own: IpAddr) -> Self {
        let Self { address, .. } = self;
        let destination =
            if address.ip().is_loopback() { (own, address.port()).into() } else { address };
        Self { address, source: Some(own), destination }
    }

    fn ends(self) -> (Option<SocketAddr>, SocketAddr) {
        (self.source.map(|ip| (ip, 0).into()), self.destination)
    }
}

/// The IP address in a port's GID. InfiniBand's GIDs have none.
fn ip_address(link_layer: LinkLayer, gid: Gid) -> Option<IpAddr> {
    (link_layer == LinkLayer::Ethernet).then(|| gid.to_canonical())
}

struct Client<'a> {
    settings: &'a ConnectionBuilder,
    qp: &'a mut QueuePair,
    signal: Arc<Signal>,
    untried: VecDeque<Target>,
    attempt: Option<(Target, Handle)>,
    /// The attempt that came furthest.
    failure: Option<(SocketAddr, Failure)>,
}

impl<'a> Client<'a> {
    fn new(
        settings: &'a ConnectionBuilder,
        qp: &'a mut QueuePair,
        addresses: VecDeque<SocketAddr>,
    ) -> Result<Self> {
        settings.check(Connection::MAX_REQUEST_DATA)?;
        check_qp(qp)?;
        let source = settings.source;
        let untried: VecDeque<_> = addresses
            .into_iter()
            .filter(|address| source.is_none_or(|source| source.is_ipv4() == address.is_ipv4()))
            .map(|address| Target { address, source, destination: address })
            .collect();
        if let Some(source) = source.filter(|_| untried.is_empty()) {
            return Err(Error::Invalid(format!(
                "no address has the IP version of the source {source}"
            )));
        }
        Ok(Self { settings, qp, signal: Arc::default(), untried, attempt: None, failure: None })
    }

    fn step(&mut self) -> Result<Option<Connection>> {
        loop {
            let (target, handle) = self.attempt.take().map_or_else(|| self.start(), Ok)?;
            let outcome = match &handle.table()?.entry(handle.id).phase {
                Phase::ReplyReceived(reply) => Some(Ok(reply.clone())),
                Phase::Ended(failure) => Some(Err(failure.clone())),
                _ => None,
            };
            match outcome {
                Some(Ok(reply)) => return self.finish(target, handle, reply).map(Some),
                Some(Err(failure)) => self.note(target, failure),
                None => {
                    self.attempt = Some((target, handle));
                    return Ok(None);
                }
            }
        }
    }

    /// Starts on the next address, or fails if there is none.
    fn start(&mut self) -> Result<(Target, Handle)> {
        let (device, timeout) = (self.qp.pd().device(), self.settings.timeout);
        let Some(target) = self.untried.pop_front() else {
            let (address, failure) = self.failure.take().expect("an address has been tried");
            return Err(failure.into_error(Action::Connect(address), device));
        };
        let handle = Handle::create(device, &self.signal)?;
        let mut table = handle.table()?;
        handle.set_timeout(&mut table, timeout)?;
        table.connect(handle.id, target.ends(), self.settings.offer(self.qp, None), timeout);
        drop(table);
        Ok((target, handle))
    }

    /// Records a failure, and decides what to try next.
    fn note(&mut self, target: Target, failure: Failure) {
        let (device, address) = (self.qp.pd().device(), target.address);
        let own = self.settings.source.or(ip_address(device.link_layer(), device.gid()));
        let needs_source = match &failure {
            Failure::OtherDevice(..) => true,
            // On Linux, a RoCE port reaches its own host only by the port's address.
            Failure::Unresolved(_) => address.ip().is_loopback() && !device.is_emulated(),
            _ => false,
        };
        if let Some(own) = own.filter(|own| needs_source && own.is_ipv4() == address.is_ipv4())
            && target.through(own) != target
        {
            self.untried.push_front(target.through(own));
        }
        // A rejection without data may only mean that the server listens at another address.
        if matches!(&failure, Failure::Rejected(_, data) if data.iter().any(|&byte| byte != 0)) {
            self.untried.clear();
            self.failure = None;
        }
        if self.failure.as_ref().is_none_or(|(_, best)| failure.progress() > best.progress()) {
            self.failure = Some((address, failure));
        }
    }

    /// Readies the QP, and confirms the connection.
    fn finish(&mut self, target: Target, handle: Handle, reply: Param) -> Result<Connection> {
        let action = Action::Connect(target.address);
        let agreed = self.settings.offer(self.qp, Some(&reply));
        self.settings.make_ready(self.qp, &handle, &agreed, action)?;
        let mut table = handle.table()?;
        let confirmed = table.addresses(handle.id).and_then(|addresses| {
            let sent = table.channel.establish(handle.id);
            sent.map_err(|errno| table.cause(handle.id, "rdma_establish", errno))?;
            table.enter(handle.id, Phase::Established);
            Ok(addresses)
        });
        drop(table);
        match confirmed {
            Ok(addresses) => Ok(Connection::attach(self.qp, handle, addresses, reply.private_data)),
            Err(failure) => {
                // This fails too on a removed device, and would hide the cause.
                _ = self.qp.modify(&QpAttributes::to(QpState::Error));
                Err(failure.into_error(action, &handle.device))
            }
        }
    }
}

#[test]
fn only_a_roce_gid_serves_as_a_source() {
    let gid: Gid = "fe80::2:c903:1:2".parse().unwrap();
    assert_eq!(ip_address(LinkLayer::Ethernet, gid), Some(gid.into()));
    assert_eq!(ip_address(LinkLayer::InfiniBand, gid), None);
}
