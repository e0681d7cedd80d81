//! What the checks of all queues share, and the findings that cite an object's creation.

use super::objects::Objects;
use super::receive_queue::PostedRanges;
use super::regions::Regions;
use super::report::{FindingKey, Findings};
use super::{Mistake, Severity, stack};
use bnxt_re_backend::{Access, Key, QpNum};
use bnxt_re_emulator::hooks::{Claim, Object, Region};
use bnxt_re_os::pinning::PageRelease;
use std::fmt::Display;

pub struct Context {
    pub findings: Findings,
    pub objects: Objects,
    pub regions: Regions,
    pub receive_ranges: PostedRanges,
}

fn event_count(count: u32) -> String {
    format!("{count} event{}", if count == 1 { "" } else { "s" })
}

impl Context {
    /// Adds a finding with the backtraces of `origin`'s creation and of the memory's release.
    pub fn report(
        &mut self,
        key: FindingKey,
        origin: Object,
        release: Option<&PageRelease>,
        message: impl FnOnce() -> String,
    ) {
        self.findings.add(key, |finding| {
            finding.message = message();
            if let Some(created_at) = self.objects.created_at(origin) {
                finding.stack = stack::symbolize(created_at, stack::MAX_FRAMES);
            }
            if !finding.stack.is_empty() {
                finding.message += &format!(". The {} was made at:", origin.noun_and_number().0);
            }
            if let Some(release) = release {
                finding.release_stack = stack::symbolize(&release.stack, stack::MAX_RELEASE_FRAMES);
            }
        });
    }

    /// Reports a request for pages that were released after their registration.
    pub fn report_stale_region(
        &mut self,
        region: Key,
        release: &PageRelease,
        buffer: impl Display,
    ) {
        let region = Object::Region(region);
        self.report((Severity::Error, Mistake::StaleRegion, region), region, Some(release), || {
            format!(
                "{buffer} was {} after its registration; a card uses the old pages, not what is \
                 at that address now, so deregister first and register the new memory",
                release.release
            )
        });
    }

    /// Reports a peer's access, through a region or a window, to pages that have been released.
    pub fn check_remote_access(&mut self, qp: QpNum, claim: Claim, region: &Region) {
        let memory = region.check(claim).ok();
        let Some(release) = memory.and_then(|bytes| region.memory.page_release(bytes)) else {
            return;
        };
        let Claim { key, needed, address, length, .. } = claim;
        let request = match needed {
            Access::REMOTE_WRITE => "WRITE",
            Access::REMOTE_READ => "READ",
            _ => "atomic",
        };
        let target = format_args!(
            "the {length}-byte target at {address:#x} (rkey {key}) of a peer's {request} on QP {qp}"
        );
        let owner = self.regions.owner_of(&region.memory).unwrap_or(key);
        self.report_stale_region(owner, &release, target);
    }

    pub fn report_blocked_destroy(&mut self, object: Object) {
        let events = event_count(self.objects.unacknowledged_events(object));
        let key = (Severity::Warning, Mistake::UnacknowledgedEvents, object);
        self.findings.add_with_backtrace(key, || {
            format!(
                "destroying {object} waits for the acknowledgement of {events}; acknowledge each \
                 event that is taken"
            )
        });
    }

    /// Reports the remaining objects and their unacknowledged events, and forgets the objects.
    pub fn report_leaks(&mut self, when: &str) {
        let leaked = self.objects.all();
        for &object in &leaked {
            let count @ 1.. = self.objects.unacknowledged_events(object) else { continue };
            let key = (Severity::Warning, Mistake::UnacknowledgedEvents, object);
            self.report(key, object, None, || {
                format!(
                    "{when} with {} of {object} taken and not acknowledged; destroying it would \
                     have hung",
                    event_count(count)
                )
            });
        }
        for same_type in leaked.chunk_by(|a, b| a.noun_and_number().0 == b.noun_and_number().0) {
            let (object, more) = (same_type[0], same_type.len() - 1);
            let others = if more == 0 { String::new() } else { format!(" and {more} more") };
            self.report((Severity::Warning, Mistake::Leak, object), object, None, || {
                format!("{when} with {object}{others} not destroyed")
            });
        }
        self.objects = Objects::default();
    }
}
