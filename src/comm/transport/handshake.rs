//! Making a peer's two connections, with datagrams that may be lost, repeated or late.
//!
//! Each side says all that it has and how far it has got, and repeats that until it is
//! connected. Both do the same, so two that begin at once meet in the middle. The connection
//! sequence number settles the rest: the higher attempt wins, and a lower one is stale.

use super::connection::Path;
use super::sending::INLINE_BYTES;
use super::upkeep::PROBE_EVERY;
use super::{Channel, Rail, State};
use crate::comm::{Failure, Limits};
use crate::{ConnectOptions, Endpoint, Gid, Mtu, QpNum};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const FIRST_REPEAT: Duration = Duration::from_millis(10);
const LONGEST_REPEAT: Duration = Duration::from_millis(250);
/// A shortage fails a wait only after this many unanswered pings, since a brief one loses nothing.
const PINGS_IN_A_SHORTAGE: u32 = 2;

/// A datagram between two ranks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub from: usize,
    attempt: u32,
    word: Word,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Word {
    Offer(Offer),
    /// The attempt is the last that this side has used, and the next must be higher.
    Stale,
    Refuse(Objection),
    /// Asks a side that is waited for, and not connected, whether it is still there.
    Ping,
    Pong,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Offer {
    limits: Limits,
    /// The index of the device that this side uses.
    rail: u8,
    gid: Gid,
    /// Its port's MTU. Both sides take the smaller.
    mtu: Mtu,
    /// The number and first PSN of each QP that it has made.
    qps: [Option<(QpNum, u32)>; 2],
    /// How many of them it has connected.
    linked: u8,
    is_done: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Objection {
    Limits,
    Failed,
    Left,
}

impl From<Objection> for Failure {
    fn from(objection: Objection) -> Self {
        match objection {
            Objection::Limits => Self::Refused("its limits differ from this rank's"),
            Objection::Failed => Self::Refused("its own endpoint has failed"),
            Objection::Left => Self::Left,
        }
    }
}

impl Greeting {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

#[derive(Default)]
pub struct Handshake {
    /// How many of this side's QPs are connected.
    linked: u8,
    /// The index of the device that the peer uses, once it has said.
    pub peer_rail: Option<u8>,
    began: Option<Instant>,
    /// When to say it all again.
    pub repeat_at: Option<Instant>,
    unanswered_pings: u32,
    pinged_at: Option<Instant>,
}

/// What a channel needs of its process in order to connect.
pub struct Caller<'a> {
    pub rank: usize,
    pub rail: &'a mut Rail,
}

impl Channel {
    fn greet(&self, attempt: u32, word: Word, caller: &mut Caller<'_>) -> Result<(), Failure> {
        let (greeting, room) =
            (Greeting { from: caller.rank, attempt, word }, &mut [0; INLINE_BYTES]);
        let bytes = postcard::to_slice(&greeting, room).expect("every greeting fits");
        Ok(caller.rail.send(&self.route.remote, bytes)?)
    }

    fn refuse(&self, attempt: u32, why: Objection, caller: &mut Caller<'_>) -> Result<(), Failure> {
        self.greet(attempt, Word::Refuse(why), caller)
    }

    fn offer(&mut self, caller: &mut Caller<'_>) -> Result<(), Failure> {
        let (now, handshake) = (Instant::now(), &mut self.stream.handshake);
        let (waited, is_done) =
            (now - *handshake.began.get_or_insert(now), self.state == State::Connected);
        handshake.repeat_at = (!is_done).then(|| now + waited.clamp(FIRST_REPEAT, LONGEST_REPEAT));
        let own =
            self.stream.connections.each_ref().map(|own| own.qp.as_ref().map(|qp| qp.endpoint()));
        let offer = Offer {
            limits: self.limits,
            rail: self.route.local as u8,
            gid: caller.rail.record.gid,
            mtu: self.pool.pd.device().mtu(),
            qps: own.map(|own| own.map(|own| (own.qp, own.psn))),
            linked: handshake.linked,
            is_done,
        };
        self.greet(self.attempt, Word::Offer(offer), caller)
    }

    fn make_qp(&mut self, path: Path, rail: &Rail) -> Result<(), Failure> {
        let connection = &mut self.stream.connections[path as usize];
        connection.qp = Some(rail.create_qp(path)?);
        let (count, bytes) = (path.receives(&self.limits) as usize, path.bytes(&self.limits));
        let mut buffers = self.pool.pd.buffers(count, bytes)?.into_iter();
        buffers.try_for_each(|buffer| connection.post_receive(buffer))
    }

    fn begin(&mut self, attempt: u32, rail: &Rail) -> Result<(), Failure> {
        (self.state, self.attempt) = (State::ConnectingEager, attempt);
        self.stream.handshake.linked = 0;
        self.make_qp(Path::Eager, rail)
    }

    /// Starts to connect a channel that is closed.
    pub(super) fn connect(&mut self, caller: &mut Caller<'_>) -> Result<(), Failure> {
        let began = Instant::now();
        self.begin(self.attempt.saturating_add(1), caller.rail)?;
        self.offer(caller)?;
        caller.rail.check_link(&self.route.remote, began, false)
    }

    /// Says it all again, unless it has been trying for too long, or in vain.
    pub(super) fn repeat(
        &mut self,
        patience: Duration,
        caller: &mut Caller<'_>,
    ) -> Result<(), Failure> {
        let Handshake { began, peer_rail, .. } = self.stream.handshake;
        if let Some(began) = began.filter(|_| self.state == State::ConnectingEager) {
            caller.rail.check_link(&self.route.remote, began, peer_rail.is_none())?;
        }
        if began.is_some_and(|began| began.elapsed() >= patience) {
            return Err(Failure::Silent(patience));
        }
        self.offer(caller)
    }

    /// Pings, unless those before have gone unanswered for too long.
    pub(super) fn ping(
        &mut self,
        patience: Duration,
        caller: &mut Caller<'_>,
    ) -> Result<(), Failure> {
        let Handshake { unanswered_pings: unanswered, pinged_at, .. } = &mut self.stream.handshake;
        let last = pinged_at.replace(Instant::now());
        if let Some(last) = last.filter(|_| *unanswered >= PINGS_IN_A_SHORTAGE) {
            caller.rail.check_link(&self.route.remote, last, true)?;
        }
        if PROBE_EVERY * *unanswered > patience {
            return Err(Failure::Silent(patience));
        }
        *unanswered += 1;
        self.greet(self.attempt, Word::Ping, caller)
    }

    pub(super) fn on_greeting(
        &mut self,
        Greeting { attempt, word, .. }: Greeting,
        has_left: bool,
        caller: &mut Caller<'_>,
    ) -> Result<(), Failure> {
        self.stream.handshake.unanswered_pings = 0;
        // Until the stream has carried something, it can start again with nothing lost.
        let is_fresh = self.state == State::ConnectingEager && self.stream.incoming.taken == 0;
        let is_unused = is_fresh || self.state == State::Closed;
        let offer = match word {
            Word::Offer(offer) => offer,
            Word::Stale if is_fresh && attempt >= self.attempt => {
                return self.connect_after(attempt, caller);
            }
            Word::Refuse(objection) if is_unused && attempt == self.attempt => {
                return Err(objection.into());
            }
            Word::Ping if has_left => return self.refuse(attempt, Objection::Left, caller),
            Word::Ping if self.state == State::Failed => {
                return self.refuse(attempt, Objection::Failed, caller);
            }
            Word::Ping => return self.greet(attempt, Word::Pong, caller),
            _ => return Ok(()),
        };
        if offer.limits != self.limits {
            self.refuse(attempt, Objection::Limits, caller)?;
            return if is_unused { Err(Objection::Limits.into()) } else { Ok(()) };
        }
        let objection = match self.state {
            State::Closed | State::Failed if has_left => Some(Objection::Left),
            State::Failed => Some(Objection::Failed),
            _ => None,
        };
        if let Some(objection) = objection {
            return self.refuse(attempt, objection, caller);
        }
        if attempt > self.attempt {
            if self.state != State::Closed && !is_fresh {
                // Either its goodbye is on its way, or its old QPs are gone and this will fail.
                return self.probe();
            }
            self.begin(attempt, caller.rail)?;
        } else if self.state == State::Closed {
            return self.greet(self.attempt, Word::Stale, caller);
        } else if attempt < self.attempt {
            return Ok(());
        }
        self.accept(offer, caller)
    }

    fn connect_after(&mut self, used: u32, caller: &mut Caller<'_>) -> Result<(), Failure> {
        self.attempt = used.saturating_add(1);
        if self.stream.handshake.linked != 0 {
            // This side has answered a request that the peer has since given up, with its QP.
            self.begin(self.attempt, caller.rail)?;
        }
        self.offer(caller)
    }

    /// Goes as far as an offer of the current attempt allows, and answers unless both are done.
    fn accept(&mut self, offer: Offer, caller: &mut Caller<'_>) -> Result<(), Failure> {
        self.stream.handshake.peer_rail = Some(offer.rail);
        for (step, path) in (0..).zip(Path::CONNECTIONS) {
            let (connection, handshake) =
                (&mut self.stream.connections[path as usize], &mut self.stream.handshake);
            if handshake.linked == step
                && let (Some(own), Some((qp, psn))) = (&mut connection.qp, offer.qps[path as usize])
            {
                let options = ConnectOptions { mtu: offer.mtu, ..ConnectOptions::default() };
                own.connect_with(Endpoint { gid: offer.gid, qp, psn }, options)?;
                handshake.linked += 1;
            }
            if connection.is_open || handshake.linked.min(offer.linked) <= step {
                continue;
            }
            connection.is_open = true;
            self.state = if path == Path::Eager { State::ConnectingMax } else { State::Connected };
            if path == Path::Eager {
                self.make_qp(Path::Max, caller.rail)?;
            }
        }
        if offer.is_done && self.state == State::Connected {
            self.stream.handshake.repeat_at = None;
        } else {
            self.offer(caller)?;
        }
        self.resume()
    }
}
