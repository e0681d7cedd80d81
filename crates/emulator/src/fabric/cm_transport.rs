//! Carries connection managers' messages: reliably, in order, and without ever blocking.
//!
//! Each station listens on a Unix socket in the fabric. One *line* to another station serves all
//! the connections made to it, and its hang-up shows that station's death.

use super::listener::{Listener, Socket};
use super::{Fabric, Ports};
use bnxt_re_os::Uninherited;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{MsgFlags, recv, send};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Changes with the layout of messages. Stations with different formats do not find each other.
const FORMAT: u32 = 3;
pub(super) const MAX_MESSAGE_BYTES: usize = 512;
/// What a station says when it has no descriptor for a line. No message is this byte alone.
const APOLOGY: [u8; 1] = [0xff];
/// How soon to try again, when a caller could not even be told that.
const ACCEPT_AGAIN: Duration = Duration::from_millis(100);
/// The epoll token of the listener and the alarm. Lines count on from it.
const OWN: u64 = 0;
/// The token of a descriptor that is not the switchboard's.
const OTHER: u64 = u64::MAX;

/// A line to a station. Its number is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LineId(u64);

/// What came on a line.
#[derive(Debug)]
pub enum Heard {
    /// One message.
    Message(Vec<u8>),
    /// The station has gone. All that it sent came before this.
    HangUp,
    /// The station had no descriptor for the line, and has read none of it.
    Declined,
}

#[derive(Debug)]
struct Line {
    socket: Socket,
    /// What the socket had no room for.
    unsent: VecDeque<Vec<u8>>,
}

impl Line {
    fn flush(&mut self) {
        while let Some(message) = self.unsent.front() {
            // Any other failure is followed by a hang-up.
            if send(self.socket.as_raw_fd(), message, MsgFlags::MSG_NOSIGNAL) == Err(Errno::EAGAIN)
            {
                return;
            }
            self.unsent.pop_front();
        }
    }

    fn has_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
            == Ok(1)
    }
}

/// Readable when a [`CmTransport`] has something to hear, or its alarm is due.
#[derive(Clone, Debug)]
pub struct Ringer(Arc<Uninherited<Poller>>);

#[derive(Debug)]
struct Poller(Epoll);

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Ringer {
    /// Sleeps until it rings.
    pub fn wait(&self) {
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
    }

    fn epoll(&self) -> &Epoll {
        &self.0.0
    }
}

/// A station: its ports, and its lines to the others.
#[derive(Debug)]
pub struct CmTransport {
    listener: Listener,
    lines: HashMap<LineId, Line>,
    /// The lines that this station opened, by the other's number.
    dialled: HashMap<u16, LineId>,
    last_line: u64,
    must_accept: bool,
    ringer: Ringer,
    alarm: Uninherited<TimerFd>,
    alarm_at: Option<Instant>,
    /// Dropped after the sockets, so that the next holder of the number finds them gone.
    pub ports: Ports,
    fabric: Fabric,
}

pub(super) fn socket_name(station: u16) -> String {
    format!("cm-{FORMAT}-{station}")
}

impl CmTransport {
    /// Becomes a station of a fabric.
    pub fn open(fabric: Fabric) -> io::Result<Self> {
        let ports = Ports::open(&fabric)?;
        // A socket that is there belonged to a dead holder of this number.
        let _ = fs::remove_file(fabric.path().join(socket_name(ports.station())));
        let listener = Listener::open(&fabric, socket_name(ports.station()))?;
        let epoll = Uninherited::open(|| Ok(Poller(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?)))?;
        let alarm = Uninherited::open(|| {
            Ok(TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?)
        })?;
        let ringer = Ringer(Arc::new(epoll));
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, OWN);
        ringer.epoll().add(&listener, event)?;
        ringer.epoll().add(&*alarm, event)?;
        Ok(Self {
            listener,
            lines: HashMap::new(),
            dialled: HashMap::new(),
            last_line: OWN,
            must_accept: false,
            ringer,
            alarm,
            alarm_at: None,
            ports,
            fabric,
        })
    }

    /// What to sleep on, without holding the switchboard.
    pub fn ringer(&self) -> Ringer {
        self.ringer.clone()
    }

    /// Has the ringer ring at this time, instead of the last one given.
    pub fn ring_at(&mut self, time: Option<Instant>) {
        let retry = self.must_accept.then(|| Instant::now() + ACCEPT_AGAIN);
        let time = time.into_iter().chain(retry).min();
        if std::mem::replace(&mut self.alarm_at, time) == time {
            return;
        }
        let _ = match time {
            None => self.alarm.unset(),
            Some(time) => {
                // Zero would disarm it.
                let left = time.saturating_duration_since(Instant::now()) + Duration::from_nanos(1);
                let once = Expiration::OneShot(TimeSpec::from_duration(left));
                self.alarm.set(once, TimerSetTimeFlags::empty())
            }
        };
    }

    /// Has the ringer ring when a descriptor is readable, until the next [`Self::hear`].
    pub fn ring_for(&self, descriptor: BorrowedFd<'_>) {
        let mut event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, OTHER);
        let epoll = self.ringer.epoll();
        let _ = epoll.modify(descriptor, &mut event).or_else(|_| epoll.add(descriptor, event));
    }

    fn add(&mut self, socket: Socket) -> io::Result<LineId> {
        self.last_line += 1;
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        self.ringer.epoll().add(&*socket, EpollEvent::new(flags, self.last_line))?;
        self.lines.insert(LineId(self.last_line), Line { socket, unsent: VecDeque::new() });
        Ok(LineId(self.last_line))
    }

    /// A line to the station that holds a port, if one does.
    pub fn dial(&mut self, space: u8, address: SocketAddr) -> io::Result<Option<LineId>> {
        self.ports.holder(space, address)?.map_or(Ok(None), |station| self.line_to(station))
    }

    fn line_to(&mut self, station: u16) -> io::Result<Option<LineId>> {
        // A line that has hung up led to an earlier holder of the number.
        if let Some(id) = self.dialled.get(&station)
            && self.lines.get(id).is_some_and(|line| !line.has_hung_up())
        {
            return Ok(Some(*id));
        }
        use io::ErrorKind::{ConnectionRefused, NotFound};
        let id = match Listener::call(&self.fabric, &socket_name(station)) {
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => return Ok(None),
            socket => self.add(socket?)?,
        };
        self.dialled.insert(station, id);
        Ok(Some(id))
    }

    /// Sends a message now, or when there is room. It is lost only if the line hangs up.
    pub fn send(&mut self, line: LineId, message: Vec<u8>) {
        if let Some(line) = self.lines.get_mut(&line) {
            line.unsent.push_back(message);
            line.flush();
        }
    }

    /// Sends a message to a station, or loses it if that is behind with its reading.
    pub fn offer(&mut self, station: u16, message: Vec<u8>) {
        if let Ok(Some(line)) = self.line_to(station)
            && self.lines[&line].unsent.is_empty()
        {
            self.send(line, message);
        }
    }

    fn accept(&mut self) {
        self.must_accept = loop {
            let caller = self.listener.accept(|_| APOLOGY.into());
            if let Err(error) = caller.and_then(|socket| self.add(socket)) {
                break error.kind() != io::ErrorKind::WouldBlock;
            }
        };
    }

    fn serve(&mut self, id: LineId, heard: &mut Vec<(LineId, Heard)>) {
        let Some(line) = self.lines.get_mut(&id) else { return };
        line.flush();
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        let last = loop {
            match recv(line.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => return,
                // The station left with our messages unread. Its own are still here.
                Err(Errno::ECONNRESET | Errno::EINTR) => {}
                Ok(0) | Err(_) => break Heard::HangUp,
                Ok(length) if bytes[..length] == APOLOGY => break Heard::Declined,
                Ok(length) => heard.push((id, Heard::Message(bytes[..length].to_vec()))),
            }
        };
        self.lines.remove(&id);
        heard.push((id, last));
    }

    /// Everything that has come so far.
    pub fn hear(&mut self) -> Vec<(LineId, Heard)> {
        let mut heard = Vec::new();
        let mut events = [EpollEvent::empty(); 16];
        while let Ok(count @ 1..) = self.ringer.epoll().wait(&mut events, EpollTimeout::ZERO) {
            for event in &events[..count] {
                match event.data() {
                    OWN => self.accept(),
                    OTHER => {}
                    line => self.serve(LineId(line), &mut heard),
                }
            }
        }
        heard
    }
}
