//! Messages that have arrived from one peer, in order.

use super::Context;
use crate::comm::Body;
use std::collections::VecDeque;

/// What a message of this length counts against `Limits::unreceived_bytes`.
pub fn charge(length: usize) -> usize {
    length.saturating_add(64)
}

/// A message, or a placeholder for a rendezvous that is in progress.
struct Entry {
    awaited: Option<u32>,
    body: Body,
}

#[derive(Default)]
pub struct Inbox {
    program: VecDeque<Entry>,
    collective: VecDeque<(Context, Entry)>,
}

impl Inbox {
    #[inline(always)]
    fn add(&mut self, context: Context, entry: Entry) {
        match context {
            Context::PROGRAM => self.program.push_back(entry),
            _ => self.collective.push_back((context, entry)),
        }
    }

    #[inline]
    pub fn push(&mut self, context: Context, body: Body) {
        self.add(context, Entry { awaited: None, body });
    }

    /// Adds a placeholder for the rendezvous `id`.
    pub fn await_large(&mut self, context: Context, id: u32) {
        self.add(context, Entry { awaited: Some(id), body: Body::default() });
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.program.front().is_some_and(|entry| entry.awaited.is_none())
    }

    /// Whether more collective messages are queued than a correct peer could have sent.
    pub fn is_flooded(&self) -> bool {
        self.collective.len() >= 1 << 16
    }

    /// The program's oldest message, once it is whole.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Body> {
        let body = self.program.front_mut().filter(|entry| entry.awaited.is_none())?.body.take();
        self.program.pop_front();
        Some(body)
    }

    /// The oldest message of a collective call in this context, or an earlier abort.
    pub fn pop_collective(&mut self, context: Context) -> Option<Body> {
        let at = self.collective.iter().position(|&(of, _)| of == context || of == Context::ABORT);
        let at = at.filter(|&at| self.collective[at].1.awaited.is_none())?;
        Some(self.collective.remove(at)?.1.body)
    }

    /// Whether this context has a collective message, or a placeholder for one.
    pub fn has_collective(&self, context: Context) -> bool {
        self.collective.iter().any(|(of, _)| *of == context)
    }

    /// The peer's abort, if it has sent one.
    pub fn abort(&self) -> Option<&[u8]> {
        let found = self.collective.iter().find(|(of, _)| *of == Context::ABORT);
        found.map(|(_, entry)| entry.body.bytes())
    }

    /// Replaces the placeholder of the rendezvous `id` with its message.
    pub fn fill(&mut self, id: u32, body: Body) {
        let collective = self.collective.iter_mut().map(|(_, entry)| entry);
        let mut entries = collective.chain(self.program.iter_mut().rev());
        if let Some(entry) = entries.find(|entry| entry.awaited == Some(id)) {
            *entry = Entry { awaited: None, body };
        }
    }

    /// At the end of a stream: discards everything from the first placeholder on, so that the
    /// program never sees a gap in the sequence.
    pub fn cut(&mut self) {
        let is_gap = |entry: &Entry| entry.awaited.is_some();
        self.program.truncate(self.program.iter().position(is_gap).unwrap_or(usize::MAX));
        let gap = self.collective.iter().position(|(_, entry)| is_gap(entry));
        self.collective.truncate(gap.unwrap_or(usize::MAX));
    }

    /// The number of the program's messages.
    pub fn len(&self) -> usize {
        self.program.len()
    }
}
