//! Whether the ranks that a thread waits for can still send.
//!
//! Each check also marks those ranks as awaited, so that the next probe covers them.

use super::{Network, State};
use crate::comm::{CounterState, Error};
use std::sync::Arc;

impl Network {
    /// Why nothing more can come from a rank.
    pub fn why_none_from(&mut self, rank: usize) -> Option<Error> {
        let checked = self.channel(rank).and_then(|channel| {
            channel.is_awaited = true;
            channel.check()
        });
        checked.err().or(self.has_left.then_some(Error::Left))
    }

    /// For a receive from any rank: a failure not yet reported, or else why no message can come.
    pub(super) fn why_none_can_come(&mut self) -> Option<Error> {
        match self.unreported.pop_front() {
            Some(rank) => self.existing(rank)?.check().err(),
            None => self.why_none_from_any(),
        }
    }

    fn why_none_from_any(&mut self) -> Option<Error> {
        self.awaits_any = true;
        if self.has_left {
            return Some(Error::Left);
        }
        let size = self.channels.len();
        let has_unknown_ranks = self.known.len() + self.unreachable.len() + 1 < size;
        // In a job of one, another thread may yet send.
        let may_come = has_unknown_ranks || size == 1 || (0..size).any(|rank| self.may_send(rank));
        (!may_come || self.is_broken()).then_some(Error::Alone)
    }

    pub(super) fn may_send(&self, rank: usize) -> bool {
        let is_own = rank == self.directory.rank();
        match &self.channels[rank] {
            Some(channel) if is_own => channel.has_loopback_pending(),
            Some(channel) => channel.state != State::Failed,
            None => !is_own && !self.unreachable.contains(&rank),
        }
    }

    /// Why no endpoint that a counter is bound to can advance it again. `connected` caches a rank
    /// that can, so that most calls need no search.
    pub fn why_none_counts(
        &mut self,
        count: &Arc<CounterState>,
        connected: &mut Option<usize>,
    ) -> Option<Error> {
        let is_live = |rank| self.get(rank).is_some_and(|channel| channel.is_live());
        if connected.is_some_and(is_live) {
            return None;
        }
        let is_bound = |&rank: &usize| self.get(rank).is_some_and(|it| it.counters.has(count));
        let bound = self.known.iter().copied().filter(is_bound);
        *connected = bound.clone().find(|&rank| rank != self.directory.rank() && is_live(rank));
        if connected.is_some() {
            return None;
        }
        if self.counters.has(count) {
            return self.why_none_from_any();
        }
        let ranks = Vec::from_iter(bound);
        let reasons = Vec::from_iter(ranks.into_iter().map(|rank| self.why_none_from(rank)));
        reasons.into_iter().reduce(|first, next| next.and(first))?
    }
}
