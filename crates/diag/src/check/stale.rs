//! Findings on registered memory that the program has given up. Each shows two stacks.

use crate::check::findings::{Description, Mistake, Severity};
use crate::check::sends::Inspector;
use crate::check::stack::Stack;
use bnxt_re_backend::{Access, Key, QpNum};
use bnxt_re_emulator::hooks::Object;
use bnxt_re_emulator::hooks::{Claim, Region};
use bnxt_re_os::pinning::PageRelease;
use std::fmt::Display;

impl Inspector<'_> {
    /// Adds a finding with the stacks of a region's registration and of its memory's release.
    pub fn report_departure(
        &mut self,
        (severity, mistake, about): (Severity, Mistake, Object),
        region: Key,
        departure: Option<&PageRelease>,
        say: impl FnOnce() -> String,
    ) {
        self.findings.add(severity, mistake, about, || {
            let (message, stack) = self.ledger.with_origin(say(), Object::Region(region));
            let release_stack = departure.map(Stack::release_frames).unwrap_or_default();
            Description { message, stack, release_stack }
        });
    }

    /// Reports a peer's request, through a region or a window, if the pages that it names have gone.
    pub fn check_remote(&mut self, qp: QpNum, claim: Claim, region: &Region) {
        let memory = region.check(claim).ok();
        let Some(departure) = memory.and_then(|bytes| region.memory.departure(bytes)) else {
            return;
        };
        let Claim { key, needed, address, length, .. } = claim;
        let request = match needed {
            Access::REMOTE_WRITE => "WRITE",
            Access::REMOTE_READ => "READ",
            _ => "atomic",
        };
        let what = format_args!(
            "the {length}-byte target at {address:#x} (rkey {key}) of a peer's {request} on QP {qp}"
        );
        self.report_stale(self.regions.owner_of(&region.memory).unwrap_or(key), &departure, what);
    }

    /// Reports a request that names pages which have already gone.
    pub fn report_stale(&mut self, region: Key, departure: &PageRelease, what: impl Display) {
        let kind = (Severity::Error, Mistake::StaleRegion, Object::Region(region));
        self.report_departure(kind, region, Some(departure), || {
            format!(
                "{what} was {} after its registration; a card uses the old pages, not what is at \
                 that address now, so deregister first and register the new memory",
                departure.release
            )
        });
    }
}
