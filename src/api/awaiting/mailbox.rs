//! Where a QP's completions wait for the tasks that want them.

use crate::Completion;
use slab::Slab;
use std::collections::VecDeque;

/// Marks the id that a send has on the device. Its low bits are a key of [`Mailbox::sends`].
const TAG: u64 = 0xa51c << 48;

enum Send {
    /// Posted with this id of the program's.
    Awaited(u64),
    /// The same, but its future has been dropped.
    Abandoned(u64),
    Completed(Completion),
}

pub struct Mailbox {
    sends: Slab<Send>,
    /// The places in the send queue that no request or permit has.
    pub room: u32,
    pub received: VecDeque<Completion>,
    pub abandoned: Vec<Completion>,
}

impl Mailbox {
    pub fn new(room: u32) -> Self {
        Self { sends: Slab::new(), room, received: VecDeque::new(), abandoned: Vec::new() }
    }

    /// Takes a place in the send queue, if there is one.
    pub fn reserve(&mut self) -> Option<()> {
        self.room.checked_sub(1).map(|left| self.room = left)
    }

    /// Notes a send that is about to be posted, and returns its id on the device.
    pub fn expect(&mut self, id: u64) -> u64 {
        TAG | self.sends.insert(Send::Awaited(id)) as u64
    }

    /// Forgets a send that was refused.
    pub fn cancel(&mut self, tag: u64) {
        self.sends.remove(key(tag));
    }

    pub fn complete_send(&mut self, mut completion: Completion) {
        let key = key(completion.id());
        match self.sends.get_mut(key) {
            Some(send @ &mut Send::Awaited(id)) => {
                completion.work.id = id;
                *send = Send::Completed(completion);
            }
            Some(&mut Send::Abandoned(id)) => {
                completion.work.id = id;
                self.sends.remove(key);
                self.abandoned.push(completion);
            }
            // It was posted before the QP was wrapped.
            _ => return self.abandoned.push(completion),
        }
        self.room += 1;
    }

    /// Takes a send's completion, if that has come.
    pub fn take(&mut self, tag: u64) -> Option<Completion> {
        let is_completed = matches!(self.sends[key(tag)], Send::Completed(_));
        match is_completed.then(|| self.sends.remove(key(tag))) {
            Some(Send::Completed(completion)) => Some(completion),
            _ => None,
        }
    }

    /// Sends a completion to [`Self::abandoned`], now or when it comes.
    pub fn abandon(&mut self, tag: u64) {
        if let Send::Awaited(id) = self.sends[key(tag)] {
            self.sends[key(tag)] = Send::Abandoned(id);
        } else {
            let completion = self.take(tag);
            self.abandoned.extend(completion);
        }
    }

    /// The completions that no task has taken. No send may still have a future.
    pub fn into_completions(self) -> impl Iterator<Item = Completion> {
        self.abandoned.into_iter().chain(self.received)
    }
}

/// An id without the tag gives a key that no send has.
fn key(id: u64) -> usize {
    usize::try_from(id ^ TAG).unwrap_or(usize::MAX)
}
