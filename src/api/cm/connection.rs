//! A connection, once its QP is ready.

use super::ConnectionBuilder;
use super::failure::{Action, Failure};
use super::manager::Handle;
use super::table::{Addresses, Entry, Flush, Phase};
use crate::QueuePair;
use crate::api::backend::ByBackend;
use bnxt_re_backend::{QpAttributes, QpState, Result};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// The state of a QP's connection by address. Clones are handles to the same one.
///
/// The connection belongs to the QP, and dropping this handle does not end it. It ends when either
/// side calls [`Self::disconnect`], drops or resets its QP, exits or is killed. The QP is then
/// moved to ERR, which flushes its requests.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    handle: Handle,
    addresses: Addresses,
    private_data: Vec<u8>,
}

/// A QP's hold on its connection. Once this is dropped, the manager's thread leaves the QP alone.
pub struct Attachment(Connection);

impl Drop for Attachment {
    fn drop(&mut self) {
        // A QP that is being destroyed or reset needs no flush.
        _ = self.0.with_entry(|entry| entry.flush = None);
        self.0.0.handle.close(Failure::Disconnected);
    }
}

impl QueuePair {
    /// Its connection, if that was made by address.
    pub fn connection(&self) -> Option<&Connection> {
        self.attachment.as_ref().map(|attachment| &attachment.0)
    }

    fn flusher(&self) -> Flush {
        match &self.driver {
            ByBackend::Verbs(qp) => Box::new(qp.flusher()),
            ByBackend::Emulated(qp) => {
                let (nic, number) = (qp.config().send_cq.device().clone(), qp.number());
                Box::new(move || _ = nic.modify_qp(number, &QpAttributes::to(QpState::Error)))
            }
        }
    }
}

impl Connection {
    /// The most private data in a client's request.
    pub const MAX_REQUEST_DATA: usize = 56;
    /// The most private data in a server's reply.
    pub const MAX_REPLY_DATA: usize = 196;
    /// The most private data in a rejection.
    pub const MAX_REJECT_DATA: usize = 148;

    /// A builder, for connecting or listening with other settings.
    pub fn builder() -> ConnectionBuilder {
        ConnectionBuilder::default()
    }

    /// Gives a QP the connection whose handshake this end has just finished.
    pub(super) fn attach(
        qp: &mut QueuePair,
        handle: Handle,
        addresses: Addresses,
        private_data: Vec<u8>,
    ) -> Self {
        let connection = Self(Arc::new(Shared { handle, addresses, private_data }));
        qp.attachment = Some(Attachment(connection.clone()));
        let flush = qp.flusher();
        _ = connection.with_entry(|entry| match entry.phase {
            Phase::Ended(_) => flush(),
            _ => entry.flush = Some(flush),
        });
        connection
    }

    fn with_entry<R>(&self, act: impl FnOnce(&mut Entry) -> R) -> Result<R> {
        let handle = &self.0.handle;
        Ok(act(handle.table()?.entry(handle.id)))
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.addresses.local
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.addresses.peer
    }

    /// The private data that the peer sent. The wire has no length, so zeros follow it.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Whether it has not ended. In a `fork` child it never is connected.
    pub fn is_connected(&self) -> bool {
        matches!(self.has_ended(), Ok(None))
    }

    /// Flushes the QP and tells the peer, without waiting. Await your last send first, or it may
    /// be flushed. A second call does nothing.
    pub fn disconnect(&self) -> Result<()> {
        self.0.handle.table().map(|mut table| table.disconnect(self.0.handle.id))
    }

    /// Waits until the peer's QP is ready too, or fails with the reason why it never will be.
    ///
    /// Only a server that sends first, after [`ConnectRequest::accept`](super::ConnectRequest::accept),
    /// needs this. After `timeout` it fails with [`Error::TimedOut`](crate::Error::TimedOut).
    pub fn wait_established(&self, timeout: Duration) -> Result<()> {
        self.0.handle.signal.wait(timeout, || self.is_established())
    }

    /// Waits until the connection has ended, and its QP is in ERR. After `timeout` it fails with
    /// [`Error::TimedOut`](crate::Error::TimedOut).
    pub fn wait_disconnected(&self, timeout: Duration) -> Result<()> {
        self.0.handle.signal.wait(timeout, || self.has_ended())
    }

    /// As [`Self::wait_established`], for a task.
    #[cfg(feature = "tokio")]
    pub async fn established(&self) -> Result<()> {
        self.0.handle.signal.until(|| self.is_established()).await
    }

    /// As [`Self::wait_disconnected`], for a task.
    #[cfg(feature = "tokio")]
    pub async fn disconnected(&self) -> Result<()> {
        self.0.handle.signal.until(|| self.has_ended()).await
    }

    pub(super) fn is_established(&self) -> Result<Option<()>> {
        let state = self.with_entry(|entry| match &entry.phase {
            Phase::Ended(failure) if !entry.was_established => Err(failure.clone()),
            _ => Ok(entry.was_established.then_some(())),
        })?;
        let action = Action::Accept(self.peer_addr());
        state.map_err(|failure| failure.into_error(action, &self.0.handle.device))
    }

    fn has_ended(&self) -> Result<Option<()>> {
        self.with_entry(|entry| matches!(entry.phase, Phase::Ended(_)).then_some(()))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.local_addr(), self.peer_addr())
    }
}
