//! The NIC's object tables, with use counts and each queue's engines.

use crate::common::bits;
use crate::cq::CqWriter;
use crate::fabric::Member;
use crate::qp::ReceiveReader;
use bnxt_re_backend::{CqId, Error, PdId, QpNum, Result, SrqId, Transport};
use slab::Slab;
use std::collections::{HashMap, VecDeque};

/// Free QP numbers held back, so that a destroyed QP's number is not reused at once.
const NUMBERS_HELD_BACK: usize = 16;

struct Counted<T> {
    value: T,
    users: usize,
}

/// Numbered objects that cannot be destroyed while they are in use.
pub struct Table<T> {
    entries: Slab<Counted<T>>,
    singular: &'static str,
    plural: &'static str,
    limit: usize,
}

impl<T> Table<T> {
    fn new(singular: &'static str, plural: &'static str, limit: usize) -> Self {
        Self { entries: Slab::new(), singular, plural, limit }
    }

    pub fn insert(&mut self, make: impl FnOnce(u32) -> Result<T>) -> Result<u32> {
        if self.entries.len() == self.limit {
            return Err(Error::Exhausted { what: self.plural, limit: self.limit });
        }
        let value = make(self.entries.vacant_key() as u32)?;
        Ok(self.entries.insert(Counted { value, users: 0 }) as u32)
    }

    fn counted(&mut self, id: u32) -> Result<&mut Counted<T>> {
        let what = self.singular;
        self.entries.get_mut(id as usize).ok_or(Error::NotFound { what, handle: id })
    }

    pub fn get(&mut self, id: u32) -> Result<&mut T> {
        self.counted(id).map(|counted| &mut counted.value)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.entries.iter().map(|(id, counted)| (id as u32, &counted.value))
    }

    /// Each object's id, and how many others use it.
    pub fn users(&self) -> impl Iterator<Item = (u32, usize)> {
        self.entries.iter().map(|(id, counted)| (id as u32, counted.users))
    }

    /// Adds or removes a user of an object that exists.
    pub fn count_user(&mut self, id: u32, change: isize) {
        let users = &mut self.entries[id as usize].users;
        *users = users.wrapping_add_signed(change);
    }

    pub fn remove(&mut self, id: u32) -> Result<T> {
        match self.counted(id)?.users {
            0 => Ok(self.entries.remove(id as usize).value),
            users => Err(Error::Busy { what: self.singular, users }),
        }
    }
}

/// A CQ or an SRQ. It moves into an engine with the first QP that uses it.
pub struct Queue<T> {
    pub unplaced: Option<T>,
    /// A bit for each engine that has the queue.
    pub engines: u32,
}

impl<T> Queue<T> {
    pub fn new(state: T) -> Self {
        Self { unplaced: Some(state), engines: 0 }
    }
}

/// The objects and the engine that a QP uses.
#[derive(Clone, Copy)]
pub struct QpUses {
    pub pd: PdId,
    pub cqs: [CqId; 2],
    pub srq: Option<SrqId>,
    pub transport: Transport,
    pub engine: usize,
}

pub struct Objects {
    pub pds: Table<()>,
    pub cqs: Table<Queue<CqWriter>>,
    pub srqs: Table<(PdId, Queue<ReceiveReader>)>,
    pub qps: HashMap<QpNum, QpUses>,
    /// The number of QPs in each engine.
    load: Vec<usize>,
    /// For each engine and transport, the QP numbers that are reserved and unused.
    numbers: Vec<[VecDeque<QpNum>; 2]>,
}

impl Objects {
    pub fn new(engines: usize) -> Self {
        use crate::port::{MAX_CQ, MAX_PD, MAX_SRQ};
        Self {
            pds: Table::new("protection domain", "protection domains", MAX_PD),
            cqs: Table::new("CQ", "CQs", MAX_CQ),
            srqs: Table::new("SRQ", "SRQs", MAX_SRQ),
            qps: HashMap::new(),
            load: vec![0; engines],
            numbers: vec![Default::default(); engines],
        }
    }

    /// The engine for a new QP: one that has its CQs or SRQ, or else the least loaded, so that
    /// threads with queues of their own do not share a lock.
    pub fn choose_engine(&mut self, cqs: [CqId; 2], srq: Option<SrqId>) -> Result<usize> {
        let srq_engines = if let Some(srq) = srq { self.srqs.get(srq.0)?.1.engines } else { 0 };
        let masks = [self.cqs.get(cqs[1].0)?.engines, self.cqs.get(cqs[0].0)?.engines, srq_engines];
        let least_loaded = || (0..self.load.len()).min_by_key(|&engine| self.load[engine]);
        Ok(masks.into_iter().flat_map(bits).next().or_else(least_loaded).unwrap_or(0))
    }

    /// The number for the next QP of this engine and transport.
    pub fn next_number(&mut self, uses: &QpUses, member: &Member) -> Result<QpNum> {
        let free = &mut self.numbers[uses.engine][uses.transport as usize];
        if free.len() <= NUMBERS_HELD_BACK {
            match member.lease(uses.transport, uses.engine as u8) {
                // Fresh numbers go before those that have been used.
                Ok(block) => *free = block.chain(free.drain(..)).collect(),
                Err(error) if free.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(free[0])
    }

    /// Records the QP that [`Self::next_number`] numbered.
    pub fn add_qp(&mut self, number: QpNum, uses: QpUses) {
        self.numbers[uses.engine][uses.transport as usize].pop_front();
        self.qps.insert(number, uses);
        self.count_qp(&uses, 1);
    }

    pub fn remove_qp(&mut self, number: QpNum) {
        if let Some(uses) = self.qps.remove(&number) {
            self.numbers[uses.engine][uses.transport as usize].push_back(number);
            self.count_qp(&uses, -1);
        }
    }

    fn count_qp(&mut self, uses: &QpUses, change: isize) {
        self.load[uses.engine] = self.load[uses.engine].wrapping_add_signed(change);
        self.pds.count_user(uses.pd.0, change);
        self.cqs.count_user(uses.cqs[0].0, change);
        if uses.cqs[1] != uses.cqs[0] {
            self.cqs.count_user(uses.cqs[1].0, change);
        }
        if let Some(srq) = uses.srq {
            self.srqs.count_user(srq.0, change);
        }
    }
}
