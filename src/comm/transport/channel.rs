//! The channel: this rank's state for one peer.

use super::SendPath;
use super::connection::Connection;
use super::disconnect::Release;
use super::handshake::Handshake;
use super::inbox::Inbox;
use super::receiving::Incoming;
use super::sending::Outgoing;
use crate::comm::{CounterBindings, Error, Failure, FreeList, Kinds, Limits, Pool, Route};
use std::sync::Arc;

/// The connection state of an [`Endpoint`](crate::comm::Endpoint).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Neither side has sent, and there is no QP.
    Closed,
    /// The connection for eager fragments is being made.
    ConnectingEager,
    /// The eager connection is up, and the one for maximum-size fragments is being made.
    ConnectingMax,
    /// Both connections are up.
    Connected,
    /// The endpoint has failed, and stays failed until the peer is released.
    Failed,
}

/// The state of one pair of connections. A reconnection starts a new stream.
#[derive(Default)]
pub struct Stream {
    pub connections: [Connection; 2],
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    pub handshake: Handshake,
    pub release: Release,
    /// This side has sent its last record. Nothing may follow, since the peer may destroy its QPs.
    pub is_closing: bool,
}

impl Stream {
    fn new(rank: usize, limits: &Limits) -> Self {
        let connections = SendPath::CONNECTIONS.map(|path| Connection::new(rank, path, limits));
        Self { connections, outgoing: Outgoing::new(limits), ..Self::default() }
    }
}

pub struct Channel {
    pub rank: usize,
    pub route: Route,
    pub state: State,
    pub failure: Option<Failure>,
    /// Whether the failure lost data that the program had sent.
    pub lost_data: bool,
    /// The connection sequence number of the latest attempt by either side.
    pub attempt: u32,
    pub stream: Stream,
    /// How many streams have ended.
    pub ends: u64,
    /// The last stream that lost data, and the cause. A release does not clear this.
    last_loss: Option<(u64, Failure)>,
    pub inbox: Inbox,
    /// Messages in the inbox from an earlier stream, which do not count against the sender's limit.
    pub uncharged: usize,
    pub counters: CounterBindings,
    /// Whether the rank is in `Network::coalescing`, and in `Network::ready`.
    pub is_coalescing: bool,
    pub is_ready: bool,
    /// Whether a thread has waited for this peer since the last probe.
    pub is_awaited: bool,
    /// The backlog length at which sends block. It is zero while the process exits.
    pub max_backlog: usize,
    pub limits: Limits,
    pub pool: Arc<Pool>,
    pub large_buffers: Arc<FreeList<Vec<u8>>>,
}

impl Channel {
    pub fn new(
        rank: usize,
        route: Route,
        limits: Limits,
        pool: Arc<Pool>,
        large_buffers: Arc<FreeList<Vec<u8>>>,
    ) -> Self {
        Self {
            rank,
            route,
            state: State::Closed,
            failure: None,
            lost_data: false,
            attempt: 0,
            stream: Stream::new(rank, &limits),
            ends: 0,
            last_loss: None,
            inbox: Inbox::default(),
            uncharged: 0,
            counters: CounterBindings::default(),
            is_coalescing: false,
            is_ready: false,
            is_awaited: false,
            max_backlog: limits.backlog.into(),
            limits,
            pool,
            large_buffers,
        }
    }

    /// Fails if the channel has failed.
    pub fn check(&self) -> Result<(), Error> {
        self.failure.as_ref().map_or(Ok(()), |cause| Err(self.error(cause)))
    }

    /// Fails if the channel has failed and lost data.
    pub fn check_delivered(&self) -> Result<(), Error> {
        if self.lost_data { self.check() } else { Ok(()) }
    }

    /// The outcome of the stream that was current when [`Self::ends`] was `stream`, if it has
    /// ended.
    pub fn outcome_of(&self, stream: u64) -> Option<Result<(), Error>> {
        let loss = self.last_loss.as_ref().filter(|(end, _)| *end > stream);
        (self.ends != stream).then(|| loss.map_or(Ok(()), |(_, cause)| Err(self.error(cause))))
    }

    #[cold]
    fn error(&self, cause: &Failure) -> Error {
        Error::Peer { rank: self.rank, cause: cause.clone() }
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.state, State::Closed | State::Failed)
    }

    /// Ends the stream. Pending operations count as failed, unless they were `delivered`. With no
    /// `failure`, a later send reconnects.
    #[cold]
    pub fn end(&mut self, failure: Option<Failure>, delivered: bool) {
        let was_live = self.is_live();
        self.ends += 1;
        let stream = std::mem::replace(&mut self.stream, Stream::new(self.rank, &self.limits));
        let mut unfinished = stream.outgoing.open_counts;
        unfinished += stream.outgoing.rendezvous.unfinished();
        stream.connections.iter().for_each(|connection| unfinished += connection.unfinished());
        self.lost_data = matches!(failure, Some(Failure::Released))
            || !delivered && stream.outgoing.has_unconfirmed_data();
        if let Some(cause) = failure.as_ref().filter(|_| self.lost_data) {
            self.last_loss = Some((self.ends, cause.clone()));
        }
        self.inbox.cut();
        self.uncharged = self.inbox.len();
        match failure.as_ref().map(|cause| self.error(cause)) {
            Some(error) if !delivered => {
                self.counters.fail(unfinished, &error);
                // Count an error, to end any wait for operations from this peer.
                let incoming = Kinds::RECEIVE | Kinds::REMOTE_WRITE | Kinds::REMOTE_READ;
                let is_orderly = matches!(failure, Some(Failure::Left | Failure::Released));
                self.counters.count_errors(incoming, (was_live && !is_orderly).into(), &error);
            }
            _ => self.counters.succeed(unfinished),
        }
        self.state = if failure.is_some() { State::Failed } else { State::Closed };
        self.failure = failure;
    }
}
