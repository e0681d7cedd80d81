//! Tracks the buffers of posted receives.

use super::context::Context;
use super::regions::{Buffer, region_of};
use super::rings::DoorbellTracker;
use super::{Mistake, Severity};
use bnxt_re_backend::{CqId, Key};
use bnxt_re_emulator::hooks::{Object, PostedReceive};
use bnxt_re_hw::{ReceiveHeader, ReceiveStatus, Sge};
use bnxt_re_os::pinning::FreeWatch;
use std::collections::{BTreeMap, VecDeque};

/// The memory of all of a NIC's posted receives, by virtual address. No two ranges overlap.
#[derive(Default)]
pub struct PostedRanges(BTreeMap<usize, (Object, Sge)>);

impl PostedRanges {
    /// Adds an SGE's range, unless it overlaps another. Returns that other range's queue and SGE.
    fn insert(&mut self, start: usize, owner: Object, sge: Sge) -> Option<(Object, Sge)> {
        let end = |start: usize, sge: Sge| start + sge.length.get() as usize;
        match self.0.range(..end(start, sge)).next_back() {
            Some((&before, &other)) if end(before, other.1) > start => Some(other),
            _ => self.0.insert(start, (owner, sge)),
        }
    }
}

/// One SGE of a posted receive. A receive with no SGE is given an empty one.
struct ReceiveBuffer {
    tag: u32,
    is_first: bool,
    sge: Sge,
    /// The buffer's key in [`PostedRanges`].
    range: Option<usize>,
    /// `None` if the buffer is empty or already reported, or if `free` is not hooked.
    watch: Option<FreeWatch>,
}

impl ReceiveBuffer {
    /// Stops tracking the buffer, and reports it if the program has freed or unmapped it.
    fn retire(&mut self, owner: Object, was_written: bool, context: &mut Context) {
        self.range.take().and_then(|start| context.receive_ranges.0.remove(&start));
        let (Some(watch), sge) = (self.watch.take(), self.sge) else { return };
        let unmapped = context.regions.find(sge).and_then(|bytes| bytes.release());
        let (mistake, release) = match (&watch.page_release(), &unmapped) {
            // No message was lost, and none could have reached memory that is still mapped.
            (_, Some(_)) if !was_written => return,
            (Some(freed), _) => (Mistake::Freed, *freed),
            (None, Some(unmapped)) => (Mistake::Unmapped, *unmapped),
            (None, None) => return,
        };
        let (severity, outcome) = match was_written {
            true => (Severity::Error, "and then a message came"),
            false => (Severity::Warning, "which is safe only if no message can come"),
        };
        let region = Object::Region(region_of(sge));
        context.report((severity, mistake, owner), region, Some(&release), || {
            format!(
                "the {} of a receive on {owner} was {} before its completion, {outcome}; destroy \
                 the queue first",
                Buffer(sge),
                release.release
            )
        });
    }
}

/// The CQs on which a queue's receives can complete. Only an SRQ can have none or several.
#[derive(Clone, Copy, PartialEq)]
pub enum ReceiveCqs {
    None,
    One(CqId),
    Several,
}

/// The checker's copy of one RQ or SRQ.
pub struct ReceiveQueue {
    owner: Object,
    pub entries: u32,
    pub cqs: ReceiveCqs,
    pub doorbells: DoorbellTracker,
    /// Receives that have no CQE yet.
    pub outstanding: u32,
    /// New receives are flushed at once.
    pub is_flushing: bool,
    buffers: VecDeque<ReceiveBuffer>,
}

impl ReceiveQueue {
    pub fn new(owner: Object, entries: u32, cqs: ReceiveCqs) -> Self {
        let (doorbells, buffers) = (DoorbellTracker::new(owner), VecDeque::new());
        Self { owner, entries, cqs, doorbells, outstanding: 0, is_flushing: false, buffers }
    }

    pub fn post(&mut self, posted: &PostedReceive<'_>, context: &mut Context) {
        let (owner, empty) = (self.owner, [Sge::default()]);
        let tag = posted.header.tag.get() & ReceiveHeader::TAG_MASK;
        let sges = posted.entries.filter(|sges| !sges.is_empty()).unwrap_or(&empty);
        self.outstanding += 1;
        for (index, &sge) in sges.iter().enumerate() {
            let bytes = context.regions.find(sge).filter(|_| sge.length != 0);
            let mut range = bytes.map(|bytes| bytes.address());
            if let Some(release) = &bytes.and_then(|bytes| bytes.release()) {
                let buffer = format_args!("the {} of a receive on {owner}", Buffer(sge));
                context.report_stale_region(region_of(sge), release, buffer);
                range = None;
            }
            let watch = range.and_then(|at| FreeWatch::new(at..at + sge.length.get() as usize));
            let overlap = range.and_then(|start| context.receive_ranges.insert(start, owner, sge));
            if let Some((other_owner, other)) = overlap {
                range = None;
                context.findings.warning(Mistake::OverlappingReceives, owner, || {
                    format!(
                        "the {} of a receive on {owner} overlaps the {} of one that is \
                         outstanding on {other_owner}, so one message can overwrite another",
                        Buffer(sge),
                        Buffer(other)
                    )
                });
            }
            self.buffers.push_back(ReceiveBuffer { tag, is_first: index == 0, sge, range, watch });
        }
    }

    /// Retires a receive, and returns whether it was known. An SRQ's may complete out of order.
    pub fn complete(&mut self, tag: u32, status: ReceiveStatus, context: &mut Context) -> bool {
        if status == ReceiveStatus::LOCAL_PROTECTION {
            self.explain_protection_error(tag, context);
        }
        let Some(at) = self.buffers.iter().position(|it| it.tag == tag) else { return false };
        while let Some(mut buffer) = self.buffers.remove(at) {
            buffer.retire(self.owner, status == ReceiveStatus::OK, context);
            if self.buffers.get(at).is_none_or(|next| next.is_first) {
                break;
            }
        }
        self.outstanding -= 1;
        true
    }

    /// Retires all receives, and returns their number.
    pub fn flush(&mut self, context: &mut Context) -> u32 {
        self.is_flushing = true;
        self.buffers.drain(..).for_each(|mut buffer| buffer.retire(self.owner, false, context));
        std::mem::take(&mut self.outstanding)
    }

    /// After a local protection error, reports the unmapped buffer that caused it, if any.
    fn explain_protection_error(&self, tag: u32, context: &mut Context) {
        let mut sges = self.buffers.iter().filter(|it| it.tag == tag).map(|it| it.sge);
        let Some(sge) = sges.find(|&sge| context.regions.is_unmapped(sge)) else { return };
        let (owner, region) = (self.owner, Object::Region(region_of(sge)));
        context.report((Severity::Error, Mistake::Unmapped, owner), region, None, || {
            format!(
                "the {} of a receive on {owner} was unmapped before its completion; a card would \
                 have put the message in the old pages",
                Buffer(sge)
            )
        });
    }

    pub fn deregister(&mut self, key: Key, context: &mut Context) {
        let (owner, mut first) = (self.owner, None);
        for buffer in &mut self.buffers {
            if region_of(buffer.sge) == key && buffer.sge.length != 0 {
                first = first.or(Some(Buffer(buffer.sge)));
                buffer.retire(owner, false, context);
            }
        }
        let Some(buffer) = first else { return };
        let finding = (Severity::Warning, Mistake::Deregistered, owner);
        context.findings.add_with_backtrace(finding, || {
            format!(
                "region {key} was deregistered while it held the {buffer} of a receive on \
                 {owner}, which fails if a message comes; destroy the queue first"
            )
        });
    }
}
