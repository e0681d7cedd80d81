//! A queue of unread events. Discarding the events of many objects takes linear time in total.

use super::Subject;
use std::collections::{BTreeMap, VecDeque};

/// What an [`EventQueue`](super::EventQueue) carries.
pub trait Event: Copy {
    /// The queue that the event is about, if any.
    fn subject(self) -> Option<Subject>;
}

/// Discarded events are removed lazily, but the first event is never a discarded one.
#[derive(Debug)]
pub struct Pending<T> {
    events: VecDeque<T>,
    /// The first event's sequence number, which restarts when discarded events are removed.
    first: usize,
    /// For each subject, the number below which its events are discarded.
    discarded: BTreeMap<Subject, usize>,
}

impl<T: Event> Pending<T> {
    pub fn new() -> Self {
        Self { events: VecDeque::new(), first: 0, discarded: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.events.pop_front()?;
        self.first += 1;
        self.skip_discarded();
        Some(event)
    }

    /// Discards the subject's events, but not those of a later object with its number.
    pub fn discard(&mut self, subject: Subject) {
        self.discarded.insert(subject, self.first + self.events.len());
        if self.discarded.len() < self.events.len() / 16 {
            return self.skip_discarded();
        }
        let (mut events, mut numbers) = (std::mem::take(&mut self.events), self.first..);
        events.retain(|&event| numbers.next().is_some_and(|at| !self.is_discarded(event, at)));
        *self = Self { events, ..Self::new() };
    }

    fn skip_discarded(&mut self) {
        while self.events.front().is_some_and(|&event| self.is_discarded(event, self.first)) {
            self.events.pop_front();
            self.first += 1;
        }
    }

    fn is_discarded(&self, event: T, number: usize) -> bool {
        let end = event.subject().and_then(|subject| self.discarded.get(&subject));
        end.is_some_and(|&end| number < end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AsyncEvent, QpNum};

    #[test]
    fn it_gives_what_a_plain_queue_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pending, mut plain) = (Pending::new(), VecDeque::new());
        for step in 0..50_000 {
            let (qp, is_filling) = (QpNum(random.u32(..200)), step / 1000 % 2 == 0);
            match random.u8(..if is_filling { 12 } else { 3 }) {
                0 => assert_eq!(pending.pop(), plain.pop_front()),
                1 => {
                    pending.discard(qp.into());
                    plain.retain(|event: &AsyncEvent| event.qp() != Some(qp));
                }
                kind => {
                    let event =
                        if kind == 3 { AsyncEvent::PortDown } else { AsyncEvent::QpFatal(qp) };
                    pending.push(event);
                    plain.push_back(event);
                }
            }
            assert_eq!(pending.is_empty(), plain.is_empty());
        }
    }
}
