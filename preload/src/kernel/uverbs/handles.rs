//! The handles by which commands name objects.
//!
//! Handles differ from the NIC's object numbers: a `fork` child's NIC reuses those numbers, while
//! the program still holds its parent's objects.

use crate::device::failure::Result;
use bnxt_re::Error;
use bnxt_re_os::lock;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The type of a handle's object, which is stored in the handle's low bits.
#[derive(Clone, Copy)]
pub enum Kind {
    Pd,
    Region,
    Window,
    Ah,
    Cq,
    Srq,
    Qp,
}

const KIND_BITS: u32 = 3;

impl Kind {
    fn name(self) -> &'static str {
        ["protection domain", "region", "window", "address handle", "CQ", "SRQ", "QP"]
            [self as usize]
    }

    fn is_of(self, handle: u32) -> bool {
        handle % (1 << KIND_BITS) == self as u32
    }
}

/// A `fork` child continues from its parent's count, so handles are not reused.
static NEXT: AtomicU32 = AtomicU32::new(0);

/// One context's handles, each with its object's number.
#[derive(Default)]
pub struct Handles {
    numbers: Mutex<HashMap<u32, u32>>,
    /// Handles below this value were issued before the `fork`.
    inherited_end: u32,
}

impl Handles {
    /// For a context that takes the place of an inherited one.
    pub fn after_fork() -> Self {
        Self { inherited_end: NEXT.load(Relaxed), ..Self::default() }
    }

    pub fn add(&self, kind: Kind, number: u32) -> u32 {
        let mut numbers = lock(&self.numbers);
        loop {
            let handle = NEXT.fetch_add(1 << KIND_BITS, Relaxed) | kind as u32;
            if let Entry::Vacant(free) = numbers.entry(handle) {
                free.insert(number);
                return handle;
            }
        }
    }

    pub fn number(&self, kind: Kind, handle: u32) -> Result<u32> {
        self.number_or_make(kind, handle, || Err(Error::Inherited))
    }

    /// As [`Self::number`], but for an inherited handle `make` creates an object on this process's
    /// NIC.
    pub fn number_or_make(
        &self,
        kind: Kind,
        handle: u32,
        make: impl FnOnce() -> bnxt_re::Result<u32>,
    ) -> Result<u32> {
        let mut numbers = lock(&self.numbers);
        if let Some(&number) = numbers.get(&handle).filter(|_| kind.is_of(handle)) {
            return Ok(number);
        }
        if !kind.is_of(handle) || handle >= self.inherited_end {
            return Err(Error::NotFound { what: kind.name(), handle }.into());
        }
        Ok(*numbers.entry(handle).or_insert(make()?))
    }

    /// Forgets a handle, if `destroy` succeeds on its object's number.
    pub fn remove(
        &self,
        kind: Kind,
        handle: u32,
        destroy: impl FnOnce(u32) -> bnxt_re::Result<()>,
    ) -> Result {
        destroy(self.number(kind, handle)?)?;
        lock(&self.numbers).remove(&handle);
        Ok(())
    }
}
