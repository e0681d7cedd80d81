//! A cursor in a ring of CQEs.

use bnxt_re_hw::Cqe;
use bnxt_re_os::Words;
use bnxt_re_os::sync::AtomicU64;

type Entry = [AtomicU64; Cqe::WORDS];

/// Steps through a run of consecutive entries, with one comparison for each.
pub struct CqeCursor {
    /// Always an entry of `ring`, and before `stop`.
    at: *const Entry,
    stop: *const Entry,
    ring: Words,
}

// SAFETY: it points only into its own `Words`, which is `Send`.
unsafe impl Send for CqeCursor {}

impl CqeCursor {
    /// At the first entry of `run`, which must not be empty.
    pub fn new(ring: Words, run: std::ops::Range<u32>) -> Self {
        let mut cursor = Self { at: std::ptr::null(), stop: std::ptr::null(), ring };
        cursor.seek(run);
        cursor
    }

    /// Moves to another run in the same ring.
    #[inline]
    pub fn seek(&mut self, run: std::ops::Range<u32>) {
        let entries = &self.ring.all().as_chunks().0[run.start as usize..run.end as usize];
        assert!(!entries.is_empty());
        std::ops::Range { start: self.at, end: self.stop } = entries.as_ptr_range();
    }

    pub fn ring(&self) -> &Words {
        &self.ring
    }

    #[inline]
    pub fn index(&self) -> u32 {
        ((self.at.addr() - self.ring.all().as_ptr().addr()) / size_of::<Entry>()) as u32
    }

    #[inline]
    pub fn position(&mut self) -> CursorPosition<'_> {
        CursorPosition { at: self.at, cursor: self }
    }
}

/// A copy of a cursor's position, which the compiler can keep in a register across atomic loads.
pub struct CursorPosition<'a> {
    at: *const Entry,
    cursor: &'a mut CqeCursor,
}

impl CursorPosition<'_> {
    #[inline]
    pub fn entry(&self) -> &Entry {
        // SAFETY: `at` is an entry of the cursor's ring, whose words do not move.
        unsafe { &*self.at }
    }

    /// Moves the cursor to the next entry, unless this is the last of the run.
    #[inline]
    pub fn step(self) -> bool {
        let next = self.at.wrapping_add(1);
        if next == self.cursor.stop {
            std::hint::cold_path();
            return false;
        }
        self.cursor.at = next;
        true
    }
}
