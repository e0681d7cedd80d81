//! What the checker is told of memory that the program has given up.

use super::interval_tree::Id;
use super::mapped_vec::MappedVec;
use crate::CallStack;
use std::fmt;

/// The call that took some memory from its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Release {
    Munmap,
    Mmap,
    Mremap,
    Madvise,
    Shmat,
    Shmdt,
    Brk,
    Free,
    Realloc,
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Munmap => "unmapped",
            Self::Mmap => "mapped over",
            Self::Mremap => "moved or unmapped by mremap",
            Self::Madvise => "discarded by madvise",
            Self::Shmat => "mapped over by shmat",
            Self::Shmdt => "detached by shmdt",
            Self::Brk => "trimmed from the heap",
            Self::Free => "freed",
            Self::Realloc => "freed by realloc",
        })
    }
}

/// How and where some memory was given up.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    /// By which call.
    pub release: Release,
    /// It is empty unless the checker is on.
    pub stack: CallStack,
}

/// A stack for each interval of a tree. It takes no memory while they are all empty.
#[derive(Default)]
pub(super) struct Stacks(MappedVec<CallStack>);

impl Stacks {
    pub fn get(&self, id: Id) -> CallStack {
        self.0.get(id.index()).copied().unwrap_or(CallStack::EMPTY)
    }

    pub fn set(&mut self, id: Id, stack: &CallStack) {
        if stack.addresses().next().is_some() {
            while self.0.len() <= id.index() && self.0.push(CallStack::EMPTY).is_ok() {}
        }
        if let Some(place) = self.0.get_mut(id.index()) {
            *place = *stack;
        }
    }
}
