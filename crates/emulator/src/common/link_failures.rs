//! Links that could not be set up, for lack of descriptors or memory at either end.
//!
//! A datagram that needs such a link is dropped, and so is the reply to one. To its sender the peer
//! only seems slow, so the device keeps the reason for later explanations.

use super::Common;
use bnxt_re_backend::{QpNum, Refusal};
use bnxt_re_os::sync::{Mutex, lock};
use nix::libc::{EFBIG, EMFILE, ENFILE, ENOMEM};
use std::collections::HashMap;
use std::time::{Duration, Instant};

const KEPT_FOR: Duration = Duration::from_secs(60);

/// The last failure with each member of the fabric. The id of a peer that was declined is unknown.
#[derive(Default)]
pub struct LinkFailures(Mutex<HashMap<Option<u64>, (Instant, Refusal)>>);

/// Other errors, such as a full listen backlog, go away once the peer has run.
fn is_shortage(refusal: Refusal) -> bool {
    use Refusal::{LinkDeclined, LinkFailed};
    matches!(refusal, LinkFailed { errno } | LinkDeclined { errno }
        if [EMFILE, ENFILE, ENOMEM, EFBIG].contains(&errno))
}

impl LinkFailures {
    /// Records a refusal that was caused by a lack of descriptors or memory.
    pub fn record(&self, member: Option<u64>, refusal: Refusal) {
        if is_shortage(refusal) {
            let mut failures = lock(&self.0);
            failures.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
            failures.insert(member, (Instant::now(), refusal));
        }
    }
}

impl Common {
    /// The shortage that has prevented a link with a QP's device since a given time. With no QP,
    /// the one for which this device has declined a link.
    pub fn link_failure(&self, peer: Option<QpNum>, since: Instant) -> Option<Refusal> {
        let failures = Some(lock(&self.link_failures.0)).filter(|all| !all.is_empty())?;
        let member = match peer {
            Some(qp) => Some(self.member.find(qp).ok()??.member),
            None => None,
        };
        failures.get(&member).filter(|(at, _)| *at >= since).map(|&(_, refusal)| refusal)
    }
}
