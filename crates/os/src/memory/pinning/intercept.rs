//! Makes a program's system call, first saving the registered pages that it would release.

use super::calls::{Call, Effect, any_is_locked};
use super::extents::{Extents, Holder};
use super::lock::Guard;
use super::mapped_vec::MappedVec;
use super::pages::{AddressPicker, Method, SavedPages};
use super::release::Release;
use super::{Mode, Process, RECORDS_STACKS, process};
use crate::memory::mappings::{Mapping, Mappings};
use crate::process::{call_stack::CallStack, cancellation::uncancelled, tsan};
use nix::errno::Errno;
use nix::libc::{self, c_long};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// The longest wait for the table. A garbage collector may have stopped the table's holder, and be
/// changing mappings of its own.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The state that changes together when pages move.
#[derive(Default)]
pub(super) struct Table {
    pub extents: Extents,
    picker: AddressPicker,
    /// The pages saved for the call in progress.
    pending: MappedVec<SavedPages>,
}

/// Whether system call `number` must go through [`intercept`].
#[inline]
pub fn intercepts(number: c_long) -> bool {
    Call::is_known(number) && process().is_some()
}

/// Makes a system call such that every region keeps its pages. It does not use the heap or change
/// `errno`.
///
/// # Safety
/// As for [`crate::raw_syscall`].
pub unsafe fn intercept(number: c_long, arguments: [usize; 6]) -> Result<usize, Errno> {
    let call = Call { number, arguments };
    let affected = process().and_then(|process| {
        let (pages, effect) = call.effect()?;
        let table = process.table.lock_within(LOCK_TIMEOUT)?;
        let is_registered = |range| table.extents.modes(range).next().is_some();
        ranges(&pages, &effect).into_iter().any(is_registered).then_some((process, pages, effect))
    });
    // SAFETY: the caller's promise.
    unsafe {
        match affected {
            Some((process, pages, effect)) => process.make_call(call, pages, effect),
            None => call.make(),
        }
    }
}

/// Every range that a call acts on.
fn ranges(pages: &Range<usize>, effect: &Effect) -> [Range<usize>; 3] {
    match effect.clone() {
        Effect::Remap { unmapped: [tail, replaced] } => [pages.clone(), tail, replaced],
        _ => [pages.clone(), 0..0, 0..0],
    }
}

impl Process {
    /// # Safety
    /// As for [`intercept`].
    #[cold]
    #[inline(never)]
    unsafe fn make_call(
        &self,
        call: Call,
        pages: Range<usize>,
        effect: Effect,
    ) -> Result<usize, Errno> {
        let (ranges, errno) = (ranges(&pages, &effect), Errno::last_raw());
        let mut stack = CallStack::EMPTY;
        let table = match effect {
            // It is only advice, and Linux frees no page that is pinned.
            Effect::LazyFree => return Ok(0),
            Effect::Protect(protection) if protection & libc::PROT_WRITE != 0 => self.table.lock(),
            Effect::Protect(_) => self.stop_direct_access(&ranges),
            _ if call.will_be_refused(&pages) => None,
            _ => {
                if RECORDS_STACKS.load(Relaxed) {
                    stack = CallStack::capture();
                }
                self.stop_direct_access(&ranges)
            }
        };
        Errno::set_raw(errno);
        // SAFETY: the caller's promise.
        unsafe {
            let Some(mut table) = table else { return call.make() };
            let result = table.make_call(call, &ranges, effect, &stack);
            let moved_to = result.ok().filter(|_| call.number == libc::SYS_mremap);
            for range in ranges.into_iter().chain(moved_to.map(|to| to..to + pages.len())) {
                table.extents.resume_direct_access(range);
            }
            result
        }
    }

    /// Switches every region in `ranges` to access through the table, and locks the table. Returns
    /// `None` in a signal handler that has interrupted this same work.
    fn stop_direct_access(&self, ranges: &[Range<usize>]) -> Option<Guard<'_, Table>> {
        let change = |from, to| {
            let table = self.table.lock()?;
            for mode in ranges.iter().flat_map(|range| table.extents.modes(range.clone())) {
                let _ = mode.compare_exchange(from, to, SeqCst, SeqCst);
            }
            Some(table)
        };
        let mut table = self.table.lock()?;
        // While the table is unlocked, a region may be registered or return to direct access.
        while (ranges.iter().flat_map(|range| table.extents.modes(range.clone())))
            .any(|mode| mode.load(SeqCst) != Mode::INDIRECT)
        {
            // A thread that holds an engine's lock may be waiting for the table.
            drop(table);
            let engines = self.engines.lock()?;
            change(Mode::DIRECT, Mode::STOPPING)?;
            let stop = || engines.iter().for_each(|engine| engine.stop_direct_access());
            uncancelled(|| tsan::ignored(stop));
            table = change(Mode::STOPPING, Mode::INDIRECT)?;
        }
        Some(table)
    }
}

impl Table {
    /// # Safety
    /// As for [`intercept`].
    unsafe fn make_call(
        &mut self,
        call: Call,
        ranges: &[Range<usize>; 3],
        effect: Effect,
        stack: &CallStack,
    ) -> Result<usize, Errno> {
        let pages = ranges[0].clone();
        let release = match effect {
            Effect::Unmap(release) => release,
            Effect::Remap { .. } => Release::Mremap,
            _ => Release::Madvise,
        };
        let leaving = match &effect {
            Effect::Protect(_) => &[],
            Effect::Remap { unmapped } => &unmapped[..],
            _ => &ranges[..1],
        };
        // SAFETY: the caller's promise. The program has asked to give up what is set aside.
        let result = unsafe {
            leaving.iter().for_each(|range| self.save_pages(range.clone(), &effect, ranges));
            call.make()
        };
        let took_effect = call.took_effect(result);
        while let Some(saved) = self.pending.pop() {
            if took_effect {
                // SAFETY: these pages were saved for this call, and each is popped once.
                unsafe { saved.commit() };
                let from = saved.from..saved.from + saved.len;
                self.extents.relocate(from, saved.to, Holder::Regions, release, stack);
            } else {
                // SAFETY: as above.
                unsafe { saved.undo() };
            }
        }
        // Mark what could not be saved as lost, so that a later mapping at its address is not
        // accessed.
        if took_effect && matches!(effect, Effect::Unmap(_) | Effect::Remap { .. }) {
            for range in leaving {
                self.extents.relocate(range.clone(), 0, Holder::Nobody, release, stack);
            }
        }
        match (effect, result) {
            (Effect::Remap { .. }, Ok(to)) if to != pages.start => {
                self.extents.relocate(pages, to, Holder::Program, release, stack);
            }
            (Effect::Protect(protection), Ok(_)) => self.extents.protect(pages, protection),
            // `mprotect` has acted up to the first hole.
            (Effect::Protect(protection), Err(Errno::ENOMEM)) => {
                self.extents.protect(mapped_start(pages), protection);
            }
            _ => {}
        }
        result
    }

    /// # Safety
    /// The program must have asked to give up the pages.
    unsafe fn save_pages(&mut self, mut rest: Range<usize>, effect: &Effect, all: &[Range<usize>]) {
        while let Some(run) = self.extents.first_run(rest.clone()) {
            rest.start = run.end;
            // `mremap` takes one mapping at a time. Without `/proc`, assume that the run is one
            // mapping.
            let mut mappings = Mappings::from(run.start);
            let guess =
                mappings.is_err().then(|| Mapping { range: run.clone(), ..Mapping::default() });
            for Mapping { range, is_shared, .. } in mappings.iter_mut().flatten().chain(guess) {
                let pages = range.start.max(run.start)..range.end.min(run.end);
                let methods: &[Method] = match effect {
                    Effect::Discard if is_shared => &[],
                    Effect::Remove => &[Method::Copy],
                    _ if is_shared => &[Method::Alias, Method::Copy],
                    // A move would unlock the whole mapping, with the part that the program keeps.
                    _ if any_is_locked(&pages) => &[Method::Copy, Method::Move],
                    _ => &[Method::Move, Method::Copy],
                };
                if !pages.is_empty()
                    && self.pending.reserve().is_ok()
                    // SAFETY: the caller's promise.
                    && let Some(saved) = unsafe { self.picker.keep(pages, methods, all) }
                {
                    self.pending.push(saved).expect("there is room");
                }
                if range.end >= run.end {
                    break;
                }
            }
        }
    }
}

/// The part of `pages` before its first hole.
fn mapped_start(pages: Range<usize>) -> Range<usize> {
    let mut end = pages.start;
    for Mapping { range, .. } in Mappings::from(pages.start).into_iter().flatten() {
        if range.start > end || end >= pages.end {
            break;
        }
        end = range.end;
    }
    pages.start..end.min(pages.end)
}
