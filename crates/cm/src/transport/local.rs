//! Carries frames between the CMs of one fabric: reliably, in order, and without blocking.
//!
//! Each instance listens on a Unix socket in the fabric's directory. One socket to another instance
//! serves all connections to it, and its hang-up shows that the instance has died.

use super::ports::{FORMAT, Ports};
use crate::protocol::{Addressed, IdResource, RejectReason};
use bnxt_re_backend::Gid;
use bnxt_re_emulator::fabric::{Fabric, Listener, Socket};
use bnxt_re_os::CloseOnFork;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{MsgFlags, recv, send};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const MAX_FRAME_BYTES: usize = 512;
/// Sent to a new peer when there is no descriptor free for its socket. No frame encodes like this.
const NO_DESCRIPTOR: [u8; 1] = [0xff];
/// How soon to retry `accept`, when not even that could be sent.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// The epoll token of the listener and the timer. Those of sockets count up from it.
const LISTENER_TOKEN: u64 = 0;
/// The epoll token of the descriptor that is passed to `watch_once`.
const WATCHED_TOKEN: u64 = u64::MAX;
/// The epoll token of the interfaces' monitors.
const MONITOR_TOKEN: u64 = u64::MAX - 1;

/// What one instance sends another. A change to its encoding needs a new [`FORMAT`].
#[derive(Serialize, Deserialize)]
pub enum Frame {
    Message(Addressed),
    /// A MAD from the network that arrived at the wrong process.
    Forwarded {
        source: Gid,
        destination: Gid,
        mad: Vec<u8>,
    },
    /// Asks for the instance's ids.
    ListIds,
    /// One of the ids, or `None` at the end of the list.
    Listed(Option<IdResource>),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::new()).expect("a vector has room")
    }
}

/// A frame, or the socket's hang-up with the reason for rejecting the requests sent on it. The
/// hang-up comes after every frame that the peer sent.
type Received = (SocketId, Result<Frame, RejectReason>);

/// A socket to another instance. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketId(u64);

struct PeerSocket {
    socket: Socket,
    /// The frames that the socket had no room for.
    unsent: VecDeque<Vec<u8>>,
}

impl PeerSocket {
    /// After any failure but EAGAIN a hang-up follows, so the frame is dropped.
    fn flush(&mut self) {
        while let Some(frame) = self.unsent.front()
            && send(self.socket.as_raw_fd(), frame, MsgFlags::MSG_NOSIGNAL) != Err(Errno::EAGAIN)
        {
            self.unsent.pop_front();
        }
    }

    fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(self.socket.as_fd(), PollFlags::empty())];
        poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    }
}

/// The epoll instance, which is readable when there is something to receive or the timer expires.
#[derive(Clone)]
pub struct Poller(Arc<CloseOnFork<EpollFd>>);

struct EpollFd(Epoll);

impl AsFd for EpollFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Poller {
    /// Sleeps until there is an event, and consumes none.
    pub fn wait(&self) {
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
    }

    fn epoll(&self) -> &Epoll {
        &self.0.0
    }
}

/// One instance's listener, its sockets to the others, and its ports.
pub struct LocalSockets {
    listener: Listener,
    sockets: HashMap<SocketId, PeerSocket>,
    /// The sockets that this instance opened, by the other's instance number.
    outgoing: HashMap<u16, SocketId>,
    last_socket: u64,
    retries_accept: bool,
    /// Set when a monitor has become readable.
    pub has_interface_changes: bool,
    pub poller: Poller,
    timer: CloseOnFork<TimerFd>,
    timer_at: Option<Instant>,
    /// Dropped after the sockets, so that the next holder of the instance number finds them gone.
    pub ports: Ports,
    fabric: Fabric,
}

pub fn socket_name(instance: u16) -> String {
    format!("cm-{FORMAT}-{instance}")
}

impl LocalSockets {
    /// Takes an instance number on a fabric, and starts to listen.
    pub fn open(fabric: Fabric) -> io::Result<Self> {
        let ports = Ports::open(&fabric)?;
        // An existing socket was left by a dead holder of this number.
        let _ = std::fs::remove_file(fabric.path().join(socket_name(ports.instance())));
        let listener = Listener::open(&fabric, socket_name(ports.instance()))?;
        let epoll = || Ok(EpollFd(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?));
        let poller = Poller(Arc::new(CloseOnFork::open(epoll)?));
        let timer = || Ok(TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?);
        let timer = CloseOnFork::open(timer)?;
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, LISTENER_TOKEN);
        poller.epoll().add(&listener, event)?;
        poller.epoll().add(&*timer, event)?;
        Ok(Self {
            listener,
            sockets: HashMap::new(),
            outgoing: HashMap::new(),
            last_socket: LISTENER_TOKEN,
            retries_accept: false,
            has_interface_changes: false,
            poller,
            timer,
            timer_at: None,
            ports,
            fabric,
        })
    }

    /// Wakes the poller at this time, in place of the last time given.
    pub fn set_timer(&mut self, time: Option<Instant>) {
        let retry = self.retries_accept.then(|| Instant::now() + ACCEPT_RETRY);
        let time = time.into_iter().chain(retry).min();
        if std::mem::replace(&mut self.timer_at, time) == time {
            return;
        }
        let _ = match time {
            None => self.timer.unset(),
            Some(time) => {
                // Zero would disarm the timer.
                let left = time.saturating_duration_since(Instant::now()) + Duration::from_nanos(1);
                self.timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())
            }
        };
    }

    /// Wakes the poller when another descriptor is readable, until the next [`Self::receive`].
    pub fn watch_once(&self, descriptor: BorrowedFd<'_>) {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT;
        let (epoll, mut event) = (self.poller.epoll(), EpollEvent::new(flags, WATCHED_TOKEN));
        let _ = epoll.modify(descriptor, &mut event).or_else(|_| epoll.add(descriptor, event));
    }

    /// Has [`Self::receive`] note each time that an interface's monitor becomes readable.
    pub fn watch_monitor(&self, monitor: BorrowedFd<'_>) -> io::Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, MONITOR_TOKEN);
        Ok(self.poller.epoll().add(monitor, event)?)
    }

    fn add(&mut self, socket: Socket) -> io::Result<SocketId> {
        self.last_socket += 1;
        let id = SocketId(self.last_socket);
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        self.poller.epoll().add(&*socket, EpollEvent::new(flags, id.0))?;
        self.sockets.insert(id, PeerSocket { socket, unsent: VecDeque::new() });
        Ok(id)
    }

    /// The socket to an instance, which is opened if need be. `None` if the instance has died.
    pub fn connect(&mut self, instance: u16) -> io::Result<Option<SocketId>> {
        // A socket that has hung up led to an earlier holder of the number.
        if let Some(id) = self.outgoing.get(&instance)
            && self.sockets.get(id).is_some_and(|socket| !socket.has_hung_up())
        {
            return Ok(Some(*id));
        }
        use ErrorKind::{ConnectionRefused, NotFound};
        let id = match Listener::call(&self.fabric, &socket_name(instance)) {
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => return Ok(None),
            socket => self.add(socket?)?,
        };
        self.outgoing.insert(instance, id);
        Ok(Some(id))
    }

    /// Sends a frame now, or when there is room. It is lost only if the socket hangs up.
    pub fn send(&mut self, id: SocketId, frame: &Frame) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.unsent.push_back(frame.encode());
            socket.flush();
        }
    }

    /// Sends a frame to an instance, or drops it if earlier frames are still queued.
    pub fn try_send(&mut self, instance: u16, frame: &Frame) {
        if let Ok(Some(id)) = self.connect(instance)
            && self.sockets[&id].unsent.is_empty()
        {
            self.send(id, frame);
        }
    }

    fn accept(&mut self) {
        self.retries_accept = loop {
            let accepted = self.listener.accept(|_| NO_DESCRIPTOR.into());
            if let Err(error) = accepted.and_then(|socket| self.add(socket)) {
                break error.kind() != ErrorKind::WouldBlock;
            }
        };
    }

    /// Flushes a socket, and reads it until it is empty or has hung up.
    fn service(&mut self, id: SocketId, received: &mut Vec<Received>) {
        let Some(peer) = self.sockets.get_mut(&id) else { return };
        peer.flush();
        let mut bytes = [0; MAX_FRAME_BYTES];
        let reason = loop {
            match recv(peer.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => return,
                // ECONNRESET: the peer left with our frames unread. Its own are still to be read.
                Err(Errno::ECONNRESET | Errno::EINTR) => {}
                Ok(0) | Err(_) => break RejectReason::CONSUMER,
                Ok(length) if bytes[..length] == NO_DESCRIPTOR => break RejectReason::NO_RESOURCES,
                Ok(length) => {
                    received.extend(postcard::from_bytes(&bytes[..length]).map(|it| (id, Ok(it))));
                }
            }
        };
        self.sockets.remove(&id);
        received.push((id, Err(reason)));
    }

    /// Takes everything that has arrived.
    pub fn receive(&mut self) -> Vec<Received> {
        let (mut received, mut events) = (Vec::new(), [EpollEvent::empty(); 16]);
        while let Ok(count @ 1..) = self.poller.epoll().wait(&mut events, EpollTimeout::ZERO) {
            for event in &events[..count] {
                match event.data() {
                    LISTENER_TOKEN => self.accept(),
                    WATCHED_TOKEN => {}
                    MONITOR_TOKEN => self.has_interface_changes = true,
                    socket => self.service(SocketId(socket), &mut received),
                }
            }
        }
        received
    }
}
