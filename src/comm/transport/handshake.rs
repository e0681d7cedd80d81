//! Connection set-up: makes a peer's two RC connections with UD datagrams, which may be lost,
//! duplicated or late.
//!
//! Each side sends its whole state as an `Offer`, and retransmits until it is connected. The
//! protocol is symmetric, so a simultaneous open needs no special case. The connection sequence
//! number orders attempts: the higher one wins, and a lower one is stale.

use super::device::DATAGRAM_BYTES;
use super::{Channel, LocalDevice, SendPath, State};
use crate::Endpoint;
use crate::comm::{Failure, Limits};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const MIN_RETRANSMIT: Duration = Duration::from_millis(10);
const MAX_RETRANSMIT: Duration = Duration::from_millis(250);
/// A lack of descriptors or memory fails a wait only after this many unanswered pings, since a
/// brief shortage loses nothing.
const PINGS_BEFORE_SHORTAGE: u32 = 2;
/// Pings may be rare, and some may be lost, so a timeout also needs this many to be unanswered.
const PINGS_BEFORE_TIMEOUT: u32 = 3;

/// A connection management datagram.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CmMessage {
    pub from: usize,
    attempt: u32,
    body: CmBody,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum CmBody {
    Offer(Offer),
    /// The offer was stale. The message's `attempt` is the last one used, and the next must be
    /// higher.
    Stale,
    Reject(RejectReason),
    /// Checks that a rank which is awaited, but not connected, is still alive.
    Ping,
    Pong,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Offer {
    limits: Limits,
    /// The index of the sender's device.
    device: u8,
    /// Whether that device has [ordered WRITEs](crate::Features::ordered_writes).
    ordered_writes: bool,
    /// Each QP that the sender has created.
    qps: [Option<Endpoint>; 2],
    /// How many of those QPs the sender has connected.
    connected_qps: u8,
    is_done: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum RejectReason {
    Limits,
    Failed,
    Left,
}

impl From<RejectReason> for Failure {
    fn from(reason: RejectReason) -> Self {
        match reason {
            RejectReason::Limits => Self::Refused("its limits differ from this rank's"),
            RejectReason::Failed => Self::Refused("its own endpoint has failed"),
            RejectReason::Left => Self::Left,
        }
    }
}

#[derive(Default)]
pub struct Handshake {
    /// How many of this side's QPs are connected.
    connected_qps: u8,
    /// The index of the peer's device, once its offer has arrived.
    pub peer_device: Option<u8>,
    /// Whether a WRITE to that device is in memory by the time that it completes.
    pub peer_orders_writes: bool,
    began: Option<Instant>,
    /// When to retransmit the offer.
    pub retransmit_at: Option<Instant>,
    unanswered_pings: u32,
    /// When the first and the last of those were sent.
    pinged_at: Option<(Instant, Instant)>,
}

impl Handshake {
    /// Whether the first offer was sent at least this long ago.
    pub fn has_lasted(&self, time: Duration) -> bool {
        self.began.is_some_and(|began| began.elapsed() >= time)
    }
}

impl Channel {
    fn send_cm(&self, attempt: u32, body: CmBody, local: &mut LocalDevice) -> Result<(), Failure> {
        let (message, room) =
            (CmMessage { from: local.rank, attempt, body }, &mut [0; DATAGRAM_BYTES]);
        let bytes = postcard::to_slice(&message, room).expect("every greeting fits");
        Ok(local.send(&self.route.remote, bytes)?)
    }

    fn offer(&mut self, local: &mut LocalDevice) -> Result<(), Failure> {
        let (now, handshake) = (Instant::now(), &mut self.stream.handshake);
        let (waited, is_done) =
            (now - *handshake.began.get_or_insert(now), self.state == State::Connected);
        handshake.retransmit_at =
            (!is_done).then(|| now + waited.clamp(MIN_RETRANSMIT, MAX_RETRANSMIT));
        let qps =
            self.stream.connections.each_ref().map(|own| own.qp.as_ref().map(|qp| qp.endpoint()));
        let offer = Offer {
            limits: self.limits,
            device: self.route.local as u8,
            ordered_writes: self.pool.pd.device().features().ordered_writes,
            qps,
            connected_qps: handshake.connected_qps,
            is_done,
        };
        self.send_cm(self.attempt, CmBody::Offer(offer), local)
    }

    fn make_qp(&mut self, path: SendPath, device: &LocalDevice) -> Result<(), Failure> {
        let connection = &mut self.stream.connections[path as usize];
        connection.attach(device.create_qp(path)?);
        let (count, bytes) = (path.receives(&self.limits) as usize, path.bytes(&self.limits));
        let mut buffers = self.pool.register(|pd| pd.buffers(count, bytes))?.into_iter();
        buffers.try_for_each(|buffer| connection.post_receive(buffer))
    }

    fn begin(&mut self, attempt: u32, device: &LocalDevice) -> Result<(), Failure> {
        (self.state, self.attempt) = (State::ConnectingEager, attempt);
        self.stream.handshake.connected_qps = 0;
        self.make_qp(SendPath::Eager, device)
    }

    /// Starts to connect a channel that is closed.
    pub(super) fn connect(&mut self, local: &mut LocalDevice) -> Result<(), Failure> {
        let began = Instant::now();
        self.begin(self.attempt.saturating_add(1), local)?;
        self.offer(local)?;
        local.check_link(&self.route.remote, began, false)
    }

    /// Retransmits the offer. Fails after the timeout, or if no link can be made.
    pub(super) fn retransmit(&mut self, local: &mut LocalDevice) -> Result<(), Failure> {
        let Handshake { began, peer_device, .. } = self.stream.handshake;
        if let Some(began) = began.filter(|_| self.state == State::ConnectingEager) {
            local.check_link(&self.route.remote, began, peer_device.is_none())?;
        }
        if self.stream.handshake.has_lasted(local.timeout) {
            return Err(Failure::Silent(local.timeout));
        }
        self.offer(local)
    }

    /// Pings the peer. Fails if earlier pings have been unanswered for too long.
    pub(super) fn ping(&mut self, local: &mut LocalDevice) -> Result<(), Failure> {
        let Handshake { unanswered_pings: unanswered, pinged_at, .. } = &mut self.stream.handshake;
        let now = Instant::now();
        let (first, last) = pinged_at.filter(|_| *unanswered != 0).unwrap_or((now, now));
        *pinged_at = Some((first, now));
        if *unanswered >= PINGS_BEFORE_SHORTAGE {
            local.check_link(&self.route.remote, last, true)?;
        }
        if *unanswered >= PINGS_BEFORE_TIMEOUT && now - first > local.timeout {
            return Err(Failure::Silent(local.timeout));
        }
        *unanswered += 1;
        self.send_cm(self.attempt, CmBody::Ping, local)
    }

    pub(super) fn on_cm_message(
        &mut self,
        CmMessage { attempt, body, .. }: CmMessage,
        has_left: bool,
        local: &mut LocalDevice,
    ) -> Result<(), Failure> {
        self.stream.handshake.unanswered_pings = 0;
        // A stream that has carried no fragment can restart without losing data.
        let is_fresh = self.state == State::ConnectingEager && self.stream.incoming.taken == 0;
        let is_unused = is_fresh || self.state == State::Closed;
        let rejection = match self.state {
            _ if has_left => Some(RejectReason::Left),
            State::Failed => Some(RejectReason::Failed),
            _ => None,
        };
        let offer = match body {
            CmBody::Offer(offer) => offer,
            CmBody::Stale if is_fresh && attempt >= self.attempt => {
                return self.connect_after(attempt, local);
            }
            CmBody::Reject(reason) if is_unused && attempt == self.attempt => {
                return Err(reason.into());
            }
            CmBody::Ping => {
                let reply = rejection.map_or(CmBody::Pong, CmBody::Reject);
                return self.send_cm(attempt, reply, local);
            }
            _ => return Ok(()),
        };
        if offer.limits != self.limits {
            self.send_cm(attempt, CmBody::Reject(RejectReason::Limits), local)?;
            return if is_unused { Err(RejectReason::Limits.into()) } else { Ok(()) };
        }
        if let Some(reason) = rejection.filter(|_| !self.is_live()) {
            return self.send_cm(attempt, CmBody::Reject(reason), local);
        }
        if attempt > self.attempt {
            if self.state != State::Closed && !is_fresh {
                // Either the peer's `Disconnect` is in flight, or its old QPs are gone and the
                // probe will fail.
                return self.probe();
            }
            self.begin(attempt, local)?;
        } else if self.state == State::Closed {
            return self.send_cm(self.attempt, CmBody::Stale, local);
        } else if attempt < self.attempt {
            return Ok(());
        }
        self.accept(offer, local)
    }

    fn connect_after(&mut self, used: u32, local: &mut LocalDevice) -> Result<(), Failure> {
        self.attempt = used.saturating_add(1);
        if self.stream.handshake.connected_qps != 0 {
            // Our QP is connected to one that the peer has since destroyed, so replace it.
            self.begin(self.attempt, local)?;
        }
        self.offer(local)
    }

    /// Connects the QPs that an offer of the current attempt names. Replies unless both sides are
    /// done.
    fn accept(&mut self, offer: Offer, local: &mut LocalDevice) -> Result<(), Failure> {
        self.stream.handshake.peer_device = Some(offer.device);
        self.stream.handshake.peer_orders_writes = offer.ordered_writes;
        for (step, path) in (0..).zip(SendPath::CONNECTIONS) {
            let (connection, handshake) =
                (&mut self.stream.connections[path as usize], &mut self.stream.handshake);
            if handshake.connected_qps == step
                && let (Some(own), Some(peer)) = (&mut connection.qp, offer.qps[path as usize])
            {
                own.connect_with(peer, local.connect_options(&self.route.remote))?;
                handshake.connected_qps += 1;
            }
            if connection.is_open || handshake.connected_qps.min(offer.connected_qps) <= step {
                continue;
            }
            connection.is_open = true;
            self.state =
                if path == SendPath::Eager { State::ConnectingMax } else { State::Connected };
            if path == SendPath::Eager {
                self.make_qp(SendPath::Max, local)?;
            }
        }
        if offer.is_done && self.state == State::Connected {
            self.stream.handshake.retransmit_at = None;
        } else {
            self.offer(local)?;
        }
        self.resume()
    }
}
