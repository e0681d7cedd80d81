//! Event channels, with a method for each librdmacm call.

use crate::ConnectionManager;
use crate::explain::{Call, explain_event};
use crate::ids::{ChannelId, Event, EventKind, Id, IdOption, IdTable, Route};
use crate::protocol::{ConnParam, PortSpace, RejectReason, State};
use bnxt_re_backend::{QpAttributes, QpState, Transport};
use bnxt_re_os::ReadyFlag;
use nix::errno::Errno;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// An `rdma_event_channel`: some ids, and their events. Dropping it destroys the ids.
///
/// Its descriptor is readable while there is an event. Poll it, but do not read it.
pub struct EventChannel {
    manager: Arc<ConnectionManager>,
    id: ChannelId,
    readiness: Arc<ReadyFlag>,
}

impl EventChannel {
    /// `rdma_create_event_channel`.
    pub fn open(manager: &Arc<ConnectionManager>) -> nix::Result<Self> {
        Self::with_flag(manager, ReadyFlag::new()?)
    }

    /// As [`Self::open`], with this descriptor.
    pub fn with_flag(manager: &Arc<ConnectionManager>, flag: ReadyFlag) -> nix::Result<Self> {
        let readiness = Arc::new(flag);
        let id = manager.run(|ids| ids.open_channel(Arc::clone(&readiness)))?;
        Ok(Self { manager: Arc::clone(manager), id, readiness })
    }

    /// As [`ReadyFlag::disown`]. On return, no event is signalled on the old descriptor.
    pub fn disown_descriptor(&self, duplicate: Option<OwnedFd>) {
        _ = self.manager.run(|_| self.readiness.disown(duplicate));
    }

    /// Validates an id, runs a call on it, and explains a failure.
    fn run<R>(
        &self,
        id: Id,
        call: Call,
        body: impl FnOnce(&mut IdTable) -> nix::Result<R>,
    ) -> nix::Result<R> {
        let journal = &self.manager.journal;
        self.manager.run(|ids| {
            let checked = ids.check(self.id, id);
            let state = checked.ok().map(|()| ids.entry(id).state);
            let outcome = match state {
                Some(State::Removed) if !matches!(call, Call::Destroy) => Err(Errno::ENXIO),
                _ => checked.and_then(|()| body(ids)).inspect(|_| call.note_success(journal)),
            };
            outcome.inspect_err(|&errno| call.explain(errno, state, journal))
        })?
    }

    /// `rdma_create_id`. The id's events will carry `context`.
    pub fn create(&self, context: u64, space: PortSpace, transport: Transport) -> nix::Result<Id> {
        self.manager.run(|ids| ids.create(self.id, Some(context), space, transport))
    }

    /// `rdma_destroy_id`, which ends the id's connection. Returns how many of its events were read.
    pub fn destroy(&self, id: Id) -> nix::Result<u32> {
        self.run(id, Call::Destroy, |ids| Ok(ids.destroy(id)))
    }

    /// `rdma_migrate_id`, which moves unread events too. Returns how many of its events were read.
    pub fn migrate(&self, id: Id, to: &Self) -> nix::Result<u32> {
        if !Arc::ptr_eq(&self.manager, &to.manager) {
            return Err(Errno::EINVAL);
        }
        self.run(id, Call::Other("rdma_migrate_id"), |ids| Ok(ids.migrate(id, to.id)))
    }

    /// `rdma_set_option`.
    pub fn set(&self, id: Id, option: IdOption) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_set_option"), |ids| ids.set(id, option))
    }

    /// `rdma_bind_addr`, to a wildcard or an address of this host. Port 0 picks an ephemeral port.
    pub fn bind(&self, id: Id, address: SocketAddr) -> nix::Result<()> {
        self.run(id, Call::Bind(address), |ids| ids.bind(id, address))?;
        (self.manager.on_bind)(address.port());
        Ok(())
    }

    /// `rdma_listen`. An id that is not bound gets an ephemeral port.
    pub fn listen(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Listen, |ids| ids.listen(id))
    }

    /// `rdma_resolve_addr`, which binds an unbound id to `source`. An event gives the outcome:
    /// at once, unless the port is down, and then within `timeout`.
    pub fn resolve_address(
        &self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> nix::Result<()> {
        let same_family = source.filter(|source| source.is_ipv4() == destination.is_ipv4());
        let bound = self.run(id, Call::ResolveAddress(same_family), |ids| {
            ids.resolve_address(id, source, destination, timeout).map(|()| ids.entry(id).source)
        })?;
        bound.inspect(|bound| (self.manager.on_bind)(bound.port()));
        Ok(())
    }

    /// `rdma_resolve_route`. The event follows at once, but the timeout must not be zero.
    pub fn resolve_route(&self, id: Id, timeout: Duration) -> nix::Result<()> {
        self.run(id, Call::ResolveRoute, |ids| ids.resolve_route(id, timeout))
    }

    /// The id's addresses and path, as far as they are known.
    pub fn route(&self, id: Id) -> nix::Result<Route> {
        self.run(id, Call::Other("rdma_query_route"), |ids| Ok(ids.entry(id).route()))
    }

    /// `rdma_init_qp_attr`: the attributes that move the id's QP to `state`.
    pub fn qp_attributes(&self, id: Id, state: QpState) -> nix::Result<QpAttributes> {
        self.run(id, Call::Other("rdma_init_qp_attr"), |ids| ids.entry(id).qp_attributes(state))
    }

    /// `rdma_connect`: sends a REQ, or for UD a SIDR_REQ.
    pub fn connect(&self, id: Id, param: &ConnParam) -> nix::Result<()> {
        self.run(id, Call::Connect(param.private_data.len()), |ids| ids.connect(id, param))
    }

    /// `rdma_accept`: sends a REP, or for UD a SIDR_REP. From now on the id has events, which carry
    /// `context`. If the call fails, the request is rejected.
    pub fn accept(&self, id: Id, context: u64, param: &ConnParam) -> nix::Result<()> {
        self.run(id, Call::Accept(param.private_data.len()), |ids| ids.accept(id, context, param))
    }

    /// `rdma_establish`: answers a REP with an RTU.
    pub fn establish(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Establish, |ids| ids.establish(id))
    }

    /// `rdma_notify` with `IBV_EVENT_COMM_EST`: the QP has received a packet, so no RTU is needed.
    pub fn notify_established(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_notify"), |ids| ids.notify_established(id))
    }

    /// `rdma_notify` with `IBV_EVENT_PATH_MIG`.
    pub fn notify_migrated(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_notify"), |ids| ids.notify_migrated(id))
    }

    /// `rdma_join_multicast`, which always fails because the device has no multicast groups.
    pub fn join_multicast(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_join_multicast"), |ids| ids.join_multicast(id))
    }

    /// `rdma_reject`, for a request or a REP.
    pub fn reject(&self, id: Id, reason: RejectReason, private_data: &[u8]) -> nix::Result<()> {
        self.run(id, Call::Reject(private_data.len()), |ids| ids.reject(id, reason, private_data))
    }

    /// `rdma_disconnect`: sends a DREQ, or answers one with a DREP.
    pub fn disconnect(&self, id: Id) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_disconnect"), |ids| ids.disconnect(id))
    }

    /// `rdma_write_cm_event`: queues an event of the program's own.
    pub fn post(&self, id: Id, code: u32, status: i32, argument: u64) -> nix::Result<()> {
        self.run(id, Call::Other("rdma_write_cm_event"), |ids| {
            ids.report(id, EventKind::Posted { code, status, argument });
            Ok(())
        })
    }

    /// Waits until there may be an event, as a `read` of the descriptor would. [`Self::notify`]
    /// must follow.
    pub fn wait(&self) -> nix::Result<()> {
        self.readiness.take()
    }

    /// Keeps the descriptor readable after [`Self::wait`], if events are left.
    pub fn notify(&self) -> nix::Result<()> {
        self.manager.run(|ids| ids.notify(self.id))
    }

    /// `rdma_get_cm_event` without blocking: takes the oldest event, if there is one.
    pub fn try_event(&self) -> nix::Result<Option<Event>> {
        self.manager.run(|ids| {
            let event = ids.next_event(self.id)?;
            explain_event(&event.kind, ids.entry(event.id), &self.manager.journal);
            Some(event)
        })
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // In a `fork` child this fails, and leaves the parent's ids alone.
        let _ = self.manager.run(|ids| ids.close_channel(self.id));
    }
}
