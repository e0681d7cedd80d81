//! Handing messages to the program, and limiting how far a sender runs ahead of it.

use super::inbox::charge;
use super::{Channel, Context, Control, Network, WireRecord};
use crate::comm::{Body, Failure, Kinds, Message, Result};

impl Network {
    /// Takes a rank's oldest message for a collective call, or says why none can come.
    pub fn receive(&mut self, rank: usize, context: Context) -> Option<Result<Message>> {
        match self.existing(rank).and_then(|channel| channel.inbox.pop_collective(context)) {
            Some(body) => Some(Ok(Message { source: rank, body })),
            None => self.why_none_from(rank).map(Err),
        }
    }

    /// Succeeds if a message from a rank, or from any, is ready, and fails if none can come.
    /// Messages that arrived before a failure are still delivered.
    pub fn expect(&mut self, from: Option<usize>) -> Option<Result<()>> {
        let has_message = |&rank: &usize| self.get(rank).is_some_and(|it| it.inbox.has_message());
        match from {
            Some(rank) if !has_message(&rank) => self.why_none_from(rank).map(Err),
            None if !self.ready.iter().any(has_message) => self.why_none_can_come().map(Err),
            _ => Some(Ok(())),
        }
    }

    /// Takes a rank's oldest message for the program.
    #[inline(always)]
    pub fn take(&mut self, rank: usize) -> Option<Message> {
        let channel = self.existing(rank)?;
        let body = channel.inbox.pop()?;
        if channel.consume(body.length) {
            self.report_consumed(rank);
        }
        Some(Message { source: rank, body })
    }

    #[cold]
    pub(super) fn report_consumed(&mut self, rank: usize) {
        _ = self.with(rank, |to| {
            let consumed = std::mem::take(&mut to.stream.incoming.consumed);
            to.send_control_now(Context::PROGRAM, Control::Consumed(consumed as u64))
        });
    }

    /// The next rank that has a message, in round-robin order.
    #[inline]
    pub fn next_ready(&mut self) -> Option<usize> {
        while let Some(rank) = self.ready.pop_front() {
            let channel = self.existing(rank)?;
            channel.is_ready = channel.inbox.has_message();
            if channel.is_ready {
                self.ready.push_back(rank);
                return Some(rank);
            }
        }
        None
    }
}

impl Channel {
    /// Charges an arriving message to its sender, and fails if the sender has passed its limit.
    #[inline]
    pub(super) fn admit(&mut self, context: Context, length: usize) -> Result<(), Failure> {
        let incoming = &mut self.stream.incoming;
        if context == Context::PROGRAM {
            if incoming.unreceived >= self.limits.unreceived_bytes {
                return Err(Failure::Protocol("more messages than there is room for"));
            }
            incoming.unreceived = incoming.unreceived.saturating_add(charge(length));
        } else if self.inbox.is_flooded() {
            return Err(Failure::Protocol("more collective calls than can be under way"));
        }
        Ok(())
    }

    #[inline]
    pub fn on_message(&mut self, record: WireRecord<'_>) -> Result<(), Failure> {
        self.admit(record.context, record.length)?;
        self.inbox.push(record.context, Body::copy(record.rest, record.length));
        self.counters.count(Kinds::RECEIVE, (record.context == Context::PROGRAM).into());
        Ok(())
    }

    /// Accounts for a message that the program has received, and says whether it is time to call
    /// [`Network::report_consumed`].
    #[inline]
    pub(super) fn consume(&mut self, length: usize) -> bool {
        let incoming = &mut self.stream.incoming;
        if self.uncharged == 0 {
            incoming.unreceived -= charge(length);
            incoming.consumed += charge(length);
        } else {
            self.uncharged -= 1;
        }
        incoming.consumed > self.limits.unreceived_bytes / 4 && !self.stream.is_closing
    }
}
