//! The completions of a plain QP that another task's poll has taken from a shared CQ.

use super::Registration;
use crate::{Buffers, Completion, CompletionQueue};
use bnxt_re_backend::QpNum;
use bnxt_re_os::{ForkGeneration, lock};

/// Discards them when their QP is reset or destroyed, as the CQ does with the rest. Otherwise the next
/// connection that had its number would get them.
pub struct UnclaimedCompletions {
    qp: QpNum,
    cqs: [Registration; 2],
    fork_generation: ForkGeneration,
}

impl UnclaimedCompletions {
    pub fn new(qp: QpNum, cqs: [&CompletionQueue; 2]) -> Self {
        Self { qp, cqs: cqs.map(|cq| cq.1.clone()), fork_generation: ForkGeneration::current() }
    }

    /// Discards them, and returns their buffers and then `later`.
    pub fn discard(&self, later: Buffers) -> Buffers {
        let cqs = self.cqs.iter().filter(|_| !self.fork_generation.is_inherited());
        let dispatchers = cqs.filter_map(|cq| lock(cq).upgrade());
        let completions =
            dispatchers.flat_map(|it| it.with_routing(|routing| routing.take_unclaimed(self.qp)));
        completions.flat_map(Completion::into_all_buffers).chain(later).collect()
    }
}

impl Drop for UnclaimedCompletions {
    fn drop(&mut self) {
        self.discard(Buffers::default());
    }
}
