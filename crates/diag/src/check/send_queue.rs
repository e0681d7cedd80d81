//! Tracks send buffers from the doorbell until the program can see the completion.
//!
//! This device reads a buffer at the doorbell, so a later change is harmless here. A card may read
//! the buffer at any time until the completion.

use super::context::Context;
use super::regions::{Buffer, region_of};
use super::report::Findings;
use super::rings::{self, DoorbellTracker, PsnTable};
use super::{Mistake, Severity};
use bnxt_re_backend::{CqId, Key, QpNum, QpSpec, QpState};
use bnxt_re_emulator::hooks::{Object, PostedSend, QpView, Wqe};
use bnxt_re_hw::{Doorbell, Sge, WqeFlags, WqeType};
use bnxt_re_os::pinning::PageRelease;
use std::collections::VecDeque;
use std::fmt;

/// One SGE of an outstanding request.
struct SendBuffer {
    qp: QpNum,
    /// The request's sequence number on its QP, from 1.
    sequence: u64,
    kind: WqeType,
    sge: Sge,
    /// The checksum at the doorbell, if the contents must not change.
    checksum: Option<u64>,
    /// Nothing has arrived since the post, so no reply can have told the program that the request
    /// is done. A change to an unconfirmed buffer is certainly a bug.
    is_unconfirmed: bool,
    is_reported: bool,
}

impl fmt::Display for SendBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { qp, sequence, kind, sge, .. } = *self;
        write!(f, "the {} of a {kind} (request {sequence} of QP {qp})", Buffer(sge))
    }
}

impl SendBuffer {
    fn severity(&self) -> Severity {
        if self.is_unconfirmed || self.kind.fetches() { Severity::Error } else { Severity::Warning }
    }

    /// Reports the buffer if it has been unmapped or changed.
    fn verify(&mut self, context: &mut Context) {
        let Some(bytes) = context.regions.find(self.sge).filter(|_| !self.is_reported) else {
            return;
        };
        if let Some(release) = &bytes.release() {
            return self.report(Mistake::Unmapped, Some(release), context);
        }
        let mistake = match self.checksum.map(|before| bytes.checksum().map(|now| now == before)) {
            None | Some(Ok(true)) => return,
            Some(Ok(false)) => Mistake::BufferChanged,
            Some(Err(_)) => Mistake::Unmapped,
        };
        self.report(mistake, None, context);
    }

    #[cold]
    fn report(&mut self, mistake: Mistake, release: Option<&PageRelease>, context: &mut Context) {
        self.is_reported = true;
        let (severity, region) = (self.severity(), Object::Region(region_of(self.sge)));
        context.report((severity, mistake, Object::Qp(self.qp)), region, release, || {
            let what = if mistake == Mistake::Unmapped { "was unmapped" } else { "changed" };
            let advice = match severity {
                Severity::Error => "a card may use it until then, so poll for that first",
                Severity::Warning => "that is safe only if a reply showed that it had been sent",
            };
            format!("{self} {what} before its completion; {advice}")
        });
    }
}

/// The sequence number of the latest request of each kind.
#[derive(Default)]
struct Latest {
    posted: u64,
    signalled: u64,
    /// The program has seen this request complete.
    retired: u64,
    read_or_atomic: u64,
    /// A READ or atomic with a fenced request after it.
    before_fence: u64,
}

/// The checker's copy of one send queue.
pub struct SendQueue {
    qp: QpNum,
    pub cq: CqId,
    /// Signalled requests that have no CQE yet.
    pub outstanding: u32,
    buffers: VecDeque<SendBuffer>,
    latest: Latest,
    /// The index in the latest request's CQE, and the number of indices before a wrap.
    index: u32,
    indices: u32,
    doorbells: DoorbellTracker,
    psn_table: Option<PsnTable>,
}

impl SendQueue {
    pub fn new(qp: QpNum, spec: &QpSpec) -> Self {
        Self {
            qp,
            cq: spec.send_cq,
            outstanding: 0,
            buffers: VecDeque::new(),
            latest: Latest::default(),
            index: 0,
            indices: spec.send_geometry.indices(),
            doorbells: DoorbellTracker::new(Object::Qp(qp)),
            psn_table: PsnTable::of(spec),
        }
    }

    pub fn reset(&mut self) {
        self.doorbells.reset();
        self.psn_table.iter_mut().for_each(PsnTable::reset);
    }

    pub fn doorbell(&mut self, doorbell: Doorbell, findings: &mut Findings) {
        self.doorbells.advance(doorbell, self.indices, findings);
        self.psn_table.iter_mut().for_each(|table| table.is_old_provider = !doorbell.valid());
    }

    /// Checks a WQE and tracks its buffers. Returns whether the WQE will produce a CQE on success.
    pub fn post(
        &mut self,
        qp: &QpView<'_>,
        posted: &PostedSend<'_>,
        context: &mut Context,
    ) -> bool {
        let sequence = self.latest.posted + 1;
        (self.latest.posted, self.index) = (sequence, posted.next_index);
        // Bounds memory if the doorbells are wrong: no ring holds this many requests.
        while self.buffers.pop_front_if(|buffer| buffer.sequence + (1 << 16) < sequence).is_some() {
        }
        let is_well_formed = rings::check_send(qp, posted, &mut context.findings);
        let will_run = is_well_formed && matches!(qp.state, QpState::Rts | QpState::Sqd);
        let is_local = posted.wqe.as_ref().is_ok_and(|wqe| wqe.kind.is_local());
        if let Some(table) = self.psn_table.as_mut().filter(|_| !is_local) {
            if will_run {
                table.check(self.qp, posted, &mut context.findings);
            }
            table.advance();
        }
        let (true, Ok(wqe)) = (will_run, &posted.wqe) else { return false };
        if !wqe.is_inline() {
            self.track_buffers(wqe, context);
        }
        let is_signalled = wqe.flags.contains(WqeFlags::SIGNALLED);
        if is_signalled {
            self.latest.signalled = sequence;
            self.outstanding += 1;
        }
        is_signalled
    }

    fn track_buffers(&mut self, wqe: &Wqe<'_>, context: &mut Context) {
        let (qp, sequence, kind) = (self.qp, self.latest.posted, wqe.kind);
        // A fenced request may send data that an earlier READ has yet to write to the buffer.
        if wqe.flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE) {
            self.latest.before_fence = self.latest.read_or_atomic;
        }
        if kind.fetches() {
            self.latest.read_or_atomic = sequence;
        }
        let may_change = kind.fetches() || self.latest.before_fence > self.latest.retired;
        for sge in wqe.entries().filter(|sge| sge.length != 0) {
            let bytes = context.regions.find(sge);
            let checksum = bytes.filter(|_| !may_change).and_then(|bytes| bytes.checksum().ok());
            let (is_unconfirmed, is_reported) = (true, false);
            let mut buffer =
                SendBuffer { qp, sequence, kind, sge, checksum, is_unconfirmed, is_reported };
            if let Some(release) = &bytes.and_then(|bytes| bytes.release()) {
                context.report_stale_region(region_of(sge), release, &buffer);
                buffer.is_reported = true;
            }
            self.buffers.push_back(buffer);
        }
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.buffers.back().is_some_and(|buffer| buffer.is_unconfirmed)
    }

    /// Verifies the unconfirmed buffers. From now on, a change to them is only a warning.
    pub fn verify_unconfirmed(&mut self, context: &mut Context) {
        let count = self.buffers.iter().rev().take_while(|buffer| buffer.is_unconfirmed).count();
        for buffer in self.buffers.range_mut(self.buffers.len() - count..) {
            buffer.verify(context);
            buffer.is_unconfirmed = false;
        }
    }

    /// The sequence number of the request whose CQE holds `index`.
    pub fn sequence_of(&self, index: u16) -> u64 {
        let later = (self.index + self.indices - u32::from(index)) % self.indices;
        self.latest.posted.saturating_sub(later.into())
    }

    /// Verifies and forgets the buffers up to `sequence`, just before the program sees the CQE.
    pub fn retire(&mut self, sequence: u64, context: &mut Context) {
        self.latest.retired = sequence;
        while let Some(mut buffer) = self.buffers.pop_front_if(|it| it.sequence <= sequence) {
            buffer.verify(context);
        }
    }

    /// Forgets the buffers up to `sequence`, when the program may already have seen the CQE.
    pub fn forget(&mut self, sequence: u64) {
        self.buffers.retain(|buffer| buffer.sequence > sequence);
    }

    /// After a local protection error, reports the unmapped buffer that caused it, if any.
    pub fn explain_protection_error(&mut self, context: &mut Context) {
        let regions = &context.regions;
        if let Some(buffer) = self.buffers.iter_mut().find(|it| regions.is_unmapped(it.sge)) {
            // The failure proves that the request was still outstanding.
            buffer.is_unconfirmed = true;
            buffer.report(Mistake::Unmapped, None, context);
        }
    }

    /// Forgets all requests, and returns the number of signalled ones that had no CQE.
    pub fn flush(&mut self) -> u32 {
        self.buffers.clear();
        self.latest.retired = self.latest.posted;
        std::mem::take(&mut self.outstanding)
    }

    pub fn deregister(&mut self, key: Key, findings: &mut Findings) {
        // With no signalled request at or after the buffer, there is no completion to wait for.
        let severity = |buffer: &SendBuffer| match buffer.sequence <= self.latest.signalled {
            true => buffer.severity(),
            false => Severity::Warning,
        };
        let in_region = self.buffers.iter().filter(|buffer| region_of(buffer.sge) == key);
        // Errors sort before warnings.
        let Some(buffer) = in_region.min_by_key(|buffer| severity(buffer)) else { return };
        let finding = (severity(buffer), Mistake::Deregistered, Object::Qp(self.qp));
        findings.add_with_backtrace(finding, || {
            format!(
                "region {key} was deregistered while it held {buffer}; poll for the completion, \
                 or destroy the QP, first"
            )
        });
        self.buffers.retain(|buffer| region_of(buffer.sge) != key);
    }
}
