//! Listening at an address, and answering requests.

use super::builder::{candidates, check_private_data, check_qp};
use super::failure::{Action, Failure};
use super::lock;
use super::manager::Handle;
use super::table::{Addresses, BACKLOG, Incoming, Phase, Table};
use super::{Connection, ConnectionBuilder};
use crate::{Device, QpBuilder, QueuePair};
use bnxt_re_backend::cm::{Id, Param};
use bnxt_re_backend::{Error, QpAttributes, QpState, Result};
use nix::errno::Errno;
use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// An rdma_cm port at which a device takes connections. Any number of threads or tasks may accept
/// from one.
///
/// Up to 1,024 requests wait for the program, and more are rejected. Dropping the listener rejects
/// those, and frees the port. The connections that it has returned go on.
///
/// ```
/// use bnxt_re::{Device, Listener, Request};
/// use std::time::Duration;
///
/// let pd = Device::private()?.alloc_pd()?;
/// let listener = Listener::bind(pd.device(), "127.0.0.1:0")?;
/// let (address, mut client) = (listener.local_addr(), pd.qp().rc()?);
/// let connecting = std::thread::spawn(move || client.connect_to(address).map(|_| client));
///
/// let (mut server, connection) = listener.accept(&pd.qp())?;
/// server.post_recv(0, pd.buffer(64)?)?;
/// let mut client = connecting.join().unwrap()?;
/// client.post_send(Request::send(b"hello"))?;
/// assert_eq!(server.recv_cq().wait(Duration::from_secs(5))?.ok()?.data(), b"hello");
///
/// drop(client);
/// connection.wait_disconnected(Duration::from_secs(5))?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub struct Listener {
    handle: Handle,
    address: SocketAddr,
    settings: ConnectionBuilder,
    /// What `accept` has answered, and has not returned yet.
    answered: Mutex<VecDeque<(QueuePair, Connection)>>,
}

impl ConnectionBuilder {
    /// As [`Listener::bind`]. The listener's connections get these settings.
    pub fn bind(&self, device: &Device, address: impl ToSocketAddrs) -> Result<Listener> {
        self.check(Connection::MAX_REPLY_DATA)?;
        let mut failures = Vec::new();
        for wanted in candidates(address.to_socket_addrs())? {
            let handle = Handle::create(device, &Arc::default())?;
            let listening = listen(&mut *handle.table()?, handle.id, wanted);
            match listening {
                Ok(address) => {
                    let (settings, answered) = (self.clone(), Mutex::default());
                    return Ok(Listener { handle, address, settings, answered });
                }
                Err(failure) => failures.push((wanted, failure)),
            }
        }
        let furthest = failures.into_iter().rev().max_by_key(|(_, failure)| failure.progress());
        let (address, failure) = furthest.expect("an address has been tried");
        Err(failure.into_error(Action::Listen(address), device))
    }
}

/// Makes a new id listen, and returns the address that it has got.
fn listen(table: &mut Table, id: Id, wanted: SocketAddr) -> Result<SocketAddr, Failure> {
    let channel = table.channel.clone();
    channel.bind(id, wanted).map_err(|errno| {
        // A conflict with a wildcard has the errno of a foreign address. Only that fails on any port.
        let mut any_port = wanted;
        any_port.set_port(0);
        let is_conflict = errno == Errno::EADDRNOTAVAIL && channel.bind(id, any_port).is_ok();
        Failure::Unbound(if is_conflict { Errno::EADDRINUSE } else { errno })
    })?;
    let address = table.addresses(id)?.local;
    channel.listen(id).map_err(Failure::Unbound)?;
    table.enter(id, Phase::Listening { address, requests: VecDeque::new(), pruned_at: None });
    Ok(address)
}

impl Listener {
    /// Listens at the first of the addresses that can be bound. Port 0 picks a free port.
    ///
    /// The address is the device's own, loopback or a wildcard. Requests that arrive at another
    /// device are rejected. [`Connection::builder`] has other settings.
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        Connection::builder().bind(device, address)
    }

    /// The address that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next connection that is ready at both ends, with a QP from this builder.
    ///
    /// It answers every request that it finds meanwhile, so a slow client holds up no other. A
    /// later call may therefore return a QP from this call's builder. The peer may send at once,
    /// and by default repeats that until a receive is posted.
    ///
    /// A request that cannot be answered, as when there is no route back, is rejected and skipped.
    /// An error is therefore the listener's, the device's or the builder's.
    ///
    /// To see a request first, or to post receives first, use [`Self::request`].
    pub fn accept(&self, qp: &QpBuilder) -> Result<(QueuePair, Connection)> {
        self.accept_timeout(qp, Duration::MAX)
    }

    /// As [`Self::accept`], but after `timeout` it fails with [`Error::TimedOut`].
    pub fn accept_timeout(
        &self,
        qp: &QpBuilder,
        timeout: Duration,
    ) -> Result<(QueuePair, Connection)> {
        self.handle.signal.wait(timeout, || self.try_accept(qp))
    }

    /// As [`Self::accept`], for a task. Dropping the future loses no connection.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self, qp: &QpBuilder) -> Result<(QueuePair, Connection)> {
        self.handle.signal.until(|| self.try_accept(qp)).await
    }

    /// Waits for the next request, for the program to accept or reject.
    pub fn request(&self) -> Result<ConnectRequest> {
        self.request_timeout(Duration::MAX)
    }

    /// As [`Self::request`], but after `timeout` it fails with [`Error::TimedOut`].
    pub fn request_timeout(&self, timeout: Duration) -> Result<ConnectRequest> {
        self.handle.signal.wait(timeout, || self.try_request())
    }

    /// As [`Self::request`], for a task. Dropping the future loses no request.
    #[cfg(feature = "tokio")]
    pub async fn request_async(&self) -> Result<ConnectRequest> {
        self.handle.signal.until(|| self.try_request()).await
    }

    fn try_request(&self) -> Result<Option<ConnectRequest>> {
        let mut table = self.handle.table()?;
        let next = match &mut table.entry(self.handle.id).phase {
            Phase::Listening { requests, .. } => requests.pop_front(),
            Phase::Ended(failure) => {
                let action = Action::Listen(self.address);
                return Err(failure.clone().into_error(action, &self.handle.device));
            }
            _ => None,
        };
        Ok(next.map(|Incoming { id, addresses, param }| ConnectRequest {
            handle: self.handle.adopt(&mut table, id),
            addresses,
            param,
            settings: self.settings.clone(),
        }))
    }

    fn try_accept(&self, builder: &QpBuilder) -> Result<Option<(QueuePair, Connection)>> {
        // In a `fork` child this fails before the lock is taken.
        self.handle.device.manager()?;
        let mut answered = lock(&self.answered);
        loop {
            answered.retain(|(_, connection)| connection.is_established().is_ok());
            let is_ready = |(_, it): &(_, Connection)| matches!(it.is_established(), Ok(Some(())));
            if let Some(ready) = answered.iter().position(is_ready) {
                return Ok(answered.remove(ready));
            }
            let request = if answered.len() < BACKLOG { self.try_request()? } else { None };
            let Some(request) = request else { return Ok(None) };
            let mut qp = builder.rc()?;
            match request.accept(&mut qp) {
                Ok(connection) => answered.push_back((qp, connection)),
                // This failure is the request's own, and the request has been rejected.
                Err(Error::Connection { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

/// A client's request for a connection. Dropping it rejects it.
#[must_use = "call `accept` or `reject`"]
pub struct ConnectRequest {
    handle: Handle,
    addresses: Addresses,
    param: Param,
    settings: ConnectionBuilder,
}

impl ConnectRequest {
    /// The address that the client has asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses.local
    }

    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addresses.peer
    }

    /// The private data that the client sent. The wire has no length, so zeros follow it.
    pub fn private_data(&self) -> &[u8] {
        &self.param.private_data
    }

    /// Connects an RC QP of the listener's device to the client, and replies with the listener's
    /// private data. Receives that are already posted are there before the client can send.
    ///
    /// It does not wait for the client, so it suits tasks too. To send first, call
    /// [`Connection::wait_established`]: an earlier send is lost, and repeated only after the ACK
    /// timeout. If the client has given up, the error has ECONNABORTED.
    pub fn accept(self, qp: &mut QueuePair) -> Result<Connection> {
        let Self { handle, addresses, param, settings } = self;
        settings.check(Connection::MAX_REPLY_DATA)?;
        check_qp(qp)?;
        if !std::ptr::eq(qp.pd().device().manager()?, handle.device.manager()?) {
            return Err(Error::Invalid("the QP must be on the listener's device".into()));
        }
        let (action, reply) = (Action::Accept(addresses.peer), settings.offer(qp, Some(&param)));
        settings.make_ready(qp, &handle, &reply, action)?;
        let mut table = handle.table()?;
        if let Err(errno) = table.channel.accept(handle.id, &reply) {
            let failure = table.cause(handle.id, "rdma_accept", errno);
            drop(table);
            // This fails too on a removed device, and would hide the cause.
            _ = qp.modify(&QpAttributes::to(QpState::Error));
            return Err(failure.into_error(action, &handle.device));
        }
        table.enter(handle.id, Phase::ReplySent);
        handle.set_timeout(&mut table, settings.timeout)?;
        drop(table);
        Ok(Connection::attach(qp, handle, addresses, param.private_data))
    }

    /// As [`Self::accept`], with up to 196 bytes of private data for this client alone.
    pub fn accept_with(self, qp: &mut QueuePair, private_data: &[u8]) -> Result<Connection> {
        Self { settings: self.settings.private_data(private_data), ..self }.accept(qp)
    }

    /// Rejects it. The client gets [`Error::Rejected`], with up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, Connection::MAX_REJECT_DATA)?;
        // The call fails only if the client has given up, and then nobody needs the answer.
        _ = self.handle.table()?.channel.reject(self.handle.id, private_data);
        Ok(())
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectRequest({} to {})", self.peer_addr(), self.local_addr())
    }
}
