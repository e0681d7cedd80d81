//! Records how the program released registered memory, for the checker.

use super::interval_tree::Id;
use super::mapped_vec::MappedVec;
use crate::process::call_stack::CallStack;
use std::fmt;

/// The call that released some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// `munmap`.
    Munmap,
    /// `mmap` with `MAP_FIXED`.
    Mmap,
    /// `mremap`.
    Mremap,
    /// `madvise`.
    Madvise,
    /// `shmat` with `SHM_REMAP`.
    Shmat,
    /// `shmdt`.
    Shmdt,
    /// `brk`, when the heap shrinks.
    Brk,
    /// `free`.
    Free,
    /// `realloc`.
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

/// How and where the program released some memory.
#[derive(Clone, Copy, Debug)]
pub struct PageRelease {
    /// The call that released it.
    pub release: Release,
    /// The backtrace of that call. It is empty unless the checker is on.
    pub stack: CallStack,
}

/// A backtrace for each interval of a tree. It takes no memory while they are all empty.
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
