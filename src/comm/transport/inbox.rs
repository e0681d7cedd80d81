//! Messages that have arrived from one peer, in order.

use super::wire::Context;
use crate::comm::message::Body;
use std::collections::VecDeque;

/// What a message counts for against `Limits::unreceived_bytes`.
#[inline(always)]
pub fn weight(length: usize) -> usize {
    length.saturating_add(64)
}

pub enum Entry {
    Whole(Body),
    /// The place of a large message that is still being written.
    Awaited(u32),
}

#[derive(Default)]
pub struct Inbox {
    program: VecDeque<Entry>,
    collective: VecDeque<(Context, Entry)>,
}

impl Inbox {
    #[inline(always)]
    pub fn push(&mut self, context: Context, entry: Entry) {
        match context {
            Context::PROGRAM => self.program.push_back(entry),
            _ => self.collective.push_back((context, entry)),
        }
    }

    #[inline(always)]
    pub fn has_message(&self) -> bool {
        matches!(self.program.front(), Some(Entry::Whole(_)))
    }

    #[inline(always)]
    pub fn pop(&mut self, context: Context) -> Option<Body> {
        let is_whole = |entry: &Entry| matches!(entry, Entry::Whole(_));
        let entry = match context {
            Context::PROGRAM => self.program.pop_front_if(|entry| is_whole(entry))?,
            _ => {
                let at = self.collective.iter().position(|(of, _)| *of == context);
                self.collective.remove(at.filter(|&at| is_whole(&self.collective[at].1))?)?.1
            }
        };
        if let Entry::Whole(body) = entry { Some(body) } else { None }
    }

    /// Puts a large message in its place.
    pub fn fill(&mut self, id: u32, body: Body) {
        let collective = self.collective.iter_mut().map(|(_, entry)| entry);
        let mut entries = collective.chain(self.program.iter_mut().rev());
        if let Some(entry) = entries.find(|entry| matches!(entry, Entry::Awaited(of) if *of == id))
        {
            *entry = Entry::Whole(body);
        }
    }

    /// The stream has ended. Nothing after a message that never came is given out, so that what
    /// the program receives has no gap.
    pub fn cut(&mut self) {
        let is_gap = |entry: &Entry| matches!(entry, Entry::Awaited(_));
        self.program.truncate(self.program.iter().position(is_gap).unwrap_or(usize::MAX));
        let gap = self.collective.iter().position(|(_, entry)| is_gap(entry));
        self.collective.truncate(gap.unwrap_or(usize::MAX));
    }

    /// The number of the program's messages.
    pub fn len(&self) -> usize {
        self.program.len()
    }
}
