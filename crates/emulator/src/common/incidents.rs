//! A NIC's recent failures and drops, and the sentences that explain their causes.

use super::{Common, Destination};
use crate::journal::Relevance;
use bnxt_re_backend::{Cause, CqId, Identity, KeyFault, QpNum, Refusal};
use bnxt_re_os::sync::lock;
use std::mem::discriminant;
use std::sync::Arc;

const INCIDENTS_KEPT: usize = 64;

/// A failure or a drop that the device has recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incident {
    /// The local QP that it happened to.
    pub qp: QpNum,
    /// What happened.
    pub cause: Arc<Cause>,
}

impl std::fmt::Display for Incident {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QP {}: {}", self.qp, self.cause)
    }
}

/// The key under which repeats of a cause are counted together. It leaves out addresses and
/// lengths.
pub fn repeat_key(cause: &Cause) -> impl std::hash::Hash + use<> {
    let (peer, refusal) = match *cause {
        Cause::Dropped { from, to, refusal } => (Some([from, to]), Some(discriminant(&refusal))),
        _ => (None, None),
    };
    (discriminant(cause), peer, refusal)
}

fn process(Identity { process, rank, .. }: Identity) -> String {
    format!("process {process}{}", rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default())
}

impl Common {
    /// Explains an incident, and keeps it among the most recent.
    #[cold]
    pub fn record(&self, qp: QpNum, cause: Cause) -> Arc<Cause> {
        self.explain_incident(qp, &cause);
        let cause = Arc::new(cause);
        let mut incidents = lock(&self.incidents);
        if incidents.len() == INCIDENTS_KEPT {
            incidents.pop_front();
        }
        incidents.push_back(Incident { qp, cause: cause.clone() });
        cause
    }

    pub fn incidents(&self) -> Vec<Incident> {
        lock(&self.incidents).iter().cloned().collect()
    }

    /// "QP 0x12 of process 311". The process may have died since.
    pub fn describe_qp(&self, qp: QpNum, to_peer: Option<Destination>) -> String {
        if let Some(to_peer) = to_peer.filter(|to_peer| to_peer.is_remote) {
            return format!("QP {qp} at {}", to_peer.path.gid.to_canonical());
        }
        // A UD peer's QP number may belong to another host.
        match self.member.owner(qp).filter(|_| to_peer.is_some() || self.host.is_none()) {
            Some(owner) => format!("QP {qp} of {}", process(owner)),
            None => format!("QP {qp}"),
        }
    }

    /// Describes a cause at QP `own`, with the process at the other end and the likely fix.
    pub fn describe_cause(
        &self,
        own: QpNum,
        to_peer: Option<Destination>,
        cause: &Cause,
    ) -> String {
        let peer = match *cause {
            Cause::RefusedByPeer { peer, refusal: Refusal::Key(refusal) }
                if let KeyFault::Bounds { start, length } = refusal.fault
                    && let Some(owner) = self.member.owner(peer).map(process) =>
            {
                return format!(
                    "{} the {length}-byte region that {owner} registered at {start:#x} (rkey {}), \
                     so QP {peer} refused it{}",
                    refusal.overreach(start, length),
                    refusal.key,
                    cause.advice()
                );
            }
            Cause::RefusedByPeer { peer, .. }
            | Cause::RetriesExceeded { peer, .. }
            | Cause::RnrRetriesExceeded { peer, .. }
            | Cause::RefusedRequest { peer, .. } => peer,
            Cause::Dropped { from, to, .. } if to == own => from,
            Cause::Dropped { to, .. } => to,
            _ => return format!("{cause}{}", cause.advice()),
        };
        // A cause knows only its peer's QP number, so the process is inserted at the first mention.
        let (mut text, short) = (cause.to_string(), format!("QP {peer}"));
        let is_whole = |&at: &usize| text[at + short.len()..].starts_with([' ', ':']);
        if let Some(at) = text.match_indices(&short).map(|(at, _)| at).find(is_whole) {
            text.replace_range(at..at + short.len(), &self.describe_qp(peer, to_peer));
        }
        format!("{text}{}", cause.advice())
    }

    /// Explains the incidents that no failed request or stopped QP will explain.
    fn explain_incident(&self, qp: QpNum, cause: &Cause) {
        match cause {
            Cause::Dropped { refusal, .. } => {
                // UD's users expect these losses, and recover from them.
                let relevance = match refusal {
                    Refusal::NotReady { .. } | Refusal::Congested | Refusal::PeerGone => {
                        Relevance::Routine
                    }
                    _ => Relevance::Failure,
                };
                self.journal.record_as(relevance, repeat_key(cause), || {
                    let mut sentence = self.describe_cause(qp, None, cause);
                    sentence[..1].make_ascii_uppercase();
                    sentence
                })
            }
            Cause::DeviceFailed(_) | Cause::DeviceRemoved(_) => {
                self.journal.record(repeat_key(cause), || {
                    format!("The event DEVICE_FATAL was raised: {cause}")
                })
            }
            _ => {}
        }
    }

    pub fn explain_overrun(&self, cq: CqId, cause: &Cause) {
        self.journal.record((cq, repeat_key(cause)), || {
            format!("The event CQ_ERR was raised, and the CQ takes no more completions: {cause}")
        });
    }
}
