//! Runs the rules on a fabric, for any number of threads.

use super::addresses::{Route, Setting};
use super::agent::{Agent, ChannelId, Id};
use super::events::{Event, EventKind, Flag, Queue};
use super::explain::{Asked, explain_event};
use super::gateway::News;
use super::links::{Arrival, Links, Uplink};
use super::message::{Offer, PortSpace, RejectReason};
use crate::fabric::{CmTransport, Fabric};
use crate::transport::roce::{Capture, UdpHost};
use crate::{Diagnostics, Journal, check_port, threads};
use bnxt_re_backend::{Identity, OsContext, QpAttributes, QpState, Result, Transport};
use bnxt_re_os::{AtExit, ForkGeneration, Thread, after_destructors, lock_at_exit};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

type Rules = Agent<Links>;

struct Shared {
    agent: Mutex<Rules>,
    stopping: AtomicBool,
}

impl Shared {
    /// Runs `act` on rules that have heard all there is. A program may learn through its QP that
    /// the peer is connected, so a call must not overtake a message that was sent before it.
    fn run<R>(&self, act: impl FnOnce(&mut Rules) -> R) -> R {
        self.run_locked(&mut self.agent.lock().unwrap_or_else(PoisonError::into_inner), act)
    }

    fn run_locked<R>(&self, agent: &mut Rules, act: impl FnOnce(&mut Rules) -> R) -> R {
        let now = agent.network.virtual_time().unwrap_or_else(Instant::now);
        let heard = agent.network.hear(now);
        agent.advance(now);
        for (peer, arrival) in heard {
            match arrival {
                Arrival::HangUp(reason) => agent.lose(peer, reason),
                Arrival::ListIds => agent.list_ids_to(peer),
                Arrival::News(News::Packet(packet)) => agent.receive(peer, packet),
                Arrival::News(News::Silence(id)) => agent.give_up(peer, Id(id)),
            }
        }
        let result = act(agent);
        let next = if self.stopping.load(SeqCst) { Some(agent.now) } else { agent.next_deadline() };
        agent.network.rest(next);
        result
    }
}

/// A process's connection manager, with the thread that answers while the program does not call.
pub struct ConnectionManager {
    shared: Arc<Shared>,
    thread: Option<Thread>,
    /// It belongs to no one device, so it has its own.
    journal: Journal,
    diagnostics: Diagnostics,
    fork_generation: ForkGeneration,
}

impl ConnectionManager {
    /// Joins a fabric, with the address and the aids that the environment asks for.
    pub fn start(fabric: Fabric) -> Result<Arc<Self>> {
        let uplink = match UdpHost::from_env(&fabric)? {
            Some(host) => Some(Uplink { port: host.open_manager()?, host }),
            None => None,
        };
        Self::start_with(fabric, uplink, &Diagnostics::from_env()?)
    }

    /// Joins a fabric, and perhaps a network. On virtual time it acts only when it is called.
    pub fn start_with(
        fabric: Fabric,
        uplink: Option<Uplink>,
        diagnostics: &Diagnostics,
    ) -> Result<Arc<Self>> {
        let action = format!("manage connections in {}", fabric.path().display());
        let transport = CmTransport::open(fabric).in_order_to(&action)?;
        let journal = Journal::new(Identity::here(0), diagnostics)?;
        let capture = diagnostics.pcap.as_deref().map(Capture::join).transpose()?;
        let (ringer, has_uplink) = (transport.ringer(), uplink.is_some());
        let mut links = Links::new(transport, uplink, capture);
        links.rest(None);
        let is_virtual = links.virtual_time().is_some();
        let agent = Mutex::new(Agent::new(links, Instant::now()));
        let shared = Arc::new(Shared { agent, stopping: AtomicBool::new(false) });
        let for_thread = Arc::clone(&shared);
        let answer = move || {
            while !for_thread.stopping.load(SeqCst) {
                ringer.wait();
                for_thread.run(|_| ());
            }
        };
        let thread = (!is_virtual).then(|| threads::spawn(c"bnxt-re-cm", answer)).transpose()?;
        let manager = Arc::new(Self {
            shared,
            thread,
            journal,
            diagnostics: diagnostics.clone(),
            fork_generation: ForkGeneration::current(),
        });
        if has_uplink && !is_virtual {
            after_destructors(Arc::downgrade(&manager) as _);
        }
        Ok(manager)
    }

    /// Whether it belongs to the parent of this `fork` child. Every call then fails with EACCES.
    pub fn is_inherited(&self) -> bool {
        self.fork_generation.is_inherited()
    }

    fn run<R>(&self, act: impl FnOnce(&mut Rules) -> nix::Result<R>) -> nix::Result<R> {
        if self.is_inherited() { Err(Errno::EACCES) } else { self.shared.run(act) }
    }

    /// A new channel, with no ids.
    pub fn open_channel(self: &Arc<Self>) -> nix::Result<EventChannel> {
        let (reader, writer) =
            socketpair(AddressFamily::Unix, SockType::Datagram, None, SockFlag::SOCK_CLOEXEC)?;
        let flag = Arc::new(Flag { reader, writer });
        let id = self.run(|agent| Ok(agent.open_channel(Queue::new(Arc::clone(&flag)))))?;
        Ok(EventChannel { manager: Arc::clone(self), id, flag })
    }
}

/// Other hosts cannot see a process end, so it tells them.
impl AtExit for ConnectionManager {
    fn at_exit(&self) {
        if !self.is_inherited()
            && let Some(mut agent) = lock_at_exit(&self.shared.agent)
        {
            self.shared.run_locked(&mut agent, Agent::leave_other_hosts);
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.is_inherited() {
            // The thread does not exist here. Its reference keeps the parent's socket in place.
            return;
        }
        self.shared.run(|_| self.shared.stopping.store(true, SeqCst));
        thread.join();
    }
}

/// Some ids, and their events. Dropping it destroys the ids.
///
/// Its descriptor is a socket that is readable while there is an event. Poll it or peek at it,
/// but do not read it.
pub struct EventChannel {
    manager: Arc<ConnectionManager>,
    id: ChannelId,
    flag: Arc<Flag>,
}

impl EventChannel {
    fn on<R>(
        &self,
        id: Id,
        asked: Asked,
        act: impl FnOnce(&mut Rules) -> nix::Result<R>,
    ) -> nix::Result<R> {
        self.manager.run(|agent| {
            let checked = agent.check(self.id, id);
            let state = checked.ok().map(|()| agent.end(id).state);
            let outcome = checked.and_then(|()| act(agent));
            (outcome.inspect(|_| asked.note_success(&self.manager.journal)))
                .inspect_err(|&errno| asked.explain(errno, state, &self.manager.journal))
        })
    }

    /// Makes an id, whose events will carry `context`.
    pub fn create(&self, context: u64, space: PortSpace, transport: Transport) -> nix::Result<Id> {
        self.manager.run(|agent| Ok(agent.create(self.id, Some(context), space, transport)))
    }

    /// Destroys an id, ending its connection. Returns how many of its events have been taken.
    pub fn destroy(&self, id: Id) -> nix::Result<u32> {
        self.on(id, Asked::Other("rdma_destroy_id"), |agent| Ok(agent.destroy(id)))
    }

    /// Moves an id and its waiting events to another channel. Returns how many have been taken.
    pub fn migrate(&self, id: Id, to: &Self) -> nix::Result<u32> {
        if !Arc::ptr_eq(&self.manager, &to.manager) {
            return Err(Errno::EINVAL);
        }
        self.on(id, Asked::Other("rdma_migrate_id"), |agent| Ok(agent.migrate(id, to.id)))
    }

    /// Sets an option.
    pub fn set(&self, id: Id, setting: Setting) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_set_option"), |agent| agent.set(id, setting))
    }

    /// Takes a port at a wildcard or an address of this host. Port 0 asks for any.
    pub fn bind(&self, id: Id, address: SocketAddr) -> nix::Result<()> {
        self.on(id, Asked::Bind(address), |agent| agent.bind(id, address))?;
        check_port(address.port(), &self.manager.diagnostics);
        Ok(())
    }

    /// Starts to take requests, on any port if the id has none.
    pub fn listen(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Listen, |agent| agent.listen(id))
    }

    /// Names the other end, binding to `source` first if need be. An event gives the outcome.
    pub fn resolve_address(
        &self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> nix::Result<()> {
        let alike = source.filter(|source| source.is_ipv4() == destination.is_ipv4());
        let bound = self.on(id, Asked::ResolveAddress(alike), |agent| {
            agent.resolve_address(id, source, destination).map(|()| agent.end(id).source)
        })?;
        bound.inspect(|bound| check_port(bound.port(), &self.manager.diagnostics));
        Ok(())
    }

    /// Finds the path to the other end. An event follows at once, but the timeout must not be zero.
    pub fn resolve_route(&self, id: Id, timeout: Duration) -> nix::Result<()> {
        self.on(id, Asked::ResolveRoute, |agent| agent.resolve_route(id, timeout))
    }

    /// The id's addresses and path, as far as they are known.
    pub fn route(&self, id: Id) -> nix::Result<Route> {
        self.on(id, Asked::Other("rdma_query_route"), |agent| Ok(agent.end(id).route()))
    }

    /// The attributes that move the id's QP to `state`.
    pub fn qp_attributes(&self, id: Id, state: QpState) -> nix::Result<QpAttributes> {
        self.on(id, Asked::Other("rdma_init_qp_attr"), |agent| agent.end(id).qp_attributes(state))
    }

    /// Sends a request.
    pub fn connect(&self, id: Id, offer: &Offer) -> nix::Result<()> {
        self.on(id, Asked::Connect(offer.private_data.len()), |agent| agent.connect(id, offer))
    }

    /// Accepts a request. From now on its id has events, which carry `context`. If this
    /// fails, the request is rejected.
    pub fn accept(&self, id: Id, context: u64, offer: &Offer) -> nix::Result<()> {
        self.on(id, Asked::Accept(offer.private_data.len()), |agent| {
            agent.accept(id, context, offer)
        })
    }

    /// Confirms a response.
    pub fn establish(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Establish, |agent| agent.establish(id))
    }

    /// Says that an accepted connection's QP has had a message, so it need not be confirmed.
    pub fn notify_established(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_notify"), |agent| agent.notify_established(id))
    }

    /// Says that a connection's QP has moved to its alternate path.
    pub fn notify_migrated(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_notify"), |agent| agent.notify_migrated(id))
    }

    /// Fails, since there are no multicast groups.
    pub fn join_multicast(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_join_multicast"), |agent| agent.join_multicast(id))
    }

    /// Refuses a request or a response.
    pub fn reject(&self, id: Id, reason: RejectReason, private_data: &[u8]) -> nix::Result<()> {
        self.on(id, Asked::Reject(private_data.len()), |agent| {
            agent.reject(id, reason, private_data)
        })
    }

    /// Ends a connection, or agrees to its end.
    pub fn disconnect(&self, id: Id) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_disconnect"), |agent| agent.disconnect(id))
    }

    /// Queues an event of the program's own.
    pub fn post(&self, id: Id, code: u32, status: i32, argument: u64) -> nix::Result<()> {
        self.on(id, Asked::Other("rdma_write_cm_event"), |agent| {
            agent.report(id, EventKind::Posted { code, status, argument });
            Ok(())
        })
    }

    /// Takes the oldest event, if there is one.
    pub fn try_event(&self) -> nix::Result<Option<Event>> {
        self.manager.run(|agent| {
            let event = agent.next_event(self.id);
            Ok(event.inspect(|event| {
                explain_event(&event.kind, agent.end(event.id), &self.manager.journal)
            }))
        })
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.flag.reader.as_fd()
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        if !self.manager.is_inherited() {
            self.manager.shared.run(|agent| agent.close_channel(self.id));
        }
    }
}
