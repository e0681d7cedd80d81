//! Makes a program's system call, and keeps the registered pages that it would take away.

use super::calls::{Call, Effect, any_is_locked};
use super::departure::Release;
use super::extents::{Extents, Holder};
use super::lock::Guard;
use super::mapped_vec::MappedVec;
use super::pages::{Kept, Method, Placer};
use super::{Mode, Process, RECORDS_STACKS, process};
use crate::mappings::{Mapping, Mappings};
use crate::{CallStack, tsan, uncancelled};
use nix::errno::Errno;
use nix::libc::{self, c_long};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// A garbage collector may have stopped the table's holder, and be changing mappings of its own.
const PATIENCE: Duration = Duration::from_secs(2);

/// All that changes together when pages move.
#[derive(Default)]
pub(super) struct Table {
    pub extents: Extents,
    placer: Placer,
    /// What has been set aside for the call in progress.
    pending: MappedVec<Kept>,
}

/// Whether [`intercept`] has any interest in the system call of this number.
#[inline]
pub fn intercepts(number: c_long) -> bool {
    Call::is_known(number) && process().is_some()
}

/// Makes a system call, so that every region keeps its pages. It uses no heap, and leaves `errno`.
///
/// # Safety
/// As the manual of that call says.
pub unsafe fn intercept(number: c_long, arguments: [usize; 6]) -> Result<usize, Errno> {
    let call = Call { number, arguments };
    let concerned = process().and_then(|process| {
        let (pages, effect) = call.effect()?;
        let table = process.table.lock_within(PATIENCE)?;
        let is_registered = |range| table.extents.modes(range).next().is_some();
        ranges(&pages, &effect).into_iter().any(is_registered).then_some((process, pages, effect))
    });
    // SAFETY: the caller's promise.
    unsafe {
        match concerned {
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

    /// Locks the table once no device reaches any region in `ranges` but through it. It gives none
    /// to a signal handler that has interrupted this same work.
    fn stop_direct_access(&self, ranges: &[Range<usize>]) -> Option<Guard<'_, Table>> {
        let change = |from, to| {
            let table = self.table.lock()?;
            for mode in ranges.iter().flat_map(|range| table.extents.modes(range.clone())) {
                let _ = mode.compare_exchange(from, to, SeqCst, SeqCst);
            }
            Some(table)
        };
        let mut table = self.table.lock()?;
        // A region may be registered, or let back, while the table is unlocked.
        while (ranges.iter().flat_map(|range| table.extents.modes(range.clone())))
            .any(|mode| mode.load(SeqCst) != Mode::INDIRECT)
        {
            // An engine's holder may be waiting for the table.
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
        let (pages, release) = (
            ranges[0].clone(),
            match effect {
                Effect::Unmap(release) => release,
                Effect::Remap { .. } => Release::Mremap,
                _ => Release::Madvise,
            },
        );
        let leaving = match &effect {
            Effect::Protect(_) => &[],
            Effect::Remap { unmapped } => &unmapped[..],
            _ => &ranges[..1],
        };
        // SAFETY: the caller's promise. The program has asked to give up what is set aside.
        let result = unsafe {
            leaving.iter().for_each(|range| self.set_aside(range.clone(), &effect, ranges));
            call.make()
        };
        let took_effect = call.took_effect(result);
        while let Some(kept) = self.pending.pop() {
            if took_effect {
                kept.commit();
                let from = kept.from..kept.from + kept.len;
                self.extents.relocate(from, kept.to, Holder::Regions, release, stack);
            } else {
                kept.undo();
            }
        }
        // What could not be kept must not be mistaken for the next mapping at its address.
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
            // It has acted as far as the first hole.
            (Effect::Protect(protection), Err(Errno::ENOMEM)) => {
                self.extents.protect(mapped_start(pages), protection);
            }
            _ => {}
        }
        result
    }

    /// # Safety
    /// The program must have asked to give up the pages.
    unsafe fn set_aside(&mut self, mut rest: Range<usize>, effect: &Effect, all: &[Range<usize>]) {
        while let Some(run) = self.extents.first_run(rest.clone()) {
            rest.start = run.end;
            // `mremap` takes one mapping at a time. With no `/proc`, the run may well be one.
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
                    && let Some(kept) = unsafe { self.placer.keep(pages, methods, all) }
                {
                    self.pending.push(kept).expect("there is room");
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
