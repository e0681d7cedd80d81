//! Where a CQ's completions go, and which tasks each one wakes.

use super::mailbox::Mailbox;
use crate::{Completion, CompletionQueue};
use bnxt_re_backend::{QpNum, Result};
use slab::Slab;
use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

/// What a task waits for. The `usize` is the key of a QP's mailbox.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Unclaimed,
    Receive(usize),
    /// The completion of the send that has this id on the device.
    Send(usize, u64),
    Room(usize),
}

#[derive(Default)]
pub struct Routing {
    pub mailboxes: Slab<Mailbox>,
    keys: BTreeMap<QpNum, usize>,
    /// The completions of QPs that have no mailbox.
    pub unclaimed: VecDeque<Completion>,
    /// Each sleeping wait, by its topic and its serial number.
    pub sleepers: BTreeMap<(Topic, u64), Waker>,
    /// The tasks to wake once the lock has been released.
    pub woken: Vec<Waker>,
}

impl Routing {
    /// Gives a QP a mailbox, and returns its key.
    pub fn add(&mut self, qp: QpNum, room: u32) -> usize {
        let key = self.mailboxes.insert(Mailbox::new(room));
        self.keys.insert(qp, key);
        // Another task may have polled its first completions already.
        self.take_unclaimed(qp).into_iter().for_each(|completion| self.deliver(completion));
        key
    }

    /// Takes the mailbox of a destroyed QP. A new QP may have its number by now.
    pub fn remove(&mut self, qp: QpNum, key: usize) -> Mailbox {
        if self.keys.get(&qp) == Some(&key) {
            self.keys.remove(&qp);
        }
        self.mailboxes.remove(key)
    }

    pub fn take_unclaimed(&mut self, qp: QpNum) -> VecDeque<Completion> {
        let (taken, rest) = self.unclaimed.drain(..).partition(|completion| completion.qp() == qp);
        self.unclaimed = rest;
        taken
    }

    /// Delivers completions until `take` finds what it wants, or the CQ is empty.
    #[inline]
    pub fn drain<T>(
        &mut self,
        cq: &CompletionQueue,
        take: &mut impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        loop {
            if let Some(found) = take(self) {
                return Ok(Some(found));
            }
            match cq.poll()? {
                Some(completion) => self.deliver(completion),
                None => return Ok(None),
            }
        }
    }

    #[inline]
    fn deliver(&mut self, completion: Completion) {
        let Some(&key) = self.keys.get(&completion.qp()) else {
            self.unclaimed.push_back(completion);
            return self.wake(Topic::Unclaimed);
        };
        if completion.is_receive() {
            self.mailboxes[key].received.push_back(completion);
            return self.wake(Topic::Receive(key));
        }
        self.wake(Topic::Send(key, completion.id()));
        self.wake(Topic::Room(key));
        self.mailboxes[key].complete_send(completion);
    }

    /// Wakes every wait on a topic, since any one of their futures may no longer be polled.
    #[inline]
    pub fn wake(&mut self, topic: Topic) {
        while !self.sleepers.is_empty()
            && let Some((&wait, _)) = self.sleepers.range((topic, 0)..=(topic, u64::MAX)).next()
        {
            self.woken.extend(self.sleepers.remove(&wait));
        }
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(std::mem::take(&mut self.sleepers).into_values());
    }
}
