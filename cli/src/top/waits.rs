//! Explains why a QP makes no progress.

use super::sample::{Device, Sample};
use crate::text::{count, escape_controls};
use bnxt_re::{CqId, QpNum, QpState, Refusal, Transport};
use bnxt_re_emulator::{CqSnapshot, QpSnapshot, Snapshot};
use serde::Serialize;

/// Why a QP is stalled. The likeliest causes of a hang come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NoReceive,
    PsnMismatch,
    PeerNotReady,
    PeerElsewhere,
    PeerStopped,
    PeerSilent,
    PeerGone,
    NoSuchPeer,
    Refused,
    NotSending,
    NoAnswer,
    Failed,
    NotPolled,
    NoMessage,
}

impl Reason {
    pub fn label(self) -> &'static str {
        match self {
            Self::NoReceive => "no receive at peer",
            Self::PsnMismatch => "PSN mismatch",
            Self::PeerNotReady => "peer not ready",
            Self::PeerElsewhere => "peer has another",
            Self::PeerStopped => "peer stopped",
            Self::PeerSilent => "peer silent",
            Self::PeerGone => "peer gone",
            Self::NoSuchPeer => "no such peer",
            Self::Refused => "refused",
            Self::NotSending => "not in RTS",
            Self::NoAnswer => "no answer",
            Self::Failed => "failed",
            Self::NotPolled => "not polled",
            Self::NoMessage => "no message",
        }
    }
}

/// A reason, and the words that follow the QP's name.
pub type Finding = (Reason, String);

/// A device's snapshots at the start and at the end of the interval.
pub struct Interval<'a> {
    pub sample: &'a Sample,
    pub before: &'a Snapshot,
    pub now: &'a Snapshot,
    /// Whether the program is polling or has armed a CQ, and no message came or went.
    pub is_starved: bool,
}

/// The far end of a connection, as far as it can be seen.
struct Peer<'a> {
    name: String,
    /// Whether the peer is on another host, and was not found in the sample.
    is_remote: bool,
    device: Option<&'a Device>,
    qp: Option<&'a QpSnapshot>,
}

impl Peer<'_> {
    /// Why the peer cannot talk to QP `own` at all, as a clause that follows the peer's name.
    fn obstacle(&self, own: QpNum, has_existed: bool) -> Option<Finding> {
        let (reason, words) = match (self.device, self.qp) {
            _ if self.is_remote => return None,
            (None, _) if has_existed => {
                (Reason::PeerGone, "which has exited or closed the device".into())
            }
            (Some(device), _) if device.is_stopped => {
                (Reason::PeerStopped, "which is stopped, by a signal or a debugger".into())
            }
            (Some(device), _) if device.snapshot.is_none() => {
                (Reason::PeerSilent, "whose device does not answer".into())
            }
            (_, None) => (Reason::NoSuchPeer, "which does not exist".into()),
            (_, Some(qp)) => match (qp.state, qp.peer) {
                (QpState::Error, _) => (Reason::PeerNotReady, "which is in ERR".into()),
                (state @ (QpState::Reset | QpState::Init), _) => {
                    (Reason::PeerNotReady, format!("which is in {state} and has not reached RTR"))
                }
                (_, Some(other)) if other != own => {
                    (Reason::PeerElsewhere, format!("which is connected to QP {other} instead"))
                }
                _ => return None,
            },
        };
        Some((reason, words))
    }

    fn lacks_receives(&self) -> String {
        let mut words = match self.qp.and_then(|qp| qp.srq) {
            Some(srq) => format!("whose SRQ {srq} is empty"),
            None => "which has none posted".into(),
        };
        let snapshot = self.device.and_then(|device| device.snapshot.as_ref());
        let cq = self.qp.and_then(|qp| snapshot?.cqs.get(&qp.recv_cq));
        if let Some(CqSnapshot { unread, is_exact: true, .. }) = cq.filter(|cq| cq.unread.used != 0)
        {
            words += &format!(" and has not polled {}", count(unread.used as usize, "completion"));
        }
        words
    }
}

impl Interval<'_> {
    /// Why the QP did nothing during the interval, if that is worth saying.
    pub fn examine(&self, number: QpNum, qp: &QpSnapshot) -> Option<Finding> {
        if let Some(failure) = &qp.failure {
            return Some((
                Reason::Failed,
                format!("is in {}: {}", qp.state, escape_controls(failure)),
            ));
        }
        let before = self.before.qps.get(&number)?;
        if (before.state, before.peer, before.sent) != (qp.state, qp.peer, qp.sent) {
            return None;
        }
        if qp.sends.used != 0 && before.sends.used != 0 {
            return Some(self.blocked(number, qp, qp.refusal.or(before.refusal)));
        }
        if before.received != qp.received {
            return None;
        }
        // Of the QPs that share a CQ, one that has never been used has no part in its contents.
        let is_used = qp.transport == Transport::Ud || qp.sent.reading + qp.received.reading != 0;
        let mut cqs = [qp.recv_cq, qp.send_cq].into_iter().filter(|_| is_used);
        let unpolled = || cqs.find_map(|cq| self.unpolled(cq));
        self.peer_cannot_send(number, qp).or_else(unpolled).or_else(|| self.starved(qp))
    }

    fn peer(&self, qp: &QpSnapshot) -> Option<Peer<'_>> {
        let number = qp.peer?;
        let device = qp.peer_member.and_then(|member| self.sample.get(&member));
        let name = match (device, qp.peer_process) {
            (Some(device), _) => format!("QP {number} of {}", device.name()),
            (None, Some(pid)) => format!("QP {number} of process {pid}"),
            (None, None) => match qp.peer_host {
                Some(host) => format!("QP {number} at {}", host.to_canonical()),
                None => format!("QP {number}"),
            },
        };
        let is_remote = qp.peer_host.is_some() && device.is_none();
        let qp = device.and_then(|device| device.snapshot.as_ref()?.qps.get(&number));
        Some(Peer { name, device, qp, is_remote })
    }

    /// For a QP whose send queue is not empty and has not advanced.
    fn blocked(&self, number: QpNum, qp: &QpSnapshot, refusal: Option<Refusal>) -> Finding {
        let sends = match (qp.oldest_send.as_deref().map(escape_controls), qp.sends.used) {
            (Some(kind), 1) => format!("its {kind}"),
            (Some(kind), used) => format!("its {kind} and {} more", used - 1),
            (None, used) => count(used as usize, "request"),
        };
        if qp.state != QpState::Rts && refusal.is_none() {
            let words = format!("is in {}, so {sends} must wait for RTS", qp.state);
            return (Reason::NotSending, words);
        }
        let Some(peer) = self.peer(qp) else {
            return (Reason::NoAnswer, format!("waits for room to send {sends}"));
        };
        let (name, obstacle) = (&peer.name, peer.obstacle(number, qp.peer_member.is_some()));
        let (reason, why) = match (refusal, obstacle) {
            (Some(refusal @ Refusal::NoRoute { .. }), _) => {
                (Reason::Refused, format!(", but {refusal}"))
            }
            (_, Some((reason, words))) => (reason, format!(", {words}")),
            (Some(Refusal::NotReady { .. }), _) => {
                let words = format!(
                    "cannot finish {sends}: it waits for a receive at {name}, {}",
                    peer.lacks_receives()
                );
                return (Reason::NoReceive, words);
            }
            (Some(refusal @ Refusal::Psn { .. }), _) => {
                (Reason::PsnMismatch, format!(", but {refusal}"))
            }
            (Some(refusal), _) => {
                (Reason::Refused, format!(", whose last refusal was this: {refusal}"))
            }
            (None, None) => (Reason::NoAnswer, ", which has not answered".into()),
        };
        let for_ever = refusal.is_some() && qp.never_resends;
        let end = if for_ever { ". With timeout 0 it never resends" } else { "" };
        (reason, format!("cannot finish {sends}: it waits for {name}{why}{end}"))
    }

    /// For a QP that has receives posted, and whose peer cannot send.
    fn peer_cannot_send(&self, number: QpNum, qp: &QpSnapshot) -> Option<Finding> {
        let peer = self.peer(qp).filter(|_| qp.receives.used != 0)?;
        let (reason, words) = peer.obstacle(number, qp.peer_member.is_some())?;
        Some((reason, format!("waits for a message from {}, {words}", peer.name)))
    }

    fn unpolled(&self, id: CqId) -> Option<Finding> {
        let (before, now) = (self.before.cqs.get(&id)?, self.now.cqs.get(&id)?);
        let taken = |cq: &CqSnapshot| cq.written.wrapping_sub(cq.unread.used.into());
        let is_untouched = before.is_exact && now.is_exact && taken(before) == taken(now);
        (is_untouched && before.unread.used != 0).then(|| {
            let completions = count(now.unread.used as usize, "completion");
            (
                Reason::NotPolled,
                format!("uses CQ {id}, which holds {completions} that nobody polls"),
            )
        })
    }

    /// For a healthy QP whose program is waiting, and to which nothing is sent.
    fn starved(&self, qp: &QpSnapshot) -> Option<Finding> {
        if !self.is_starved || qp.receives.used == 0 || qp.state < QpState::Rtr {
            return None;
        }
        let words = match qp.transport {
            Transport::Ud => "waits for a datagram, and none comes".into(),
            Transport::Rc => {
                let peer =
                    self.peer(qp).filter(|peer| peer.qp.is_some_and(|qp| qp.sends.used == 0))?;
                format!("waits for a message from {}, which has posted no send", peer.name)
            }
        };
        Some((Reason::NoMessage, words))
    }
}
